"""Say whether runs differ, and why."""

import os
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from runner.compare.comparison import compare, run_table
from runner.compare.page import as_page
from runner.compare.runs import ComparedRun, load
from runner.compare.text import as_text
from runner.errors import InputError
from runner.records.console import Console
from runner.records.files import to_json, write_text
from runner.records.folder import OURS
from runner.records.tables import write_table

OUTPUTS = {"json": "the whole comparison", "csv": "one row for each run", "html": "a page that works offline"}


def main(arguments: Sequence[str]) -> int:
    parser = ArgumentParser("python -m runner compare", description=__doc__)
    parser.add_argument("folders", nargs="+", help="run folders, or sweep folders that hold runs at any depth")
    for kind, content in OUTPUTS.items():
        parser.add_argument(f"--{kind}", metavar="PATH", help=f"write {content}")
    options = parser.parse_intermixed_args(arguments)
    runs = load(options.folders)
    if len(runs) < 2:
        raise InputError(f"{runs[0].path} is the only run given. Name another run folder, or a sweep's folder.")
    paths = {kind: Path(os.path.expanduser(path)) for kind in OUTPUTS if (path := getattr(options, kind)) is not None}
    _check(paths, runs)
    comparison = compare(runs)
    console = Console()
    console.say(as_text(comparison))
    for kind, path in paths.items():
        if kind == "csv":
            header, rows = run_table(comparison, with_settings=True)
            write_table(path, [*header, "verdict"], ([*row, comparison["verdict"]] for row in rows))
        else:
            _write(path, to_json(comparison, indent=2) if kind == "json" else as_page(comparison, runs))
    if paths:
        console.say(f"\nWrote {', '.join(map(str, paths.values()))}.")
    return 0


def _check(paths: dict[str, Path], runs: Sequence[ComparedRun]) -> None:
    taken = {(run.path / name).resolve(): "a run's own record" for run in runs for name in OURS}
    for kind, path in paths.items():
        if path.exists() and not path.is_file():
            raise InputError(f"--{kind} {path} is no regular file. Name one, such as comparison.{kind}.")
        if path.resolve() in taken:
            raise InputError(f"--{kind} {path} would overwrite {taken[path.resolve()]}. Name another file.")
        taken[path.resolve()] = f"the output of --{kind}"


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, text)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Name another file.") from error
