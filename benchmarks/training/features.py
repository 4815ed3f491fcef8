"""CPU seconds of each data format, task and command, at a usual size and at ten times it, beside pandas and Lightning.

Run it from the repository's root: python -m benchmarks.training.features
"""

import argparse
import io
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import runner
from benchmarks import listing
from benchmarks.common import resolved, runs, show_heading, show_row, verdict
from benchmarks.training import feature_jobs as jobs
from runner.cli import main as command

MAX_GROWTH, DEADLINE = 11, 1800
USUAL = ["logger=none", "trainer.accelerator=cpu", "trainer.max_epochs=1", f"batch.size={jobs.BATCH}"]
GPT = ["model=gpt", "model.layers=1", "model.width=32", "trainer.generation.samples=0"]
_names = count()


class Job(NamedTuple):
    arguments: Callable[[], list[str]]
    """Each call gives new places for the outputs."""
    trains: bool = False
    peer: Callable[[], None] | None = None


def new(folder: Path, suffix: str = "") -> str:
    return f"{folder}/{next(_names)}{suffix}"


def training(folder: Path, overrides: Sequence[str], read: Callable[[], Any] | None = None) -> Job:
    peer = read and partial(jobs.stock_fit, read, resolved(overrides)["model"])
    return Job(lambda: [*USUAL, *overrides, f"hydra.run.dir={new(folder)}"], True, peer)


def table(suffix: str, folder: Path, rows: int) -> Job:
    path = jobs.write_table(folder, suffix, rows)
    overrides = [f"data={'table' if suffix else 'shards'}", f"data.path={path}", "data.target=y"]
    return training(folder, overrides, partial(jobs.read_table, path))


def images(folder: Path, rows: int) -> Job:
    path = jobs.write_images(folder, rows)
    return training(folder, ["data=image_folder", f"data.path={path}"], partial(jobs.read_images, path))


def text(folder: Path, characters: int) -> Job:
    path = jobs.write_text(folder, characters)
    return training(folder, ["data=text", f"data.path={path}", *GPT], partial(jobs.read_text, path))


def chats(folder: Path, rows: int) -> Job:
    return training(folder, ["data=conversations", f"data.path={jobs.write_chats(folder, rows)}", *GPT])


def tensors(folder: Path, rows: int, classes: int = 10, more: Sequence[str] = ()) -> Job:
    data = [f"data._target_={jobs.__name__}.splits", f"+data.rows={rows}", f"+data.classes={classes}"]
    return training(folder, [*data, *more], partial(jobs.tensors, rows, classes))


def deep(folder: Path, count: int) -> Job:
    return tensors(folder, 3600, more=[f"model.hidden={[8] * (count // 2 - 1)}", "batch.slices=1"])


def on_a_run(form: str, folder: Path, rows: int) -> Job:
    """A command that is given a run on a CSV file, or that run's overrides."""
    *overrides, _ = table(".csv", folder, rows).arguments()

    def arguments() -> list[str]:
        run, out = new(folder), new(folder)
        if "{run}" not in form:
            return [*form.format(out=out).split(), *overrides]
        quietly(partial(command, [*overrides, f"hydra.run.dir={run}"]))
        return form.format(run=run, out=out).split()

    return Job(arguments)


def sweep(folder: Path, seeds: int) -> Job:
    return Job(lambda: ["-m", *USUAL, f"seed=range({seeds})", f"hydra.sweep.dir={new(folder)}"])


def on_runs(name: str, folder: Path, copies: int) -> Job:
    quietly(partial(command, [*USUAL, f"hydra.run.dir={folder}/run"]))
    listing.copy(folder / "run", folder / "copies", copies)
    return Job(lambda: [name, str(folder / "copies")])


# Each with its usual size, and what that counts.
FEATURES: dict[str, tuple[Callable[[Path, int], Job], int, str]] = {
    "CSV": (partial(table, ".csv"), 10_000, "rows"),
    "JSON Lines": (partial(table, ".jsonl"), 10_000, "rows"),
    "Parquet": (partial(table, ".parquet"), 10_000, "rows"),
    "Workbook": (partial(table, ".xlsx"), 2_000, "rows"),
    "Shards": (partial(table, ""), 10_000, "rows"),
    "Images": (images, 1_000, "files"),
    "Text": (text, 100_000, "characters"),
    "Conversations": (chats, 500, "rows"),
    "Classification": (tensors, 10_000, "rows"),
    "Regression": (partial(tensors, classes=0), 10_000, "rows"),
    "Many classes": (lambda folder, classes: tensors(folder, 5_000, classes), 200, "classes"),
    "Many tensors": (deep, 200, "tensors"),
    "resume": (partial(on_a_run, "resume={run} trainer.max_epochs=2"), 10_000, "rows"),
    "rerun": (partial(on_a_run, "rerun {run} hydra.run.dir={out}"), 10_000, "rows"),
    "evaluate": (partial(on_a_run, "evaluate {run} --predictions {out}.csv"), 10_000, "rows"),
    "export": (partial(on_a_run, "export {run} {out}"), 10_000, "rows"),
    **{name: (partial(on_a_run, name), 10_000, "rows") for name in ("plan", "verify", "doctor")},
    "Sweep": (sweep, 2, "jobs"),
    **{name: (partial(on_runs, name), 100, "runs") for name in ("runs", "compare")},
}


def quietly(action: Callable[[], Any]) -> None:
    with redirect_stdout(output := io.StringIO()), redirect_stderr(output):
        result = action()
    if isinstance(result, int) and result:
        raise SystemExit(f"A command exited with {result}:\n{output.getvalue()}")


def cpu_seconds(action: Callable[[], Any]) -> float:
    """Those of this process and all below it, living or ended."""

    def total() -> float:
        own = psutil.Process()
        return sum(sum(one.cpu_times()[:4]) for one in (own, *own.children(recursive=True)))

    before = total()
    quietly(action)
    return total() - before


def measure(job: Job, is_cold: bool) -> tuple[float | None, float, float | None]:
    """From a new command, from a warm Python process, and by the peer."""
    cold = None
    if is_cold:
        line = [sys.executable, "-m", "runner", *job.arguments()]
        cold = cpu_seconds(partial(subprocess.run, line, check=True, capture_output=True, timeout=DEADLINE))
    warm = cpu_seconds(partial(runner.run if job.trains else command, job.arguments()))
    return cold, warm, job.peer and cpu_seconds(job.peer)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FEATURES, default=list(FEATURES), metavar="FEATURE")
    parser.add_argument("--warm", action="store_true", help="leave out the command line, which takes longest")
    options, growths = parser.parse_args(), {}
    show_heading("Feature", "Usual size", "Command line", "Python", "pandas and Lightning")
    with runs(), tempfile.TemporaryDirectory() as root:
        measure(table(".csv", Path(tempfile.mkdtemp(dir=root)), 500), is_cold=False)  # Pays for the imports.
        for name in options.only:
            make, size, unit = FEATURES[name]
            small, large = (
                measure(make(Path(tempfile.mkdtemp(dir=root)), size * factor), not options.warm) for factor in (1, 10)
            )
            cells = [f"{one:.1f} → {ten:.1f}" if ten else "" for one, ten in zip(small, large, strict=True)]
            show_row([name, f"{size:,} {unit}", *cells])
            growths[name] = large[1] / max(small[1], 0.1)  # The clock ticks in hundredths.
    worst = max(growths, key=growths.__getitem__)
    return verdict(growths[worst] <= MAX_GROWTH, f"{MAX_GROWTH}× the time; the most is {growths[worst]:.1f}× ({worst})")


if __name__ == "__main__":
    sys.exit(main())
