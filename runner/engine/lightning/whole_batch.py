"""A step's batch and outputs in one piece, for hooks that use them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from runner.engine.data.loader import Work
from runner.engine.step.reports import Report


class ListBatch(list[Any]):
    pass


class DictBatch(dict[Any, Any]):
    pass


def with_its_plan(batch: Any, work: Work) -> Any:
    """Attach the batch's row numbers as `batch.slices`, for hooks."""
    if type(batch) in (list, dict):
        batch = ListBatch(batch) if type(batch) is list else DictBatch(batch)
    with suppress(TypeError):
        vars(batch)["slices"] = work.slices
    return batch


def cut(batch: Any, work: Work) -> dict[int, Any]:
    """Split a whole batch into slices. Only tensors with one entry per row are split."""
    if isinstance(batch, ListBatch | DictBatch):
        batch = list(batch) if isinstance(batch, list) else dict(batch)
    slices, start = {}, 0
    for index, rows in enumerate(work.slices):

        def part(tensor: Tensor, start: int = start, stop: int = start + len(rows)) -> Tensor:
            return tensor[start:stop].clone() if tensor.shape[:1] == (work.rows,) else tensor

        slices[index], start = apply_to_collection(batch, Tensor, part), start + len(rows)
    return slices


def joined_outputs(reports: Sequence[Report]) -> dict[str, Any]:
    """What the slices' steps returned beside their losses, as one step on the whole batch would have."""
    reports = [report for report in reports if "outputs" in report.extra]
    rows = [report.rows for report in reports]
    return _joined([report.extra["outputs"] for report in reports], rows) if reports else {}


def _joined(parts: Sequence[Any], rows: Sequence[int]) -> Any:
    first = parts[0]
    if isinstance(first, Mapping):
        return {key: _joined([part[key] for part in parts], rows) for key in first if all(key in one for one in parts)}
    if isinstance(first, Tensor) and all(part.shape[1:] == first.shape[1:] for part in parts):
        if all(part.shape[:1] == (count,) for part, count in zip(parts, rows, strict=True)):
            return torch.cat(list(parts))
        if first.is_floating_point() and all(part.shape == first.shape for part in parts):
            return sum(part * (count / sum(rows)) for part, count in zip(parts, rows, strict=True))
    if isinstance(first, float):
        return sum(part * count for part, count in zip(parts, rows, strict=True)) / sum(rows)
    if isinstance(first, list):
        if not isinstance(next(iter(first), None), Tensor) and list(map(len, parts)) == list(rows):
            return [item for part in parts for item in part]
        if all(len(part) == len(first) for part in parts):
            return [_joined(column, rows) for column in zip(*parts, strict=True)]
    return first
