"""Data, models and links with something wrong, or merely slow, for the tests of diagnosis."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import TensorDataset

from runner.engine import probes
from runner.runtime.process import Process

# In order, so step 2 has the rows 8 to 15, and its second slice the rows 12 to 15.
SMALL = ["batch.size=8", "batch.slices=2", "batch.shuffle=false"]
SERVER = ["strategy=parameter_server", "trainer.nodes=2"]


def part(group, target, **settings):
    added = [f"+{group}.{key}={value}" for key, value in settings.items()]
    folder = Path("conf", group)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{target.__name__}.yaml").write_text(f"_target_: {__name__}.{target.__name__}\n")
    return [f"{group}={target.__name__}", *added]


def rank():
    return int(os.environ["RANK"])


def rows(marked=None, mark="nan", odd_rank=None, download_seconds=0):
    """The row `marked` has `mark` as its first feature."""
    if download_seconds and rank() == 1:
        time.sleep(download_seconds)
    inputs = torch.randn(48, 4, generator=torch.Generator().manual_seed(3))
    targets = inputs[:, :3].argmax(1)
    if marked is not None:
        inputs[marked, 0] = float(mark)
    if odd_rank is not None and rank() == odd_rank:
        inputs[5, 1] += 1
    return {"train": TensorDataset(inputs[:32], targets[:32]), "test": TensorDataset(inputs[32:], targets[32:])}


class Line(nn.Linear):
    def __init__(self, odd_rank=None, seconds_per_scored_row=0):
        super().__init__(4, 3)
        self.pause = seconds_per_scored_row
        if odd_rank is not None and rank() == odd_rank:
            self.bias.data += 1

    def forward(self, inputs):
        if not self.training and rank() == 1:
            time.sleep(self.pause * len(inputs))
        return super().forward(inputs)


class Root(nn.Module):
    """A first feature of 0 gives a finite loss, and `scale` the gradient 0 times infinity."""

    def __init__(self):
        super().__init__()
        self.line, self.scale = nn.Linear(4, 3), nn.Parameter(torch.ones(1))

    def forward(self, inputs):
        return self.line(inputs) + (self.scale * inputs[:, :1].abs()).sqrt()


class Signalled(Line):
    def forward(self, inputs):
        if self.training and rank() == 1:
            os.kill(os.getpid(), signal.SIGRTMIN + 1)
        return super().forward(inputs)


class GpuFault(Line):
    """Reports what the check of two GPUs would, where there are none."""

    def __init__(self):
        fault = probes.fault_in(torch.zeros(8), probes.known_values(0, 1, torch.device("cpu"), 8))
        probes.report_fault(Process.current, "replica 0", "replica 1", fault, between_gpus=True)


class Nudge(pl.Callback):
    def on_train_end(self, trainer, module):
        if trainer.global_rank == 1:
            list(module.parameters())[-1].data += 1


def zeroing_link(folder, rank, least_bytes):
    """The variables under which large reads by the processes of `rank` return zeros."""
    if sys.platform != "linux" or not shutil.which("gcc"):
        pytest.skip("needs Linux and gcc, to build the library that zeroes a link")
    library, source = folder / "zeroing_link.so", Path(__file__).with_name("zeroing_link.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True, timeout=120)
    return {"LD_PRELOAD": str(library), "ZEROED_RANK": str(rank), "ZEROED_BYTES": str(least_bytes)}
