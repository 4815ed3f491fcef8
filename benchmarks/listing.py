"""How long `runs` and `compare` take on 1,000 runs, from the command's start to its exit.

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

import yaml

from benchmarks.common import REPOSITORY, runs, show_heading, show_row, summary, verdict

# Each command's arguments, and its target in seconds.
FORMS = {
    "runs": 2,
    "runs --where=seed>=0 --sort=test/loss --json={}.json --csv={}.csv": 2,
    "runs --where trainer.nodes=1": 2,
    "compare --force --table={}.md --json={}.json --csv={}.csv": 3,
    "compare --force --html={}.html": 5,
}


def copy(run: Path, folder: Path, count: int) -> None:
    """One trained run, laid out as the jobs of several sweeps: learning rates × 2 layouts × 5 seeds."""
    stored, config = summary(run), yaml.safe_load((run / "config.yaml").read_text())
    for number in range(count):
        job = folder / f"sweep-{number // 50}" / str(number % 50)
        shutil.copytree(run, job, ignore=shutil.ignore_patterns("*.ckpt", "*.pt"))
        lr, workers, seed = (number // 10 + 1) / 100, number // 5 % 2, number % 5
        overrides = [*stored["overrides"], f"optimizer.lr={lr}", f"trainer.loader_workers={workers}", f"seed={seed}"]
        own = {"overrides": overrides, "settings": stored["settings"] | {"seed": seed}, "lr": lr}
        own["fingerprint"] = f"{number:012x}"  # So that every run's history has to be read.
        config["seed"], config["optimizer"]["lr"], config["trainer"]["loader_workers"] = seed, lr, workers
        (job / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        (job / "summary.json").write_text(json.dumps(stored | own, indent=2))


def seconds(folder: Path, form: str, count: int) -> float:
    command = [sys.executable, "-m", "runner", *(word.format(folder) for word in form.split()), str(folder)]
    start = time.perf_counter()
    printed = subprocess.run(command, cwd=REPOSITORY, check=True, capture_output=True, text=True, timeout=120).stdout
    taken = time.perf_counter() - start
    if f"{count} runs" not in printed.replace(",", ""):
        raise SystemExit(f"Not all {count} runs were listed:\n{printed}")
    return taken


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    medians = {}
    with runs() as train:
        run = train()
        folder = run.parent / "listed"
        copy(run, folder, options.runs)
        show_heading(f"{options.runs:,} runs", f"Seconds, median of {options.repeats}")
        for form, target in FORMS.items():
            medians[form] = statistics.median(seconds(folder, form, options.runs) for _ in range(options.repeats))
            show_row([f"`{form.replace('{}', 'out')}`", f"{medians[form]:.2f} (target {target})"])
    return verdict(all(medians[form] < target for form, target in FORMS.items()), "each under its own")


if __name__ == "__main__":
    sys.exit(main())
