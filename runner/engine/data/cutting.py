"""Cutting a batch that the user's collate function has made of all its rows, under batch.slicing=step."""

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.engine.data.splits import Split
from runner.engine.device.digests import digest
from runner.engine.device.randomness import own_randomness

# A trial collates this many copies of one row, so that nothing differs between the two batches but their rows.
FEW, MORE = 3, 5

Cut = Callable[[Any, range, int], Any]
"""Takes these rows from a batch of that many."""


class NotRows(Exception):
    """The batch cannot be cut into rows, because a part has no entry per row, such as a graph's joined nodes."""


def find_cut(split: Split) -> Cut:
    with own_randomness():
        return _cut_of(*(split.fetch(np.zeros(count, dtype=np.int64), seed=0) for count in (FEW, MORE)))


def _cut_of(few: Any, more: Any) -> Cut:
    if type(few) is not type(more):
        raise NotRows
    if isinstance(few, Tensor | np.ndarray) and few.shape != more.shape:
        growing = [
            (dim, sizes) for dim, sizes in enumerate(zip(few.shape, more.shape, strict=False)) if len({*sizes}) > 1
        ]
        if [sizes for _, sizes in growing] != [(FEW, MORE)]:
            raise NotRows
        return lambda whole, rows, count: _rows_of(whole, growing[0][0], rows, count)
    if isinstance(few, list | tuple) and (len(few), len(more)) == (FEW, MORE):
        return lambda whole, rows, count: whole[rows.start : rows.stop]
    if (parts := _parts(few)) is None:
        if digest(few) != digest(more):
            raise NotRows
        return lambda whole, rows, count: whole
    if parts.keys() != (others := _parts(more) or {}).keys():
        raise NotRows
    cuts = {key: _cut_of(part, others[key]) for key, part in parts.items()}

    def cut(whole: Any, rows: range, count: int) -> Any:
        if (found := _parts(whole)) is None or found.keys() != cuts.keys():
            raise NotRows
        made = {key: cuts[key](part, rows, count) for key, part in found.items()}
        if isinstance(whole, list | tuple):
            return getattr(whole, "_make", type(whole))(made.values())
        result: Any = copy(whole)
        (result if isinstance(whole, Mapping) else vars(result)).update(made)
        return result

    return cut


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, Tensor) or callable(value):
        return None
    return value if isinstance(value, Mapping) else getattr(value, "__dict__", None)


def _rows_of(whole: Any, dim: int, rows: range, count: int) -> Any:
    if getattr(whole, "shape", ())[dim : dim + 1] != (count,):
        raise NotRows
    part = whole[(slice(None),) * dim + (slice(rows.start, rows.stop),)]
    return part.clone(memory_format=torch.contiguous_format) if isinstance(part, Tensor) else part.copy()
