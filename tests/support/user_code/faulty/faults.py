"""Models and data that fail on purpose, at a chosen step of a chosen process."""

import os
import signal
import subprocess
import time
from pathlib import Path

import torch
from torch import nn

from runner.runtime.process import Process


class Faulty(nn.Module):
    """Trains like a small network with BatchNorm and dropout until `who` reaches `step`.

    With a `marker` file the fault happens once, however often the step is repeated.
    """

    def __init__(self, input_shape, num_outputs, fault=None, who="replica 0", step=1, marker=None, pause=0.0):
        super().__init__()
        width = torch.Size(input_shape).numel()
        self.layers = nn.Sequential(
            nn.Flatten(),
            nn.Linear(width, 16),
            nn.BatchNorm1d(16),
            nn.ReLU(),
            nn.Dropout(0.2),
            nn.Linear(16, num_outputs),
        )
        self.fault, self.who, self.step, self.marker, self.pause = fault, who, step, marker, pause

    def forward(self, rows):
        if self.training:
            time.sleep(self.pause)
            if self._is_due():
                getattr(self, self.fault)()
        return self.layers(rows)

    def _is_due(self):
        process = Process.current
        if not self.fault or process.step < self.step or self.who not in ("all", str(process.member)):
            return False
        try:
            if self.marker:
                Path(self.marker).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def raises(self):
        raise ValueError("a planted fault")

    def dies(self):
        print("last words")
        os.kill(os.getpid(), signal.SIGKILL)

    def exits(self):
        os._exit(7)

    def freezes(self):
        os.kill(os.getpid(), signal.SIGSTOP)

    def sleeps(self):
        time.sleep(3600)

    def is_terminated(self):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1)  # So that the run stops at this very step.

    def leaves_a_child(self):
        print(f"child {subprocess.Popen(['sleep', '3600']).pid}")


def faulty(fault=None, **settings):
    """Overrides that choose the model."""
    settings = {"fault": fault, **settings} if fault else settings
    added = [
        f"+model.{key}='{value}'" if isinstance(value, str | Path) else f"+model.{key}={value}"
        for key, value in settings.items()
    ]
    return [f"model._target_={__name__}.Faulty", *added]
