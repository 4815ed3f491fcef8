"""How soon an elastic run ends its next step after a kill, and how much speed it keeps as tasks leave and return.

Four tasks on this host stand for four hosts. Each slice also sleeps, which stands for a device of its own: on shared
cores the survivors would otherwise just take over the lost replica's time, and the loss would cost nothing.
"""

import math
import signal
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor, nn

from benchmarks.common import records, show_heading, show_row, verdict
from tests.support.runs import Command
from tests.support.stand_ins.clusters import free_addresses
from tests.support.stand_ins.elastic import ElasticRun

TASKS = 4
SLICE_SECONDS = 0.1
WIDTH = 1024
MAX_SECONDS, MIN_SHARE = 2, 0.9
SETTINGS = [
    *("model._target_=benchmarks.elastic.Sleeper", "optimizer=adam", "batch.size=64", "batch.slices=8"),
    *("trainer.max_steps=1000000", "trainer.log_every_n_steps=1", "trainer.accelerator=cpu", "logger=none"),
    *("strategy=ddp", "strategy.min_replicas=2", "hydra.run.dir=run"),
]


class Sleeper(nn.Sequential):
    def __init__(self, input_shape: Sequence[int], num_outputs: int) -> None:
        hidden = (nn.Linear(math.prod(input_shape), WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU())
        super().__init__(nn.Flatten(), *hidden, nn.Linear(WIDTH, num_outputs))

    def forward(self, rows: Tensor) -> Tensor:
        time.sleep(SLICE_SECONDS * self.training)
        outputs: Tensor = super().forward(rows)
        return outputs


def speed(before: dict[str, float], after: dict[str, float]) -> float:
    return (after["step"] - before["step"]) / (after["seconds"] - before["seconds"])


def recovery(run: ElasticRun, fault: str, index: int) -> float:
    """The seconds until the survivors have ended a step. A killed task is started again at once."""
    began = time.monotonic()
    bring_back = run.leave(fault, index)
    bring_back()
    run.wait_for_replicas(TASKS - 1)
    return time.monotonic() - began


def measure(run: ElasticRun, period: float, kills: int) -> bool:
    run.start(*range(TASKS))
    run.wait_for_replicas(TASKS)
    time.sleep(period / 12)
    first = run.last_line()
    time.sleep(period / 2)
    undisturbed, delays = run.last_line(), []
    show_heading("Killed", "Next step ends after", "Back after")
    for number in range(kills):
        began, index = time.monotonic(), 1 + number % (TASKS - 1)
        delays.append(recovery(run, "kill", index))
        run.wait_for_replicas(TASKS)
        show_row([f"Task {index}", f"{delays[-1]:.2f} s", f"{time.monotonic() - began:.1f} s"])
        time.sleep(max(0, began + period - time.monotonic()))
    disturbed = run.last_line()
    delays.append(recovery(run, "kill replica 0", 0))
    show_row(["Replica 0", f"{delays[-1]:.2f} s", "–"])
    run.first.process.send_signal(signal.SIGINT)
    run.first.wait(128 + signal.SIGINT)
    steps = [line["step"] for line in records(run.first.folder)]
    if steps != list(range(1, len(steps) + 1)):
        raise SystemExit("The history does not hold each step once.")
    calm, share = speed(first, undisturbed), speed(undisturbed, disturbed) / speed(first, undisturbed)
    print(f"\nUndisturbed, a step takes {1 / calm:.3f} s. With a kill every {period:g} s, {share:.1%} of that speed.")
    return max(delays) <= MAX_SECONDS and share >= MIN_SHARE


def main(arguments: Sequence[str]) -> int:
    parser = ArgumentParser("python -m benchmarks.elastic", description=__doc__)
    parser.add_argument("--period", type=float, default=60, help="seconds from one kill to the next")
    parser.add_argument("--kills", type=int, default=3)
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory(prefix="lockstep-benchmark-") as root:
        run = ElasticRun(lambda _, env: Command(SETTINGS, root, Path(root, "run"), env), free_addresses(TASKS))
        try:
            met = measure(run, options.period, options.kills)
        finally:
            for task in run.tasks.values():
                task.close()
    return verdict(met, f"the next step ends within {MAX_SECONDS} s, and the run keeps {MIN_SHARE:.0%} of its speed")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
