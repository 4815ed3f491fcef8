"""What one slow worker costs: python -m benchmarks.slow_worker

Compute is a sleep, so the figures show the scheduling and hardly depend on the number of cores.
"""

import math
import sys
import time
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from torch import Tensor, nn

from benchmarks.common import Runs, runs, show_heading, show_row, summary, verdict
from runner.runtime.process import Process

SLICE_SECONDS = 0.02
SLOW_RANK, SLOWDOWN = 2, 10
STEPS = 40
MIN_RATIO = 0.8
EXPERIMENT = [
    "data=digits",
    "batch.size=24",
    "batch.slices=12",
    f"trainer.max_steps={STEPS}",
    "model._target_=benchmarks.slow_worker.Sleeper",
    "+callbacks.stopwatch._target_=benchmarks.slow_worker.Stopwatch",
]


class Sleeper(nn.Linear):
    def __init__(self, input_shape: tuple[int, ...], num_outputs: int) -> None:
        super().__init__(math.prod(input_shape), num_outputs)

    def forward(self, input: Tensor) -> Tensor:
        if self.training:
            assert Process.current
            time.sleep(SLICE_SECONDS * (SLOWDOWN if Process.current.member.rank == SLOW_RANK else 1))
        return super().forward(input.flatten(1))


class Stopwatch(pl.Callback):
    """Times every step but the first, during which workers are still joining."""

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step == 1:
            self._began = time.monotonic()
        elif trainer.global_step == STEPS and trainer.is_global_zero:
            Path(trainer.default_root_dir, "seconds").write_text(str(time.monotonic() - self._began))


def measure(train: Runs, strategy: str, workers: int) -> tuple[float, str]:
    """Steps per second, and the fingerprint."""
    folder = train(*EXPERIMENT, f"strategy={strategy}", f"trainer.nodes={workers}")
    return (STEPS - 1) / float((folder / "seconds").read_text()), summary(folder)["fingerprint"]


def main() -> int:
    ratios, fingerprints = {}, set()
    show_heading("Strategy", "2 healthy, steps/s", "2 healthy and 1 slow, steps/s", "Ratio")
    with runs() as train:
        for strategy in ("parameter_server", "ddp"):
            (healthy, first), (mixed, second) = (measure(train, strategy, workers) for workers in (2, 3))
            ratios[strategy] = mixed / healthy
            fingerprints |= {first, second}
            show_row([strategy, *(f"{value:.2f}" for value in (healthy, mixed, ratios[strategy]))])
    met = ratios["parameter_server"] >= MIN_RATIO and len(fingerprints) == 1
    return verdict(met, f"parameter_server keeps at least {MIN_RATIO} of its throughput, with one fingerprint")


if __name__ == "__main__":
    sys.exit(main())
