"""Models, data and callbacks that show what a parameter server did."""

import json
import os
import signal
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import TensorDataset

from runner.runtime.process import Process
from tests.support.runs import wait_until
from tests.support.user_code.faulty.faults import Faulty


def is_first(name):
    """True once in a test, for whichever process asks first."""
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def strike(faults):
    """Each [step, signal] hits one worker: the first to compute at that step or later."""
    for step, name in faults:
        if Process.current.member.role == "worker" and Process.current.step >= step and is_first(f"struck-{step}"):
            os.kill(os.getpid(), signal.Signals[name])


class Struck(Faulty):
    def __init__(self, input_shape, num_outputs, faults):
        super().__init__(input_shape, num_outputs)
        self.faults = faults

    def forward(self, rows):
        strike(self.faults)
        return super().forward(rows)


class Relieved(Faulty):
    """Worker 0 dies in the first validation, and only then does worker 1 finish loading."""

    def __init__(self, input_shape, num_outputs):
        super().__init__(input_shape, num_outputs)
        if str(Process.current.member) == "worker 1":
            wait_until(Path("validating").exists)

    def forward(self, rows):
        if not self.training and Process.current.step and is_first("validating"):
            self.dies()
        return super().forward(rows)


class LosesServer(Faulty):
    def __init__(self, input_shape, num_outputs, listing, server):
        super().__init__(input_shape, num_outputs)
        self.listing, self.server = listing, server

    def forward(self, rows):
        if Process.current.step >= 3 and is_first("killed"):
            listed = json.loads(Path(self.listing).read_text())
            Path("pids.json").write_text(json.dumps([one["pid"] for one in listed]))
            (pid,) = (one["pid"] for one in listed if (one["role"], one["rank"]) == ("server", self.server))
            os.kill(pid, signal.SIGKILL)
        return super().forward(rows)


class Meddler(pl.Callback):
    """Freezes a layer of Faulty and raises its dropout, then takes both back."""

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step in (2, 5):
            layers, meddling = module.model.layers, trainer.global_step == 2
            layers[1].requires_grad_(not meddling)
            layers[4].p = 0.6 if meddling else 0.2


class Tally(nn.Module):
    """Under `mean_output` and SGD at a rate of 1, its weights count what was applied.

    An update takes 1 from `clock`, and 1 / (its rows) from each of its rows' `uses`.
    The loss is the clock that the worker saw.
    """

    def __init__(self, rows, workers, faults=()):
        super().__init__()
        self.uses, self.clock = nn.Parameter(torch.zeros(rows, 1)), nn.Parameter(torch.zeros(()))
        self.workers, self.faults = workers, faults

    def forward(self, inputs):
        if self.training and Process.current.member.role == "worker":
            self._take_time()
        picked = self.uses[inputs[:, 0].long()]
        return picked - picked.detach() + self.clock

    def _take_time(self):
        rank = Process.current.member.rank
        # Nobody answers before all compute, so that gradients do go stale.
        Path(f"computing-{rank}").touch()
        wait_until(lambda: len(list(Path().glob("computing-*"))) >= self.workers)
        strike(self.faults)
        time.sleep(0.002 * (1 + 2 * rank))


def numbered(rows):
    return {"train": TensorDataset(torch.arange(float(rows))[:, None], torch.linspace(0, 1, rows)[:, None])}


def mean_output(output, target):
    return output.mean()
