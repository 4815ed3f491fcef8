"""Checks on the blocks of shards: whether rows are sorted by target, and whether splits share rows or ids."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..duplicates import check_overlap, hash_rows, is_common
from ..table import Encoded
from ..table.columns import Cells, Column
from ..table.leakage import refuse_shared_values

BIN_EDGES = (-1, -0.5, 0, 0.5, 1)  # For a standardised target.
# With two classes, blocks of 72% and 28% in turn come to this.
MAX_CONTINGENCY = 0.2
MAX_COMPARED_ROWS = 200_000
MAX_COPIED_SHARE = 0.01


class TargetOrder:
    """Detects rows sorted by target, by a streaming chi-squared test of blocks against classes."""

    def __init__(self, target: Mapping[str, Any]) -> None:
        self._classes = len(target.get("classes", ()))
        self._totals, self._squares = np.zeros((2, self._classes or len(BIN_EDGES) + 1))
        self._blocks = 0

    def add(self, targets: np.ndarray) -> None:
        classes = targets[targets >= 0] if self._classes else np.digitize(targets, BIN_EDGES)
        counts = np.bincount(classes, minlength=len(self._totals))
        self._totals += counts
        self._squares += counts * counts / max(1, len(classes))
        self._blocks += 1

    def is_sorted(self) -> bool:
        present, rows = self._totals > 0, self._totals.sum()
        statistic = rows * ((self._squares[present] / self._totals[present]).sum() - 1)
        freedom = max(0, (self._blocks - 1) * (present.sum() - 1))
        return bool(freedom and statistic > freedom + 6 * np.sqrt(freedom) + MAX_CONTINGENCY * rows)


class HeldOutRows:
    """The first rows of a validation or test split, and which of them the training rows repeat."""

    def __init__(self, split: str, identifiers: Sequence[str]) -> None:
        self.split = split
        self._keys: list[int] = []
        self._unseen: set[int] = set()
        self._owners: dict[str, set[str]] = {name: set() for name in identifiers}

    def add(self, block: Encoded, cells: Cells) -> None:
        if len(self._keys) < MAX_COMPARED_ROWS:
            self._keys += (keys := row_keys(block))
            self._unseen.update(keys)
            for name in self._owners.keys() & cells.names:
                self._owners[name].update(() if _is_row_number(cells[name]) else cells[name].values)

    def compare(self, trained: list[int], cells: Cells) -> None:
        self._unseen.difference_update(trained)
        for name in self._owners.keys() & cells.names:
            refuse_shared_values(name, self._owners[name].intersection(cells[name].values), f"the {self.split} files'")

    def check(self, notes: list[str]) -> None:
        keys = np.array(self._keys, np.uint64)
        copies = sum(key not in self._unseen for key in keys[~is_common(keys)].tolist())
        check_overlap(copies, len(keys), self.split, MAX_COPIED_SHARE, notes)


def _is_row_number(column: Column) -> bool:
    """Whether the column just numbers the rows. Such an id may start again in each file."""
    is_distinct = len(column.texts) == len(column.codes) and column.looks_like("number")
    return is_distinct and bool((np.diff(column.parsed("number", ".")[column.codes]) == 1).all())


def row_keys(block: Encoded) -> list[int]:
    rows = map(str.encode, block.inputs) if isinstance(block.inputs, list) else block.inputs
    return list((hash_rows(rows) ^ block.targets.view(np.uint64)).tolist())
