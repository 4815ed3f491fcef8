"""How many operations a step launches and how often it waits, for us and stock Lightning, on the simulated device.

These are counts, not timings. Run it from the repository's root: python -m benchmarks.gpu.launches
"""

import argparse
import json
import os
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from benchmarks.common import resolved, runs, show_heading, show_row, verdict
from benchmarks.gpu.jobs import JOBS, tiny
from benchmarks.peers.programs import OneDevicePeer
from tests.support import simulated_cuda

WHOLE = "lightning_module"
COUNTED_JOBS = ("mnist_cnn", "resnet18", "char_gpt", WHOLE)
OURS = {"Default": [], "`trainer.graphs=false`": ["trainer.graphs=false"]}
STEPS, STEADY_STEPS = 12, 5
MAX_WAITS = 1


def described(name: str, folder: Path) -> tuple[str, list[str]]:
    """A job's title and overrides. Narrow layers and few rows launch the same operations as the full job."""
    if name == WHOLE:
        changes = ["model._target_=benchmarks.peers.whole_module.ResNet", "batch.size=256"]
        rows = f"++data.train_rows={256 * 2 * STEPS}"
        return "ResNet-18 as a `LightningModule`", [*described("resnet18", folder)[1], *changes, rows]
    job = tiny(name)
    depth = {key: value for key, value in JOBS[name].sizes.items() if key == "layers"}
    job = replace(job, sizes=job.sizes | depth, train_batches=2 * STEPS)
    # With so few rows, BatchNorm would otherwise get one slice.
    more = ["batch.slices=8", "trainer.accelerator=gpu", f"trainer.max_steps={STEPS}"]
    return job.title, [*job.overrides(folder), *more]


def launches(step: Counter[str]) -> int:
    return step["ops"] + step["replays"] + step["collectives"]


def take_steady_step(log: Path) -> Counter[str]:
    """The median of the last steps, so neither a capture nor an audit. This empties the log for the next run."""
    steps = [Counter(json.loads(line)) for line in log.read_text().splitlines()[-STEADY_STEPS:]]
    log.unlink()
    return sorted(steps, key=lambda step: (launches(step), step["syncs"]))[STEADY_STEPS // 2]


def show_details(title: str, step: Counter[str]) -> None:
    print(f"\n{title}")
    for name, count in sorted(step.items(), key=lambda item: (item[0].startswith("sync "), -item[1])):
        if name.startswith(("op ", "sync ")) or name in ("replays", "collectives"):
            print(f"{count:7}  {name}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=COUNTED_JOBS, default=COUNTED_JOBS)
    parser.add_argument("--details", action="store_true", help="list our operations by name, and our waits by place")
    options = parser.parse_args()
    met, details = True, {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        log = folder / "counts.jsonl"
        os.environ.update(simulated_cuda.environment(), SIMULATED_CUDA_LOG=str(log))
        with runs() as run, OneDevicePeer(folder) as peer:
            print("Launches and waits in one step on the simulated device. These are counts, not timings.\n")
            show_heading("Job", "Lightning", *OURS)
            for name in options.jobs:
                title, settings = described(name, folder)
                peer.turn("train", config=resolved(settings))
                steps = {"Lightning": take_steady_step(log)}
                for column, more in OURS.items():
                    run(*settings, *more)
                    details[f"{title}, {column}"] = steps[column] = take_steady_step(log)
                show_row([title, *(f"{launches(step):,}, {step['syncs']}" for step in steps.values())])
                ours = steps["Default"]
                met &= launches(ours) <= launches(steps["Lightning"]) and ours["syncs"] <= MAX_WAITS
    if options.details:
        for title, step in details.items():
            show_details(title, step)
    return verdict(met, "by default, no more launches than Lightning and at most one wait")


if __name__ == "__main__":
    sys.exit(main())
