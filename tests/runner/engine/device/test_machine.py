"""What the libraries would otherwise decide from the host: whether its GPU can be used, and which kernels run."""

import warnings
from types import SimpleNamespace

import pytest
import torch

import runner
from runner.engine.device import machine
from runner.errors import InputError
from tests.support.pretrained import tiny_gpt2

OWN_MODULE = """
import pathlib, torch, transformers

class Net(torch.nn.Module):
    def __init__(self, num_outputs):
        super().__init__()
        self.base, self.head = transformers.AutoModel.from_pretrained("base"), torch.nn.LazyLinear(num_outputs)
        pathlib.Path("kernels.txt").write_text(str(self.base.use_kernels))

    def forward(self, inputs):
        return self.head(inputs.flatten(1))
"""


@pytest.fixture
def old_driver(monkeypatch):
    """Below torch.cuda.is_available(): NVML counts the GPU, and the CUDA runtime warns and counts none."""

    def count():
        warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=1)
        return 0

    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", count, raising=False)
    monkeypatch.setattr(torch.cuda, "_device_count_nvml", lambda: 1)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # As importing Lightning leaves it.
    assert torch.cuda.is_available()


@pytest.mark.parametrize(("accelerator", "warnings_given"), [("auto", 1), ("cpu", 0)])
@pytest.mark.filterwarnings("ignore:CUDA initialization")
def test_with_too_old_a_driver_a_run_trains_on_the_cpu(old_driver, accelerator, warnings_given):
    notes = []
    assert machine.choose_device(accelerator, SimpleNamespace(note=notes.append)).type == "cpu"
    assert ["driver on your system is too old" in note for note in notes] == [True] * warnings_given
    assert not torch.cuda.is_available()  # Or Lightning and the optimizers would start CUDA later.


def test_with_too_old_a_driver_a_run_that_asks_for_a_gpu_is_refused(old_driver):
    with pytest.raises(InputError, match="too old"):
        machine.choose_device("gpu", None)


@pytest.mark.slow
def test_hub_kernels_are_used_only_when_asked_for_under_fast_parity(train, tmp_path, monkeypatch):
    pytest.importorskip("kernels")
    tiny_gpt2(tmp_path / "base")
    (tmp_path / "with_a_base.py").write_text(OWN_MODULE)
    job = ["model._target_=with_a_base.Net", "trainer.max_steps=1"]
    asked, used = "+hydra.job.env_set.USE_HUB_KERNELS=YES", (tmp_path / "kernels.txt").read_text

    train(*job, "parity=fast")
    assert used() == "False"
    train(*job, "parity=fast", asked)
    assert used() == "True"
    exact = train(*job, asked)
    assert used() == "False"
    assert "USE_HUB_KERNELS=YES is ignored" in exact.output
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    assert not runner.load(exact.folder).base.use_kernels
