"""Output files that the user names, such as --csv: claiming them safely, and writing text and tables."""

import csv
import io
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from runner.config.places import local_path
from runner.errors import InputError
from runner.files import claimed_output, is_ours, replacing, to_bytes, to_json
from runner.records.folder import CHECKPOINTS

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def output_path(typed: str) -> Path:
    """The path for an output argument. It expands ~, which a shell does not do in --json=~/scores.json."""
    return Path(os.path.expanduser(local_path(typed)))


def add_outputs(parser: ArgumentParser, **contents: str) -> None:
    """Add --force, and a flag for each kind of output. Each keyword's value describes the file's content."""
    for kind, content in contents.items():
        parser.add_argument(f"--{kind}", type=output_path, metavar="FILE", help=f"write {content}")
    parser.add_argument("--force", action="store_true", help="replace a file that is not this flag's earlier output")
    parser.set_defaults(outputs=list(contents), command=parser.prog)


@contextmanager
def claimed_outputs(options: Namespace, runs: Sequence[Path], data: Sequence[Path] = ()) -> Iterator[list[Path]]:
    """Claim and yield the paths given to the flags of `add_outputs`, while the command does its work.

    Not even --force replaces what the command reads, which is `runs` and `data`.
    """
    named = {f"--{kind}": path for kind in options.outputs if (path := getattr(options, kind))}
    taken = {path.resolve(): "the data" for path in data}
    with ExitStack() as claims:
        for flag, path in named.items():
            target = path.resolve()
            if target in taken:
                raise InputError(f"{flag} {path} would overwrite {taken[target]}. Name another file.")
            if any(target.is_relative_to((run / CHECKPOINTS).resolve()) for run in runs):
                raise InputError(f"{flag} {path} is among a run's checkpoints. Name another file.")
            if is_ours(target) and any(target.is_relative_to(run.resolve()) for run in runs):
                raise InputError(f"{flag} {path} would overwrite a part of a run. Name another file.")
            if path.exists() and not path.is_file():
                raise InputError(f"{flag} {path} is not a regular file. Name one.")
            try:
                claims.enter_context(claimed_output(path, f"{options.command} {flag}", options.force))
            except OSError as error:
                raise InputError(
                    f"{flag} would replace {error.filename}: {error.strerror}.\nName another file, or pass --force."
                ) from error
            taken[target] = f"the output of {flag}"
        yield list(named.values())


@contextmanager
def output_file(path: Path) -> Iterator[BinaryIO]:
    """Open an output for an atomic write, creating its folder."""
    try:
        with replacing(path) as file:
            yield file
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Name another file.") from error


def write_output(path: Path, text: str) -> None:
    with output_file(path) as file:
        file.write(to_bytes(text))


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write rows as .jsonl, .tsv or, for any other suffix, CSV."""
    with output_file(path) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        if path.suffix == ".jsonl":
            text.writelines(to_json(dict(zip(header, row, strict=True))) for row in rows)
        else:
            writer = csv.writer(text, lineterminator="\n", delimiter="\t" if path.suffix == ".tsv" else ",")
            writer.writerow(map(_cell, header))
            writer.writerows(map(_cell, row) for row in rows)
        text.detach()  # This flushes, and leaves the file open.


def _cell(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would otherwise run as a formula."""
    if isinstance(value, list | dict):
        value = to_json(value).strip()
    if not isinstance(value, str) or not value.lstrip(" ").startswith(FORMULA_STARTS):
        return value
    try:
        float(value)  # A number, such as the label -1, is not a formula.
    except ValueError:
        return f"'{value}"
    return value
