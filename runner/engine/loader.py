"""Fetching each step's slices, in this process or ahead of time in loader workers."""

import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from torch.utils.data import DataLoader, Dataset

from runner.engine.data import Split
from runner.launch.lifeline import on_parent_death
from runner.plan import Plan, Rows
from runner.seeds import Purpose, derive


@dataclass
class Work:
    """One batch of the plan. This is the `batch` that Lightning's callbacks are given."""

    number: int
    index_in_epoch: int
    slices: Sequence[Rows]
    _fetch: Callable[[Rows, int, int], Any]
    fetched: dict[int, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.rows = sum(map(len, self.slices))

    def batch(self, index: int) -> Any:
        """The collated rows of one slice."""
        return self.fetched.pop(index) if index in self.fetched else self._fetch(self.slices[index], self.number, index)

    def prefetch(self, held: Iterable[int]) -> None:
        self.fetched = {index: self.batch(index) for index in held if len(self.slices[index])}


class Batches(Dataset[dict[int, Any]]):
    def __init__(self, split: Split, plan: Plan, seed: int) -> None:
        self.split, self.plan, self.seed = split, plan, seed

    def work(self, number: int) -> Work:
        return Work(number, number % self.plan.steps_per_epoch, self.plan.slices(number), self._fetch)

    def stream(self, numbers: Sequence[int], held: Callable[[int], range], workers: int) -> Iterator[Work]:
        """The work of each batch in `numbers`. `held` gives the slices that we compute, from their count."""
        if not workers:
            yield from map(self.work, numbers)
            return
        self._held = held
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=numbers,
            num_workers=workers,
            collate_fn=lambda fetched: fetched,
            worker_init_fn=_start_worker,
            multiprocessing_context="fork",
        )
        for number, fetched in zip(numbers, loader, strict=True):
            work = self.work(number)
            work.fetched = fetched
            yield work

    def __getitem__(self, number: int) -> dict[int, Any]:
        work = self.work(number)
        work.prefetch(self._held(len(work.slices)))
        return work.fetched

    def _fetch(self, rows: Rows, number: int, index: int) -> Any:
        return self.split.fetch(rows, derive(self.seed, Purpose.FETCH, number, index))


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
