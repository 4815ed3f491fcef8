"""Plans of which rows each step reads. A plan depends on the experiment alone, never on the layout."""

from bisect import bisect_right, insort
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from runner.contracts import Plan as Plan
from runner.contracts import Recipe
from runner.seeds import Purpose, derive
from runner.shares import even_ranges as even_ranges
from runner.shares import even_sizes, slice_count

Rows = NDArray[np.int64]
# With more rows than this, an epoch's order is computed lazily. Stored runs depend on the value: never change it.
MAX_LISTED_ROWS = 2**17
BLOCK = 2**13
ROUNDS = 6


class LongOrder:
    """An epoch's order of very many rows, of which any range can be computed without listing the rest.

    It interleaves one order for each seed. Indexing it with a `slice` gives an array of row numbers.
    """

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
    """Permute with a Feistel network over a power of 4, applied again to any result beyond `length`."""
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


def permutation(length: int, seed: int, *place: int) -> Rows:
    state = derive(seed, Purpose.ORDER, *place)
    # RandomState, unlike Generator, promises the same stream in every NumPy release.
    return np.random.RandomState([state >> 32, state & 0xFFFFFFFF]).permutation(length)


class RowPlan:
    """Reads `orders` independent orders of all rows side by side, and splits each batch evenly into slices."""

    def __init__(self, rows: int, recipe: Recipe, seed: int, shuffle: bool, orders: int = 1) -> None:
        self.rows, self.recipe, self.seed, self.shuffle, self.orders = rows, recipe, seed, shuffle, orders
        self.name = "data" if orders == 1 else f"off, with {orders} orders"
        self.rows_per_epoch = rows * orders
        self.steps_per_epoch = -(-self.rows_per_epoch // recipe.size)
        # Two, because loaders and asynchronous workers read across an epoch's end.
        self._order = lru_cache(maxsize=2)(self._make_order)

    @property
    def smallest_slice(self) -> int:
        size = self.recipe.size
        batches = {min(size, self.rows_per_epoch), self.rows_per_epoch % size} - {0}
        return min(even_sizes(rows, slice_count(rows, size, self.recipe.slices))[-1] for rows in batches)

    def slices(self, number: int) -> list[Rows]:
        epoch, index = divmod(number, self.steps_per_epoch)
        start = index * self.recipe.size
        rows = self._order(epoch)[start : start + self.recipe.size]
        if self.orders > 1:
            # Group the rows by their order, as if each order were one replica's batch.
            rows = np.concatenate([rows[(order - start) % self.orders :: self.orders] for order in range(self.orders)])
        count = slice_count(len(rows), self.recipe.size, self.recipe.slices)
        return [rows[part.start : part.stop] for part in even_ranges(len(rows), count)]

    def _make_order(self, epoch: int) -> Rows | LongOrder:
        if self.rows > MAX_LISTED_ROWS:
            seeds = [derive(self.seed, Purpose.ORDER, epoch, order) for order in range(self.orders)]
            return LongOrder(self.rows, seeds, self.shuffle)
        orders = [
            permutation(self.rows, self.seed, epoch, order) if self.shuffle else np.arange(self.rows)
            for order in range(self.orders)
        ]
        return np.stack(orders, axis=1).reshape(-1)


class FilePlan:
    """Assigns whole files to streams, one stream for each slice, for the whole run. Rows are numbered across files.

    Each epoch shuffles a stream's files, and the rows within each block of `block_rows`. So a file is read
    sequentially, and memory does not grow with the number of rows. With `cuts_files`, each stream is a contiguous range
    of rows instead, so that only an epoch's last batch is short.
    """

    def __init__(
        self,
        file_rows: Sequence[int],
        block_rows: int,
        recipe: Recipe,
        seed: int,
        shuffle: bool,
        cuts_files: bool = False,
    ) -> None:
        self.name = "file, cut evenly" if cuts_files else "file"
        self.block_rows, self.seed, self.shuffle = block_rows, seed, shuffle
        self._rows = np.array(file_rows, dtype=np.int64)
        self._sizes = even_sizes(recipe.size, recipe.slices)
        ends = self._cut(recipe) if cuts_files else None
        self._firsts = np.cumsum(self._rows) - self._rows
        self.streams: list[list[int]] = [[] for _ in self._sizes]
        self._lengths = [0] * recipe.slices
        # The largest file first, to the shortest stream, so that the streams end at about the same step.
        for file in sorted(np.flatnonzero(self._rows).tolist(), key=lambda file: -self._rows[file]):
            stream = bisect_right(ends, self._firsts[file]) if ends else self._lengths.index(min(self._lengths))
            insort(self.streams[stream], file)
            self._lengths[stream] += int(self._rows[file])
        filled = [(length, size) for length, size in zip(self._lengths, self._sizes, strict=True) if length]
        self.rows_per_epoch = sum(self._lengths)
        self.steps_per_epoch = max(-(-length // size) for length, size in filled)
        self.smallest_slice = min(length % size or size for length, size in filled)
        self._files = lru_cache(maxsize=2 * recipe.slices)(self._order_files)
        self._block = lru_cache(maxsize=2 * recipe.slices)(self._order_block)

    def slices(self, number: int) -> list[Rows]:
        epoch, index = divmod(number, self.steps_per_epoch)
        return [self._read(epoch, stream, index * size, (index + 1) * size) for stream, size in enumerate(self._sizes)]

    def _cut(self, recipe: Recipe) -> list[int]:
        """Split the files so that all streams run out at the last step, and return where each stream ends.

        From here on, each part of a file is treated as a file.
        """
        bounds = np.cumsum([0, *self._rows])
        steps, rest = divmod(int(bounds[-1]), recipe.size)
        ends = np.cumsum(np.array(self._sizes) * steps + even_sizes(rest, recipe.slices))
        # The rest of a block that is cut is a part too, so that later blocks begin where the file's own do.
        files = np.searchsorted(bounds[:-1], ends, side="right") - 1
        blocks = np.minimum(ends + (bounds[files] - ends) % self.block_rows, bounds[files + 1])
        self._rows = np.diff(np.unique([*bounds, *ends, *blocks]))
        return list(ends.tolist())

    def _read(self, epoch: int, stream: int, start: int, stop: int) -> Rows:
        files, starts = self._files(epoch, stream)
        parts = [np.empty(0, dtype=np.int64)]
        while start < min(stop, self._lengths[stream]):
            place = bisect_right(starts, start) - 1
            block, offset = divmod(start - starts[place], self.block_rows)
            parts.append(self._block(epoch, files[place], block)[offset : offset + stop - start])
            start += len(parts[-1])
        return np.concatenate(parts)

    def _order_files(self, epoch: int, stream: int) -> tuple[list[int], list[int]]:
        """The stream's files in this epoch's order, and where in the stream each begins."""
        files = self.streams[stream]
        if self.shuffle:
            files = [files[place] for place in permutation(len(files), self.seed, epoch, stream)]
        return files, [0, *np.cumsum(self._rows[files]).tolist()]

    def _order_block(self, epoch: int, file: int, block: int) -> Rows:
        start = block * self.block_rows
        length = min(self.block_rows, int(self._rows[file]) - start)
        order = permutation(length, self.seed, epoch, file, block) if self.shuffle else np.arange(length)
        return order + (int(self._firsts[file]) + start)


class OneBatch:
    """Repeats another plan's first batch, for debug=overfit."""

    steps_per_epoch = 1

    def __init__(self, plan: Plan) -> None:
        self.name, self._slices = plan.name, plan.slices(0)
        self.rows_per_epoch = sum(map(len, self._slices))
        self.smallest_slice = min(len(rows) for rows in self._slices if len(rows))

    def slices(self, number: int) -> Sequence[Rows]:
        return self._slices


def last_batch(plan: Plan) -> int:
    """The number of rows in an epoch's last batch. It avoids shuffling, which may take minutes for many orders."""
    if type(plan) is RowPlan:
        return plan.rows_per_epoch % plan.recipe.size or plan.recipe.size
    return sum(map(len, plan.slices(plan.steps_per_epoch - 1)))


class EvaluationPlan:
    """Every row once, in order, in slices of `slice_rows`."""

    def __init__(self, rows: int, slice_rows: int, limit: int | None = None) -> None:
        self.slice_rows = slice_rows
        self.total = rows if limit is None else min(rows, limit * slice_rows)
        self.count = -(-self.total // slice_rows)

    def rows(self, index: int) -> Rows:
        return np.arange(index * self.slice_rows, min((index + 1) * self.slice_rows, self.total))
