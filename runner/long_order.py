"""Shuffled orders of many rows, of which any stretch is computed without listing the rest."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from runner.seeds import derive

BLOCK = 2**13
ROUNDS = 6


class LongOrder:
    """One order of `rows` for each seed, interleaved. A slice of it is an array of row numbers."""

    def __init__(self, rows: int, seeds: Sequence[int], shuffle: bool) -> None:
        self.rows, self.seeds, self.shuffle = rows, seeds, shuffle
        self._block = lru_cache(maxsize=2)(self._make_block)

    def __getitem__(self, stretch: slice) -> NDArray[np.int64]:
        start, stop, _ = stretch.indices(self.rows * len(self.seeds))
        size = BLOCK * len(self.seeds)
        firsts = range(start - start % size, stop, size)
        return np.concatenate([self._block(first // size)[max(0, start - first) : stop - first] for first in firsts])

    def _make_block(self, block: int) -> NDArray[np.int64]:
        places = np.arange(block * BLOCK, min((block + 1) * BLOCK, self.rows), dtype=np.uint64)
        orders = [_scatter(places, self.rows, seed) if self.shuffle else places for seed in self.seeds]
        return np.stack(orders, axis=1).reshape(-1).astype(np.int64)


def _scatter(places: NDArray[np.uint64], length: int, seed: int) -> NDArray[np.uint64]:
    """A Feistel network permutes the numbers below a power of 4. One that lands beyond `length` goes through again."""
    half = np.uint64(((length - 1).bit_length() + 1) // 2)
    keys = [np.uint64(derive(seed, turn)) for turn in range(ROUNDS)]
    rows, pending = places.copy(), np.arange(len(places))
    while len(pending):
        left, right = np.divmod(rows[pending], np.uint64(1) << half)
        for key in keys:
            mixed = (right + key) * np.uint64(0xBF58476D1CE4E5B9)
            mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
            left, right = right, left ^ mixed >> (np.uint64(64) - half)
        rows[pending] = left << half | right
        pending = pending[rows[pending] >= length]
    return rows
