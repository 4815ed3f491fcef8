"""An IterableDataset as rows with numbers. Every process reads all of it, and computes on its own slices."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from itertools import count, islice
from typing import Any, NamedTuple

from runner.engine.device.digests import digest
from runner.engine.device.randomness import own_randomness, seed_all
from runner.errors import InputError, RunError
from runner.progress import still_working
from runner.seeds import Purpose, derive

KEPT_BLOCKS = 3


class Reading(NamedTuple):
    seed: int
    block_rows: int
    """Rows are read a batch at a time, each batch under a seed of its own."""
    most_rows: int | None
    """Those that the run can use, if it sets a limit."""
    seconds: float
    """How long counting the rows may take."""


class Stream:
    """An IterableDataset with numbered rows. `undoing` returns a function that restores its current state."""

    def __init__(
        self,
        source: Any,
        collate: Callable[[Any], Any],
        reading: Reading,
        undoing: Callable[[Any], Callable[[], None]],
    ) -> None:
        self.source, self.collate_fn, self._reading = source, collate, reading
        self._blocks: dict[tuple[int, int], list[Any]] = {}
        self._place, self._rows = (-1, 0), 0
        self._undo = undoing(source)
        self._hash = self._first_rows()
        self._rows, self._is_whole = self._count()
        self.repeats = self._first_rows() == self._hash
        """Whether the same seed gives the same rows again. If not, the source keeps state from pass to pass."""
        self.rewind()

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, row: int) -> Any:
        epoch, place = divmod(row, self._rows)
        self.read_ahead(row)
        block, offset = divmod(place, self._reading.block_rows)
        return deepcopy(self._blocks[epoch, block][offset])  # A step may change it, and an audit reads it again.

    def content_hash(self) -> str:
        return self._hash

    def rewind(self) -> None:
        """Forget what was read while the experiment loaded, since a hook may yet change the source."""
        self._blocks, self._place = {}, (-1, 0)
        if not self.repeats:
            self._undo()

    def read_ahead(self, row: int) -> None:
        """Read the stream up to `row`. A row that was already dropped is reached by restarting the epoch."""
        size, (epoch, place) = self._reading.block_rows, divmod(int(row), self._rows)
        if (epoch, wanted := place // size) in self._blocks:
            return
        if epoch != self._place[0] or wanted < self._place[1]:
            self._passing, self._place = self._pass(epoch), (epoch, 0)
        for block in range(self._place[1], wanted + 1):
            rows, expected = next(self._passing), min(size, self._rows - block * size)
            has_more = (
                self._is_whole and (block + 1) * size >= self._rows and (len(rows) > expected or next(self._passing))
            )
            if len(rows) < expected or has_more:
                raise RunError(
                    f"The stream {type(self.source).__name__} gives {'more' if has_more else 'fewer'} rows in epoch "
                    f"{epoch} than the {self._rows:,} that it gave at first.\nHave it give the same number each time, "
                    "or set trainer.limit_train_batches to a number that it always reaches."
                )
            self._blocks[epoch, block], self._place = rows, (epoch, block + 1)
            if len(self._blocks) > KEPT_BLOCKS:
                del self._blocks[next(iter(self._blocks))]
            still_working()

    def _pass(self, epoch: int) -> Iterator[list[Any]]:
        """Yield an epoch's rows in blocks, and empty blocks after the source ends."""
        with self._seeded(epoch):
            rows = iter(self.source)
        for block in count():
            with self._seeded(epoch, block):
                read = list(islice(rows, self._reading.block_rows))
            yield read

    @contextmanager
    def _seeded(self, *place: int) -> Iterator[None]:
        with own_randomness():
            seed_all(derive(self._reading.seed, Purpose.STREAM, *place))
            yield

    def _first_rows(self) -> str:
        rows: Sequence[Any] = next(self._pass(0))
        with self._seeded():
            return digest([self.collate_fn([row]) for row in rows])

    def _count(self) -> tuple[int, bool]:
        """The rows of an epoch, and whether the source was seen to end there."""
        most, total, deadline = self._reading.most_rows, 0, time.monotonic() + self._reading.seconds
        if hasattr(self.source, "__len__"):
            return len(self.source), False
        for rows in self._pass(0):
            total += len(rows)
            if len(rows) < self._reading.block_rows or (most is not None and total >= most):
                return total, len(rows) < self._reading.block_rows
            if time.monotonic() > deadline:
                break
            still_working()
        raise InputError(
            f"The stream {type(self.source).__name__} has not ended after {total:,} rows and trainer.timeout.\n"
            "Give it a __len__, or set trainer.max_steps, or its split's trainer.limit_train_batches, "
            "limit_val_batches or limit_test_batches."
        )
