"""Parts that stop a run on request. The request is a file, so broken and unbroken runs share one config."""

import os
import resource
import shutil
import signal
import time
from functools import reduce
from operator import getitem
from pathlib import Path

import psutil
import pytorch_lightning as pl
import torch
import yaml
from torch import nn
from torch.utils.data import TensorDataset

from runner.runtime.process import Process
from tests.support.runs import REPOSITORY, Result
from tests.support.user_code import parts, server_parts
from tests.support.user_code.faulty.faults import Faulty
from tests.support.user_code.parts import own

EVERY_STEP = "trainer.log_every_n_steps=1"


def plant(fault, step):
    """The first process to compute `step` in this working folder meets the fault, once."""
    Path(f"{fault}-at-{step}").touch()


def _is_planted(fault):
    try:
        Path(f"{fault}-at-{Process.current.step}").unlink()
    except FileNotFoundError:
        return False
    return True


def _meet_faults():
    if _is_planted("stop"):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1)  # So that the run stops at this very step.
    if _is_planted("kill"):
        os.kill(os.getpid(), signal.SIGKILL)
    for fault, action in (("full", signal.SIG_IGN), ("kill-while-saving", signal.SIG_DFL)):
        if _is_planted(fault):
            # The kernel fails a write past the limit, or ends the process in the middle of it.
            signal.signal(signal.SIGXFSZ, action)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))


class Stoppable(Faulty):
    def __init__(self, input_shape, num_outputs):
        super().__init__(input_shape, num_outputs)

    def forward(self, rows):
        if self.training:
            _meet_faults()
        return super().forward(rows)


class StoppableTally(server_parts.Tally):
    def _take_time(self):
        super()._take_time()
        _meet_faults()


class Line(nn.Linear):
    """Starts from zero. On `whole_numbers`, with rates that are powers of two, nothing is ever rounded."""

    def __init__(self):
        super().__init__(2, 1, bias=False)
        nn.init.zeros_(self.weight)

    def forward(self, rows):
        if self.training:
            _meet_faults()
        return super().forward(rows)


class Ballasted(nn.Linear):
    """Its checkpoint takes 80 MB, for which there is no room while the file short-of-memory exists."""

    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("ballast", torch.zeros(20_000_000))
        if Path("short-of-memory").exists():
            limit = psutil.Process().memory_info().vms + 40_000_000
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


class Freezer(pl.Callback):
    """Acts once, so only the checkpoint can tell a resumed run."""

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step == 2:
            module.model.layers[1].requires_grad_(False)
            module.model.layers[4].p = 0.6


def whole_numbers():
    inputs = torch.tensor([[1.0, 0], [0, 1], [1, 1], [2, -1], [-1, 2], [1, -1], [2, 0], [0, -2]])
    rows = TensorDataset(inputs, inputs @ torch.tensor([[3.0], [-2.0]]))
    return {"train": rows, "test": rows}


def from_file(path):
    return parts.points(rows=int(Path(path).read_text()))


def small(*overrides):
    """16 shuffled rows in batches of 4 for 3 epochs, with dropout, BatchNorm and Adam's list of betas."""
    settings = ["batch.size=4", "batch.slices=2", "trainer.max_epochs=3", "optimizer=adam", "optimizer.lr=0.01"]
    changed = {override.partition("=")[0] for override in overrides}
    chosen = [own("data", parts.points, rows=16), own("model", Stoppable), *settings, EVERY_STEP]
    return [*(override for override in chosen if override.partition("=")[0] not in changed), *overrides]


def resume(command, run, *overrides, code=0):
    return command(f"resume={run.folder}", *overrides, code=code, folder=run.folder)


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def edit_config(folder, key, value):
    config = yaml.safe_load((folder / "config.yaml").read_text())
    *groups, name = key.split(".")
    reduce(getitem, groups, config)[name] = value
    (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))


def released_run(name="run"):
    """A copy of a run that release 0.1 trained for 3 steps, and then made 5 long."""
    return Result(0, "", "", Path(shutil.copytree(REPOSITORY / "tests/fixtures/release-0.1", name)))


def steps(run):
    return [record["step"] for record in run.records]


def checkpoint_names(run):
    return sorted(path.name for path in (run.folder / "checkpoints").iterdir())
