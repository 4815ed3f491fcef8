"""Listing and naming files, for the folder readers. The config check imports this, so it must not import torch."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from runner.errors import InputError
from runner.progress import still_working
from runner.text import first_few

# A folder's name, and the split that it holds.
SPLIT_FOLDERS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


def quoted(names: Sequence[str]) -> str:
    return first_few(list(map(repr, names)), 5)


def visible_entries(folder: Path, skipped: list[Path]) -> list[Path]:
    """A folder's entries by name. The hidden ones are added to `skipped` instead."""
    still_working()
    try:
        entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror}. Check data.path.") from error
    hidden = {entry for entry in entries if entry.name.startswith(".") or entry.name == "__MACOSX"}
    skipped += sorted(hidden)
    return [entry for entry in entries if entry not in hidden]


def files_below(folder: Path, skipped: list[Path], above: tuple[str, ...] = ()) -> Iterator[Path]:
    """The visible files at any depth, sorted by path. Links are followed, except to the folders `above`."""
    real = os.path.realpath(folder)
    entries = [] if real in above else visible_entries(folder, skipped)  # A link may lead back up.
    if not entries:
        skipped.append(folder)
    for entry in entries:
        if entry.is_dir():
            yield from files_below(entry, skipped, (*above, real))
        else:
            yield entry
