"""Running a test on a GPU. Where there is none, `conftest.py` provides the simulated device."""

import pytest
import torch

from tests.support import simulated_cuda

GPU = "trainer.accelerator=gpu"
on_both_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])


def gpu_count():
    return torch.cuda.device_count() if simulated_cuda.has_a_real_gpu() else 2
