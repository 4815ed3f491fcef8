"""Reading rows from a data set, and learning its shapes, classes and hash."""

import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset, default_collate

from runner.engine.data.rows import has_target, input_and_target
from runner.engine.data.streams import Stream
from runner.engine.device.digests import digest
from runner.engine.device.randomness import seed_all
from runner.engine.device.transfer import ResidentRows
from runner.engine.state.calls import outline
from runner.engine.state.snapshot import Snapshot
from runner.errors import InputError, suggest
from runner.internals.lightning import failing_on_stop
from runner.plan import Rows
from runner.progress import still_working
from runner.seeds import Purpose, derive
from runner.shares import even_ranges

SPLITS = ("train", "val", "test")
# Further loaders of validation or test rows are val_1, val_2 and so on.
SPLIT_NAME = re.compile(r"train|(val|test)(_[1-9]\d*)?")
MAX_HASHED_ROWS = 2048
SAMPLED_ROWS = 16
MAX_TAGS = 2000
MAX_HASHING_SECONDS = 3
# For each row. A wider array may be a cache that is still empty, or too large to read.
MAX_COLUMN_BYTES = 256


def kind_of(split: str) -> str:
    return split.partition("_")[0]


def number_of(split: str) -> int:
    return int(split.partition("_")[2] or 0)


class TensorRows(Dataset[tuple[Tensor, Tensor]]):
    """Rows held in memory, of which a slice is fetched with one index operation.

    `convert` turns a batch of stored inputs into the model's, and must not be random.
    """

    def __init__(
        self,
        inputs: Tensor,
        targets: Tensor,
        num_classes: int | None = None,
        convert: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.inputs, self.targets, self.num_classes, self.convert = inputs, targets, num_classes, convert

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        inputs, targets = self.fetch_rows(np.array([range(len(self))[row]]))
        return inputs[0], targets[0]

    def fetch_rows(self, rows: Rows) -> list[Tensor]:
        index = torch.from_numpy(rows)
        inputs = self.inputs.index_select(0, index)
        return [self.convert(inputs) if self.convert else inputs, self.targets.index_select(0, index)]

    def content_hash(self) -> str:
        return digest([self.inputs, self.targets])


class Splits(dict[str, Any]):
    """What a data `_target_` may return in place of a plain mapping, to say more about its rows."""

    def __init__(
        self,
        datasets: Mapping[str, Any],
        *,
        task: str | None = None,
        notes: Sequence[str] = (),
        class_names: Sequence[str] | None = None,
        encoding: Mapping[str, Any] | None = None,
        input_shape: tuple[int, ...] | None = None,
    ) -> None:
        """`notes` are shown at the start. `encoding` is plain data that is saved with the run, and that `evaluate`
        hands back to a `_target_` whose signature names it. Where rows differ in shape, `input_shape` is the largest.
        """
        super().__init__(datasets)
        self.task, self.notes, self.class_names, self.encoding = task, notes, class_names, encoding
        self.input_shape = input_shape


class Split:
    """One of a user's data sets. It may offer `fetch_rows`, `content_hash`, `collate_fn` and `num_classes`."""

    def __init__(self, name: str, dataset: Any) -> None:
        if isinstance(dataset, IterableDataset) or not all(
            hasattr(dataset, need) for need in ("__len__", "__getitem__")
        ):
            raise InputError(
                f"The data's {name} split is a {type(dataset).__name__}, whose rows cannot be read by number.\n"
                "Return a data set with __len__ and __getitem__, such as a TensorDataset, and no DataLoader."
            )
        self.name, self.dataset, self.rows = name, dataset, len(dataset)
        self.collate = getattr(dataset, "collate_fn", default_collate)
        self._fetch_rows = _bulk_reader(dataset)
        self._resident: ResidentRows | None = None

    @property
    def is_read_in_bulk(self) -> bool:
        return self._fetch_rows is not None

    def keep_on(self, device: torch.device, most_bytes: int) -> None:
        """Cache the rows on the device, if they fit and are plain tensors that do not depend on other rows or calls."""
        if self._fetch_rows is None or not _is_tensors(self.dataset):
            return
        first = self._fetch_rows(np.array([0]))
        if all(type(part) is Tensor for part in first) and sum(part.nbytes for part in first) * self.rows <= most_bytes:
            columns = zip(*map(self._fetch_rows, self._chunks()), strict=True)
            self._resident = ResidentRows([torch.cat([part.to(device) for part in parts]) for parts in columns])

    @failing_on_stop
    def fetch(self, rows: Rows, seed: int) -> Any:
        """The collated rows. Any randomness in reading them follows from `seed`."""
        if self._resident is not None:
            return self._resident.fetch([rows])[0]
        if self._fetch_rows is not None:
            return self._fetch_rows(rows)
        return self.collate(self.items(rows, seed))

    def fetch_resident(self, slices: Sequence[Rows]) -> list[Any] | None:
        """The batch of each slice, if the rows are held on the device."""
        return self._resident.fetch(slices) if self._resident and slices else None

    def reader(self, rows: Rows, seed: int) -> Callable[[range], Any]:
        """Read the rows once, and return a function that collates any range of them."""
        if self._fetch_rows is not None:
            return lambda part: self.fetch(rows[part.start : part.stop], seed)
        items = self.items(rows, seed)
        return lambda part: self.collate(items[part.start : part.stop])

    def items(self, rows: Rows, seed: int) -> Any:
        seed_all(seed)
        numbers, several = rows.tolist(), getattr(self.dataset, "__getitems__", None)
        return several(numbers) if several else [self.dataset[number] for number in numbers]

    def row(self, number: int) -> Any:
        """One row as a batch, read the same way in every run."""
        still_working()
        return self.fetch(np.array([number]), derive(0, Purpose.DESCRIBE, number))

    def pair(self, number: int) -> tuple[Any, Any]:
        """That row's input and target."""
        return input_and_target(self.row(number))

    @cached_property
    def hash(self) -> str:
        if hasattr(self.dataset, "content_hash"):
            return self.dataset.content_hash()
        if self._fetch_rows is not None:
            return digest([digest(self._fetch_rows(rows)) for rows in self._chunks()])
        return digest([self.rows, *self._sample[0]])

    def further_hashes(self, stored: Collection[str]) -> dict[str, str]:
        """Hashes of what `hash` leaves out: the content of objects, and the rows beyond its sample.

        All rows are read if that is quick, or if the `stored` hashes cover them. Columns in memory always count.
        """
        if hasattr(self.dataset, "content_hash") or self._fetch_rows is not None:
            return {}
        _, contents, seconds = self._sample
        hashes = {"sample": digest(contents)}
        if self.rows > MAX_HASHED_ROWS:
            hashes["columns"] = digest(list(_narrow_columns(self.dataset)))
            if "all" in stored or seconds * self.rows / MAX_HASHED_ROWS < MAX_HASHING_SECONDS:
                hashes["all"] = digest([_content(self.row(number)) for number in range(self.rows)])
        return hashes

    @cached_property
    def _sample(self) -> tuple[list[str], list[str], float]:
        """Read a sample, as rows may be slow. Returns the rows' hashes, their contents' hashes and the time taken."""
        numbers = np.linspace(0, self.rows - 1, min(self.rows, MAX_HASHED_ROWS)).round().astype(int)
        began = time.monotonic()
        hashes = [(digest(row), _content(row)) for row in map(self.row, numbers)]
        return [one for one, _ in hashes], [one for _, one in hashes], time.monotonic() - began

    def largest_target(self) -> float:
        if self._fetch_rows is not None:
            return max(input_and_target(self._fetch_rows(rows))[1].max().item() for rows in self._chunks())
        return max(self.pair(number)[1].max().item() for number in range(self.rows))

    def _chunks(self) -> Iterator[Rows]:
        return (np.arange(part.start, part.stop) for part in even_ranges(self.rows, -(-self.rows // 1024)))


def _content(row: Any) -> str:
    return digest(outline(row, lambda leaf: leaf))


def _narrow_columns(dataset: Any) -> Iterator[Any]:
    """The long numeric arrays, tables and lists that a data set holds in memory, such as its labels."""
    for value in (entry.value for entry in Snapshot({"data": dataset}, lambda _: None, lambda _: ()).entries.values()):
        if hasattr(value, "select_dtypes") and not isinstance(value, type):
            yield value.select_dtypes("number").to_numpy()
        elif isinstance(value, list) and len(value) > MAX_HASHED_ROWS:
            yield repr([one for row in value for one in (row if type(row) is tuple else [row]) if type(one) is int])
        elif type(value) in (Tensor, np.ndarray) and value.ndim and len(value) > MAX_HASHED_ROWS:
            yield value if value.nbytes <= MAX_COLUMN_BYTES * len(value) and value.dtype != object else None


def _is_tensors(dataset: Any) -> bool:
    if type(dataset) is Subset:
        return _is_tensors(dataset.dataset)
    is_ours = isinstance(dataset, TensorRows) and type(dataset).__module__.startswith("runner.")
    return is_ours or type(dataset) is TensorDataset


def _bulk_reader(dataset: Any) -> Callable[[Rows], Any] | None:
    # Exact types, since a subclass may change what a row is.
    if type(dataset) is TensorDataset and not hasattr(dataset, "collate_fn"):
        return lambda rows: [tensor.index_select(0, torch.from_numpy(rows)) for tensor in dataset.tensors]
    if type(dataset) is Subset and (inner := _bulk_reader(dataset.dataset)):
        numbers = np.asarray(dataset.indices, dtype=np.int64) % max(1, len(dataset.dataset))  # type: ignore[arg-type]
        return lambda rows: inner(numbers[rows])
    return getattr(dataset, "fetch_rows", None)


class Data:
    """The splits that a data `_target_` returned, and what a model and a task need to know of them."""

    def __init__(self, datasets: Any) -> None:
        if not isinstance(datasets, Mapping) or "train" not in datasets:
            found = f"the keys {list(datasets)}" if isinstance(datasets, Mapping) else f"a {type(datasets).__name__}"
            raise InputError(
                f"data._target_ returned {found}. Return a mapping from 'train', and optionally 'val' and 'test', "
                "to data sets of (input, target) rows."
            )
        if unknown := [str(name) for name in datasets if not SPLIT_NAME.fullmatch(str(name))]:
            name = unknown[0]
            raise InputError(f"The data has a split named {name}, which nothing would read. {suggest(name, SPLITS)}")
        names = sorted(datasets, key=lambda name: (SPLITS.index(kind_of(name)), number_of(name)))
        splits = [Split(name, datasets[name]) for name in names if datasets.get(name) is not None]
        self.splits = {split.name: split for split in splits if split.rows}
        if "train" not in self.splits:
            raise InputError("The data's train split has no rows. Check the data's path and its split sizes.")
        self.train = self.splits["train"]
        described = datasets if isinstance(datasets, Splits) else Splits({})
        self.notes, self.encoding, self._task = list(described.notes), described.encoding, described.task
        self.class_names = None if described.class_names is None else list(described.class_names)
        self._input_shape = described.input_shape

    def rewind(self) -> None:
        for split in self.splits.values():
            if isinstance(split.dataset, Stream):
                split.dataset.rewind()

    @cached_property
    def example(self) -> tuple[Any, Any]:
        return self.train.pair(0)

    @cached_property
    def has_targets(self) -> bool:
        return has_target(self.train.row(0))

    @property
    def input_shape(self) -> tuple[int, ...] | None:
        return self._input_shape or _row_shape(self.example[0])

    @property
    def target_shape(self) -> tuple[int, ...] | None:
        return _row_shape(self.example[1])

    @property
    def task(self) -> str:
        if self._task:
            return self._task
        target = self.example[1]
        if (isinstance(target, Tensor) and target.is_floating_point()) or not self.has_targets:
            return "regression"
        return "language_model" if self._has_tokens() else "classification"

    def _has_tokens(self) -> bool:
        """Whether this is language modelling: targets are the next inputs, or have too many classes for tags."""
        is_numbers = all(isinstance(part, Tensor) and not part.is_floating_point() for part in self.example)
        if not is_numbers or len(shape := self.target_shape or ()) != 1 or shape != _row_shape(self.example[0]):
            return False
        rows = [[part[0].long() for part in self.train.pair(one)] for one in range(min(self.train.rows, SAMPLED_ROWS))]
        is_next = torch.cat([(targets[:-1] == inputs[1:])[targets[:-1] >= 0] for inputs, targets in rows])
        classes = getattr(self.train.dataset, "num_classes", None) or max(int(targets.max()) for _, targets in rows)
        return classes > MAX_TAGS or (len(is_next) >= SAMPLED_ROWS and bool(is_next.all()))

    @cached_property
    def num_classes(self) -> int:
        if known := len(self.class_names or ()) or getattr(self.train.dataset, "num_classes", None):
            return int(known)
        if not isinstance(self.example[1], Tensor):
            raise InputError(
                f"The data's targets are not numbers: the first is {self.example[1][0]!r}. Number the classes from 0."
            )
        if classes := getattr(self.train.dataset, "classes", None):
            return len(classes)
        return max(2, *(int(split.largest_target()) + 1 for split in self.splits.values()))


def _row_shape(batch: Any) -> tuple[int, ...] | None:
    return tuple(batch.shape[1:]) if isinstance(batch, Tensor) else None
