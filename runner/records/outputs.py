"""Files that the user names for a command to write."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from runner.config.places import local_path
from runner.errors import InputError
from runner.files import replacing, to_bytes
from runner.records.folder import CHECKPOINTS, ENCODING, RECORDS


def output_path(typed: str) -> Path:
    """A shell leaves the ~ in --json=~/scores.json as it is."""
    return Path(os.path.expanduser(local_path(typed)))


def check_outputs(outputs: Mapping[str, Path | None], runs: Sequence[Path], data: Sequence[Path] = ()) -> None:
    """Refuse, before any slow work, an output that would replace a part of a run, the data or another output.

    `outputs` has each flag's path, or None if the flag was not given.
    """
    taken = {path.resolve(): "the data" for path in data}
    taken |= {(run / name).resolve(): "a part of a run" for run in runs for name in (*RECORDS, ENCODING)}
    for flag, path in outputs.items():
        if path is None:
            continue
        target = path.resolve()
        if path.exists() and not path.is_file():
            raise InputError(f"{flag} {path} is no regular file. Name one.")
        if target in taken:
            raise InputError(f"{flag} {path} would overwrite {taken[target]}. Name another file.")
        if any(target.is_relative_to((run / CHECKPOINTS).resolve()) for run in runs):
            raise InputError(f"{flag} {path} lies among a run's checkpoints. Name another file.")
        taken[target] = f"the output of {flag}"


@contextmanager
def output_file(path: Path) -> Iterator[BinaryIO]:
    """Its folder is made, and the file appears whole or not at all."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            yield file
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Name another file.") from error


def write_output(path: Path, text: str) -> None:
    with output_file(path) as file:
        file.write(to_bytes(text))
