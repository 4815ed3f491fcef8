"""File name rules that the folder readers share. The config check imports this, so it must not import torch."""

from collections.abc import Sequence

from runner.text import first_few

# A folder's name, and the split that it holds.
SPLIT_FOLDERS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


def quoted(names: Sequence[str]) -> str:
    return first_few(list(map(repr, names)), 5)
