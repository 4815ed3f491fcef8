"""List the runs in a folder, at any depth."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from runner.compare import listing
from runner.compare.listing import ListedRun
from runner.errors import InputError
from runner.files import to_json
from runner.records.folder import CONFIG, SUMMARY, runs_below
from runner.records.outputs import add_outputs, claimed_outputs, write_output, write_table
from runner.records.remote.fetching import fetched
from runner.records.terminal.console import Console
from runner.text import counted, program, table


def main(arguments: Sequence[str]) -> int:
    options, console = _parse(arguments), Console()
    found = _found(options.folders, console)
    with claimed_outputs(options, [run.path for run in found]):
        _show(found, options, console)
    return 0


def _show(found: Sequence[ListedRun], options: Namespace, console: Console) -> None:
    runs = (
        listing.ordered(listing.selected(found, options.where), options.sort, options.reverse, found) if found else []
    )
    header, rows = listing.run_table(runs, [options.sort, *map(listing.key_in, options.where)])
    if runs:
        cells = [[folder, _local_time(created), *map(listing.cell, others)] for folder, created, *others in rows]
        console.say(table([header, *cells]) + "\n")
    count = counted(len(found), "run") if len(runs) == len(found) else f"{len(runs):,} of {counted(len(found), 'run')}"
    shared = " ".join(listing.shared_overrides(runs))
    console.say(f"{count} in {', '.join(options.folders) or 'this folder'}{f', with {shared}' if shared else '.'}")
    if options.json:
        write_output(options.json, to_json(list(map(listing.as_data, runs)), indent=2))
    if options.csv:
        write_table(options.csv, header, rows)


def _parse(arguments: Sequence[str]) -> Namespace:
    parser = ArgumentParser(f"{program()} runs", description=__doc__)
    parser.add_argument("folders", nargs="*", default=[], metavar="FOLDER", help="default: the working folder")
    example = "such as status=failed, model=cnn or 'val/accuracy>0.9'; may be repeated"
    parser.add_argument("--where", action="append", default=[], metavar="CONDITION", help=example)
    parser.add_argument("--sort", default="created", metavar="KEY", help="smallest first (default: created)")
    parser.add_argument("--reverse", action="store_true", help="largest first")
    add_outputs(parser, json="each run's overrides and all metrics", csv="the table")
    return parser.parse_intermixed_args(arguments)


def _found(folders: Sequence[str], console: Console) -> list[ListedRun]:
    """The runs in these folders. One that cannot be read is skipped with a warning."""

    def unreadable(error: OSError) -> None:
        console.warn(f"Warning: {error.filename} is left out: {error.strerror}.")

    paths: dict[str, Path] = {}
    for folder in folders or ["."]:
        if not (top := fetched(folder, "runs", [SUMMARY, CONFIG])).is_dir():
            remedy = f"To filter, write --where {folder}." if "=" in folder else "Name one that holds runs."
            raise InputError(f"{folder} is not a folder. {remedy}")
        for path in runs_below(top, unreadable):
            paths.setdefault(os.path.realpath(path), path)
    runs = []
    for path in paths.values():
        try:
            runs.append(ListedRun(path))
        except (OSError, TypeError, ValueError) as error:
            console.warn(f"Warning: {path / SUMMARY} cannot be read, and its run is left out: {error}.")
    return runs


def _local_time(created: Any) -> str:
    with suppress(TypeError, ValueError):
        return f"{datetime.fromisoformat(created).astimezone():%Y-%m-%d %H:%M}"
    return ""
