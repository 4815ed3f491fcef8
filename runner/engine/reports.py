"""The numbers that each slice reports, and their means over a step or an evaluation."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from runner.contracts import Measure


class Report(NamedTuple):
    slice: int
    replica: int
    rows: int
    loss: float
    """Summed."""
    weight: float
    logged: dict[str, float]
    extra: dict[str, Any]


def read(measures: Sequence[tuple[int, int, Measure]], replica: int) -> list[Report]:
    """Turn (slice, rows, measure) into plain numbers and CPU tensors. This is where a step waits for its device."""
    values: list[Any] = [value for *_, one in measures for value in (one.loss, one.weight, *one.logged.values())]
    remote = [index for index, value in enumerate(values) if isinstance(value, Tensor) and not value.is_cpu]
    if remote:
        fetched = torch.stack([values[index].detach().double().reshape(()) for index in remote]).tolist()
        for index, value in zip(remote, fetched, strict=True):
            values[index] = value
    numbers = (float(value.item() if isinstance(value, Tensor) else value) for value in values)
    return [
        Report(
            index,
            replica,
            rows,
            next(numbers),
            next(numbers),
            {name: next(numbers) for name in measure.logged},
            apply_to_collection(dict(measure.extra), Tensor, Tensor.cpu) if measure.extra else {},
        )
        for index, rows, measure in measures
    ]


def total(values: Iterable[float]) -> float:
    """A sum that does not depend on the order of its terms."""
    values = list(values)
    try:
        return math.fsum(values)
    except (ValueError, OverflowError):
        return math.nan


def mean_loss(reports: Sequence[Report]) -> float | None:
    weight = total(report.weight for report in reports)
    return total(report.loss for report in reports) / weight if weight else None


def logged_means(reports: Sequence[Report]) -> dict[str, float]:
    """Each logged value's mean over the rows of the slices that logged it."""
    means = {}
    for name in dict.fromkeys(name for report in reports for name in report.logged):
        holders = [report for report in reports if name in report.logged]
        means[name] = total(one.logged[name] * one.rows for one in holders) / sum(one.rows for one in holders)
    return means
