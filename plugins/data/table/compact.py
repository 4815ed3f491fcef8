"""A table's features, with each category and text held as a code until its rows are asked for."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np


class Codes(NamedTuple):
    """A column's features. Code `c` sets those at `places[starts[c] : starts[c + 1]]` to `values[c]`."""

    rows: np.ndarray
    """Each row's code, or -1 for a row that sets none."""
    starts: np.ndarray
    places: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class CompactFeatures:
    """A compact form of a float32 array of (rows, width). The features that it does not store are zero."""

    width: int
    numbers: np.ndarray
    """float32 of (rows, len(number_places))."""
    number_places: np.ndarray
    coded: list[tuple[int, Codes]]
    """Each with the place of its first feature."""
    gain: float

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, rows: np.ndarray) -> Self:
        coded = [(first, codes._replace(rows=codes.rows[rows])) for first, codes in self.coded]
        return replace(self, numbers=self.numbers[rows], coded=coded)

    def expand(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        numbers = self.numbers[rows]
        out = np.zeros((len(numbers), self.width), np.float32)
        out[:, self.number_places] = numbers * self.gain
        for first, column in self.coded:
            codes = column.rows[rows]
            filled = np.flatnonzero(codes >= 0)
            codes = codes[filled]
            counts = column.starts[codes + 1] - column.starts[codes]
            # The ranges of all those codes, end to end.
            entries = np.arange(counts.sum()) + np.repeat(column.starts[codes] + counts - counts.cumsum(), counts)
            values = np.repeat(column.values[codes] * self.gain, counts)
            out[np.repeat(filled, counts), first + column.places[entries]] = values
        return out
