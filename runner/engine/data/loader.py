"""Fetching each step's slices, in this process or ahead of time in loader workers."""

import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from runner.engine.data.cutting import Cut, NotRows
from runner.engine.data.splits import Split
from runner.engine.data.streams import Stream
from runner.engine.device.randomness import seed_all
from runner.engine.device.transfer import move_all
from runner.errors import RunError
from runner.internals.lightning import failing_on_stop
from runner.plan import Plan, Rows
from runner.progress import doing
from runner.runtime.parent_death import on_parent_death
from runner.seeds import Purpose, derive

# Data that changes at this many steps in a row is read without workers from then on.
MAX_SHORT_LIVES = 3


@dataclass
class Work:
    """A batch's row numbers by slice, and how to fetch them. A hook that does not use its `batch` is given this."""

    number: int
    index_in_epoch: int
    slices: Sequence[Rows]
    _fetch: Callable[[Rows, int, int], Any]
    fetched: dict[int, Any] = field(default_factory=dict)
    ends_epoch: bool = False
    meanwhile: Callable[[], None] = lambda: None
    """What the host does while the device computes these slices."""
    _fetch_resident: Callable[[Sequence[Rows]], list[Any] | None] = lambda slices: None

    def __post_init__(self) -> None:
        self.rows = sum(map(len, self.slices))

    def batch(self, index: int) -> Any:
        """The collated rows of one slice."""
        return self.fetched.pop(index) if index in self.fetched else self.fetch(index)

    def fetch(self, index: int) -> Any:
        """Like `batch`, but ignores anything prefetched."""
        return self._fetch(self.slices[index], self.number, index)

    def replace(self, batches: Mapping[int, Any]) -> None:
        """Use these per-slice batches from now on, after a hook has changed the batch."""
        self.fetched, self._fetch = {}, lambda rows, number, index: deepcopy(batches[index])
        self._fetch_resident = lambda slices: None

    def prefetch(self, held: Iterable[int], device: torch.device | None = None) -> None:
        """Read these slices together, and start moving them to any `device`."""
        missing = [index for index in held if len(self.slices[index]) and index not in self.fetched]
        batches = self._fetch_resident([self.slices[index] for index in missing]) or map(self.fetch, missing)
        self.fetched.update(zip(missing, batches, strict=True))
        if device:
            self.fetched = move_all(self.fetched, device)


class Batches(Dataset[dict[int, Any]]):
    def __init__(self, split: Split, plan: Plan, seed: int) -> None:
        self.split, self.plan, self.seed = split, plan, seed
        self.encode: Callable[[Any], Any] | None = None
        """If set, what the model wants done to its inputs on the host."""
        self.prefetch_to: torch.device | None = None
        """If set, each step's slices are fetched and moved there during the step before."""
        self.reading: Callable[[int], AbstractContextManager[Any]] = lambda number: nullcontext()
        """Entered while a batch's rows are read."""
        self.defers_collation = False
        """Whether a slice's rows are fetched as a list, for `whole` to make one batch of."""
        self.cut: Cut | None = None
        """If set, a slice is cut from the whole collated batch."""
        self._parts: dict[tuple[int, int, int], Any] = {}
        self.data_changes = 0
        self.is_sequential = isinstance(split.dataset, Stream)
        """Whether a batch may be read only when its turn has come."""

    def work(self, number: int) -> Work:
        index, slices = number % self.plan.steps_per_epoch, self.plan.slices(number)
        if self.is_sequential:  # Read now, so that an audit cannot roll back the stream's position.
            with self.reading(number):
                self.split.dataset.read_ahead(slices[-1][-1])
        ends_epoch = index + 1 == self.plan.steps_per_epoch
        return Work(number, index, slices, self._fetch, {}, ends_epoch, _fetch_resident=self.split.fetch_resident)

    def stream(self, numbers: Sequence[int], held: Callable[[int], range], workers: int) -> Iterator[Work]:
        """Yield the work of each batch in `numbers`. `held` maps a number of slices to this process's share."""
        if self.is_sequential:
            return map(self.work, numbers)
        works = self._from_workers(numbers, held, workers) if workers else map(self.work, numbers)
        return self._ahead(works, held) if self.prefetch_to else works

    def _ahead(self, works: Iterator[Work], held: Callable[[int], range]) -> Iterator[Work]:
        following: list[Work] = []

        def fetch_next() -> None:
            if not following and (work := next(works, None)):
                work.prefetch(held(len(work.slices)), self.prefetch_to)
                following.append(work)

        while work := following.pop() if following else next(works, None):
            work.meanwhile = fetch_next
            yield work

    def _from_workers(self, numbers: Sequence[int], held: Callable[[int], range], workers: int) -> Iterator[Work]:
        self._held, done, short_lives = held, 0, 0
        # Workers are forked with the data as it is, so a change to it needs new ones.
        while done < len(numbers) and short_lives < MAX_SHORT_LIVES:
            changes, first = self.data_changes, done
            loader = iter(self._loader(numbers[done:], workers))
            while done < len(numbers):
                with doing(f"waiting for loader worker {(done - first) % workers}"):
                    fetched = next(loader)
                work = self.work(numbers[done])
                work.fetched, done = fetched, done + 1
                yield work
                if self.data_changes != changes:
                    break
            short_lives = short_lives + 1 if done - first == 1 else 0
        yield from map(self.work, numbers[done:])

    def _loader(self, numbers: Sequence[int], workers: int) -> DataLoader[Any]:
        return DataLoader(
            self,
            batch_size=None,
            sampler=numbers,
            num_workers=workers,
            collate_fn=lambda fetched: fetched,
            worker_init_fn=_start_worker,
            multiprocessing_context="fork",
            pin_memory=torch.cuda.is_initialized(),
            generator=torch.Generator(),  # Otherwise it would draw from the global generator, which hooks use.
        )

    def forget_fetched(self, work: Work) -> None:
        """Discard prefetched rows, because a hook has changed the data since they were read."""
        work.fetched = {}
        self.data_changes += 1

    def whole(self, work: Work, parts: Sequence[Any] | None = None) -> Any:
        """Collate all slices' rows as one batch, each read with its slice's seed. `parts` has any already fetched."""
        seed = partial(derive, self.seed, Purpose.FETCH, work.number)
        with self.reading(work.number):
            if parts is None and not self.split.is_read_in_bulk:
                parts = [self.split.items(rows, seed(index)) for index, rows in enumerate(work.slices) if len(rows)]
            if parts is None or not all(isinstance(part, list) for part in parts):  # It makes its own batches.
                return self.split.fetch(np.concatenate(work.slices), seed(0))
            seed_all(seed())
            return self.split.collate([item for part in parts for item in part])

    def encoded(self, batch: Any) -> Any:
        return [self.encode(batch[0]), batch[1]] if self.encode else batch

    def __getitem__(self, number: int) -> dict[int, Any]:
        work = self.work(number)
        work.prefetch(self._held(len(work.slices)))
        return work.fetched

    @failing_on_stop
    def _fetch(self, rows: Rows, number: int, index: int) -> Any:
        if self.cut:
            if (key := (self.data_changes, number, index)) not in self._parts:
                self._parts = {(*key[:2], at): part for at, part in enumerate(self._cut_whole(self.cut, number))}
            return self.encoded(self._parts.pop(key))
        seed = derive(self.seed, Purpose.FETCH, number, index)
        with self.reading(number):
            return self.split.items(rows, seed) if self.defers_collation else self.encoded(self.split.fetch(rows, seed))

    def _cut_whole(self, cut: Cut, number: int) -> list[Any]:
        batch = self.whole(work := self.work(number))
        ends = accumulate(map(len, work.slices), initial=0)
        try:
            return [cut(batch, range(*pair), work.rows) for pair in pairwise(ends)]
        except NotRows:
            raise RunError(
                f"Batch {number + 1}, as your collate function made it, cannot be cut into its {work.rows} rows.\n"
                "Set batch.slicing=networks, or batch.collate=slices to collate each slice by itself."
            ) from None


class Epochs:
    """One unbroken stream of work, which Lightning reads an epoch at a time."""

    def __init__(self, stream: Iterator[Any], steps_per_epoch: int) -> None:
        self._stream, self._steps_per_epoch = stream, steps_per_epoch

    def __len__(self) -> int:
        return self._steps_per_epoch

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._stream)


def _start_worker(_: int) -> None:
    on_parent_death(signal.SIGKILL)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A pre-empted job still has a step to finish.
