"""The numbers that each slice reports, and their means over a step or an evaluation."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from runner.contracts import Measure
from runner.engine.device.transfer import Readback


class Report(NamedTuple):
    slice: int
    replica: int
    rows: int
    loss: float
    """Summed."""
    weight: float
    logged: dict[str, float]
    extra: dict[str, Any]
    gradient_bound: float = math.inf
    """No value in the subtree's sum that holds this slice is larger. Infinite if that is not known."""


def start_reading(measures: Sequence[tuple[int, int, Measure]], replica: int) -> Callable[[], list[Report]]:
    """From (slice, rows, measure). The returned function waits for the device, and gives numbers and CPU tensors."""
    readback = Readback([(one.loss, one.weight, dict(one.logged), dict(one.extra)) for *_, one in measures])
    return lambda: [
        Report(index, replica, rows, _number(loss), _number(weight), {k: _number(v) for k, v in logged.items()}, extra)
        for (index, rows, _), (loss, weight, logged, extra) in zip(measures, readback.wait(), strict=True)
    ]


def _number(value: Any) -> float:
    return float(value.item() if isinstance(value, Tensor) else value)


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
