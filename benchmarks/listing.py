"""How long `runs` takes to list 1,000 runs, from the command's start to its exit.

Run it from the repository's root: python -m benchmarks.listing
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.common import REPOSITORY, runs, show_heading, show_row, summary, verdict

MOST_SECONDS = 2
FORMS = {
    "The table": [],
    "Filtered and sorted, with JSON and CSV": ["--where=seed>=0", "--sort=test/loss", "--json={}.json", "--csv={}.csv"],
    "Filtered by a layout setting, which needs each config.yaml": ["--where", "trainer.nodes=1"],
}


def copy(run: Path, folder: Path, count: int) -> None:
    """One trained run, laid out as the jobs of several sweeps."""
    stored = summary(run)
    for number in range(count):
        job = folder / f"sweep-{number // 50}" / str(number % 50)
        shutil.copytree(run, job, ignore=shutil.ignore_patterns("*.ckpt", "*.pt"))
        own = {"overrides": [*stored["overrides"], f"seed={number}"], "settings": stored["settings"] | {"seed": number}}
        (job / "summary.json").write_text(json.dumps(stored | own, indent=2))


def seconds(folder: Path, options: list[str], count: int) -> float:
    command = [sys.executable, "-m", "runner", "runs", str(folder), *(option.format(folder) for option in options)]
    start = time.perf_counter()
    printed = subprocess.run(command, cwd=REPOSITORY, check=True, capture_output=True, text=True, timeout=120).stdout
    taken = time.perf_counter() - start
    if printed.count(" finished ") != count:
        raise SystemExit(f"Not all {count} runs were listed:\n{printed}")
    return taken


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    medians = []
    with runs() as train:
        run = train("trainer.max_epochs=1")
        folder = run.parent / "listed"
        copy(run, folder, options.runs)
        show_heading(f"{options.runs:,} runs", f"Seconds, median of {options.repeats}")
        for name, form in FORMS.items():
            medians.append(statistics.median(seconds(folder, form, options.runs) for _ in range(options.repeats)))
            show_row([name, f"{medians[-1]:.2f}"])
    return verdict(max(medians) < MOST_SECONDS, f"under {MOST_SECONDS} s")


if __name__ == "__main__":
    sys.exit(main())
