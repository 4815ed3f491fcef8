"""What a DataLoader says about its rows: the data set, how batches are collated, and the order."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
from lightning_utilities import apply_to_collection
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, IterableDataset, RandomSampler, SequentialSampler

from runner.contracts import Config, Recipe
from runner.engine.data.plans import Sampled
from runner.engine.data.splits import Split
from runner.engine.device.digests import digest
from runner.errors import InputError
from runner.internals.lightning import combination_mode
from runner.plan import Rows
from runner.shares import even_sizes, slice_count

Loader = DataLoader[Any]


class Collated:
    """A data set together with its loader's collate function."""

    holds_the_users_state = True

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], transfer: Callable[[Any], Any]) -> None:
        self.dataset, self.collate, self._transfer = dataset, collate, transfer

    def collate_fn(self, rows: Any) -> Any:
        return self._transfer(self.collate(rows))

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> Any:
        return self.dataset[row]

    def __getitems__(self, rows: list[int]) -> Any:
        several = getattr(self.dataset, "__getitems__", None)
        return several(rows) if several else [self.dataset[row] for row in rows]


class Combined:
    """Several training loaders as one data set with consecutive row numbers. Slices share each batch equally."""

    holds_the_users_state = True

    def __init__(self, combined: CombinedLoader, transfer: Callable[[Any], Any]) -> None:
        self._nest, self._loaders, self._transfer = combined.iterables, combined.flattened, transfer
        mode = combination_mode(combined)
        if mode not in ("max_size_cycle", "min_size") or not all(map(is_numbered, self._loaders)):
            raise InputError(
                "Training loaders can be combined if each has a batch size and rows that can be read by number, in "
                f"the mode max_size_cycle or min_size; this has {mode}.\nOtherwise join them in one IterableDataset."
            )
        self._batches = (max if mode == "max_size_cycle" else min)(map(len, self._loaders))
        self.datasets = [loader.dataset for loader in self._loaders]
        self._firsts = np.array([0, *ConcatDataset.cumsum(self.datasets)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, row: int) -> tuple[int, Any]:
        number = int(self._firsts.searchsorted(row, side="right")) - 1
        return number, self.datasets[number][row - int(self._firsts[number])]

    def collate_fn(self, items: Sequence[tuple[int, Any]]) -> Any:
        rows = [[row for source, row in items if source == number] for number in range(len(self._loaders))]
        batches = iter([loader.collate_fn(its_own) for loader, its_own in zip(self._loaders, rows, strict=True)])
        return self._transfer(apply_to_collection(self._nest, DataLoader, lambda _: next(batches)))

    def content_hash(self) -> str:
        return digest([Split("train", Collated(one.dataset, one.collate_fn, same)).hash for one in self._loaders])

    def plan(self, source: Any, recipe: Recipe, seed: int) -> Sampled:
        orders = [Order(loader, source) for loader in self._loaders]

        def draw(epoch: int, is_live: bool) -> list[Rows]:
            # A shorter loader begins again, and no loader needs more passes than there are batches.
            cycles = [
                chain.from_iterable(map(one.batches, repeat(epoch, self._batches), repeat(is_live))) for one in orders
            ]
            passes = [islice(one, self._batches) for one in cycles]
            return [np.concatenate(list(map(np.add, parts, self._firsts))) for parts in zip(*passes, strict=False)]

        def cut(rows: Rows) -> list[Rows]:
            sources = self._firsts.searchsorted(rows, side="right") - 1
            parts = [rows[sources == number] for number in range(len(self._loaders))]
            count = next(n for n in range(recipe.slices, 0, -1) if all(len(part) % n == 0 for part in parts))
            return list(map(np.concatenate, zip(*(np.split(part, count) for part in parts), strict=True)))

        return Sampled("combined loaders", draw, cut, seed)


class Order:
    """A loader's samplers. Prefetching uses copies, so that it does not advance their generators and counters."""

    def __init__(self, loader: Loader, source: Any) -> None:
        shared = [loader.dataset, source, source.trainer]
        self._has_batches, self._live = loader.batch_sampler is not None, sampler_of(loader)
        self._copy = deepcopy(self._live, {id(one): one for one in shared})

    def batches(self, epoch: int, is_live: bool = False) -> Iterator[Rows]:
        sampler = self._begin(epoch, is_live)
        return map(_numbers, sampler if self._has_batches else ([row] for row in sampler))

    def rows(self, epoch: int, is_live: bool) -> Rows:
        return _numbers(self._begin(epoch, is_live).sampler)

    def _begin(self, epoch: int, is_live: bool) -> Any:
        outer = self._live if is_live else self._copy
        inner = getattr(outer, "sampler", None) if self._has_batches else outer
        if callable(set_epoch := getattr(inner, "set_epoch", None)):  # Where Lightning calls it.
            set_epoch(epoch)
        return outer


def sampler_of(loader: Loader) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def same(value: Any) -> Any:
    return value


def flattened(given: Any, split: str) -> list[Loader]:
    """The loaders in what a `*_dataloader` method returned."""
    if isinstance(given, CombinedLoader) and split != "train" and combination_mode(given) != "sequential":
        raise InputError(f"{split}_dataloader combines its loaders side by side. Return them as a list.")
    if given is None or (isinstance(given, list | tuple) and not given):
        return []
    loaders = (given if isinstance(given, CombinedLoader) else CombinedLoader(given)).flattened
    if others := [one for one in loaders if not isinstance(one, DataLoader)]:
        raise InputError(f"{split}_dataloader returned a {type(others[0]).__name__}. Return DataLoaders.")
    return loaders


def is_numbered(loader: Any) -> bool:
    return not isinstance(loader.dataset, IterableDataset) and loader.batch_sampler is not None


def collation(loader: Loader) -> Callable[[Any], Any]:
    """The loader's collate function. With batch_size=None, each row is already a whole batch."""
    return loader.collate_fn if loader.batch_sampler is not None else lambda rows: loader.collate_fn(rows[0])


def has_own_batches(loader: Loader) -> bool:
    return type(loader.batch_sampler) is not BatchSampler or loader.batch_size is None


def has_own_order(loader: Loader) -> bool:
    """Whether a custom sampler chooses the loader's rows, beyond batch_size and shuffle."""
    if isinstance(loader.dataset, IterableDataset):
        return False
    sampler: Any = loader.sampler
    takes_every_row = type(sampler) in (RandomSampler, SequentialSampler) and len(sampler) == len(loader.dataset)  # type: ignore[arg-type]
    return has_own_batches(loader) or not takes_every_row or getattr(sampler, "replacement", False)


def batch_settings(loader: Loader) -> Config:
    """The `batch.` settings that correspond to a training loader's arguments."""
    shuffles = {"shuffle": isinstance(loader.sampler, RandomSampler)}
    return {"size": loader.batch_size, **(shuffles if is_numbered(loader) and not has_own_order(loader) else {})}


def sampled_plan(loader: Loader, source: Any, recipe: Recipe, seed: int) -> Sampled:
    samplers = Order(loader, source)

    def draw(epoch: int, is_live: bool) -> list[Rows]:
        if has_own_batches(loader):
            return list(samplers.batches(epoch, is_live))
        if (size := sampler_of(loader).batch_size) != loader.batch_size:
            raise InputError(
                f"A hook has set the training loader's batch_size to {size}, and the steps of a run are planned at its "
                "start.\nTo grow the batch, use the callback GradientAccumulationScheduler."
            )
        order = samplers.rows(epoch, is_live)
        stop = len(order) - (recipe.size - 1 if loader.drop_last else 0)
        return [order[start : start + recipe.size] for start in range(0, stop, recipe.size)]

    def cut(rows: Rows) -> list[Rows]:
        own = has_own_batches(loader)
        count = min(recipe.slices, len(rows)) if own else slice_count(len(rows), recipe.size, recipe.slices)
        return np.split(rows, np.cumsum(even_sizes(len(rows), count))[:-1])

    return Sampled("sampler", draw, cut, seed)


def _numbers(indices: Iterable[Any]) -> Rows:
    try:
        return np.fromiter(indices, dtype=np.int64)
    except (TypeError, ValueError) as error:
        raise InputError(f"A loader's sampler gives something other than row numbers: {error}.") from error
