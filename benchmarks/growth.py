"""Time and peak memory with ten times the rows, and with ten times the steps. Needs Linux.

Run it from the repository's root: python -m benchmarks.growth
"""

import argparse
import gc
import json
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Any

from benchmarks.common import Runs, runs, show_heading, show_row, summary, verdict

FEATURES = 16
ROW_BYTES = 4 * FEATURES + 8
HELD_OUT = 10  # Validation and test each get a tenth as many rows as training.
MAX_TIME = 11
# What the allocator and the libraries' lazily touched pages add to one run and not to another.
NOISE_MIB = 5
MIB = 2**20
# An exact AUROC has to keep every evaluated row's probabilities. The other metrics keep counts.
NO_AUROC = "task.metrics.auroc=null"


def synthetic(rows: int, held_out: int = 0) -> dict[str, Any]:
    """Random rows, made in place, so that their peak memory is their size."""
    # Imported here because this module also runs the supervisor, which has no torch in a real run.
    import torch
    from torch.utils.data import TensorDataset

    random = torch.Generator().manual_seed(0)
    return {
        split: TensorDataset(
            torch.randn(count, FEATURES, generator=random), torch.randint(2, (count,), generator=random)
        )
        for split, count in {"train": rows, "val": held_out, "test": held_out}.items()
    }


@dataclass(frozen=True)
class Cost:
    """Memory is in MiB."""

    rows: int
    steps: int
    seconds: float
    data: float
    replica: float
    supervisor: float


def peak(pid: int) -> float:
    """The most resident memory that a process has had, in MiB. One that has ended has none."""
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) / 1024
    return 0.0


def watch_replica(root: Path, over: Event) -> float:
    """Its peak, read from outside, since a callback would change what a step does."""
    most = 0.0
    while not over.wait(0.02):
        for listing in root.glob("*/processes.json"):
            most = max([most, *(peak(process["pid"]) for process in json.loads(listing.read_text()))])
    return most


def measure(rows: int, *overrides: str) -> Cost:
    held_out = rows // HELD_OUT
    data = ["data._target_=benchmarks.growth.synthetic", f"+data.rows={rows}", f"+data.held_out={held_out}"]
    # This process supervises every run, so it drops the earlier ones' garbage and forgets their peak.
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(1) as pool:
        over, began = Event(), time.monotonic()
        replica = pool.submit(watch_replica, Path(root), over)
        try:
            folder = Runs(Path(root))(*data, *overrides)
        finally:
            over.set()
        seconds, size = time.monotonic() - began, (rows + 2 * held_out) * ROW_BYTES / MIB
        return Cost(rows, summary(folder)["steps"], seconds, size, replica.result(), peak(os.getpid()))


def compare(what: str, small: Cost, large: Cost) -> tuple[bool, str]:
    for name, cost in ((f"{what} × 1", small), (f"{what} × 10", large)):
        figures = (cost.seconds, cost.data, cost.replica, cost.supervisor)
        show_row([name, f"{cost.rows:,}", f"{cost.steps:,}", *(f"{figure:.1f}" for figure in figures)])
    ratio = large.seconds / small.seconds
    replica = large.replica - small.replica - (large.data - small.data)
    supervisor = large.supervisor - small.supervisor
    return ratio <= MAX_TIME and max(replica, supervisor) <= NOISE_MIB, (
        f"{what} × 10 take {ratio:.1f}× the time, of {MAX_TIME}× allowed, and beyond the data "
        f"{replica:+.1f} MiB in the replica and {supervisor:+.1f} MiB in the supervisor, of {NOISE_MIB} allowed"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000, help="in the smaller of the two runs that vary the rows")
    parser.add_argument("--steps", type=int, default=1_000, help="in the shorter of the two runs that vary the steps")
    options = parser.parse_args()
    if min(options.rows, options.steps) < 1:
        parser.error("--rows and --steps must be 1 or more")
    # Two epochs, so that whatever outlives one shows.
    two_epochs = ["batch.size=1024", "batch.slices=2", "trainer.max_epochs=2"]
    # Cheap steps, each logged, in short epochs: whatever a run keeps per step, line or epoch shows soonest.
    cheap = ["batch.size=64", "batch.slices=1", "trainer.log_every_n_steps=1"]
    show_heading("Run", "Rows", "Steps", "Time (s)", "Data (MiB)", "Replica's peak (MiB)", "Supervisor's peak (MiB)")
    with runs():
        measure(1024, *two_epochs)  # Pays for the imports, which would flatter the first ratio.
        results = []
        for name, metrics in (("Rows", []), ("Rows without AUROC", [NO_AUROC])):
            rows = [measure(factor * options.rows, *two_epochs, *metrics) for factor in (1, 10)]
            results.append(compare(name, *rows))
        steps = [measure(6400, *cheap, f"trainer.max_steps={factor * options.steps}") for factor in (1, 10)]
        results.append(compare("Steps", *steps))
    return max(verdict(*result) for result in results)


if __name__ == "__main__":
    sys.exit(main())
