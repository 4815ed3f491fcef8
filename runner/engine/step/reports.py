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
    tokens: int = 0
    peak_memory: int = 0
    """Its replica's so far, in bytes."""


def start_reading(measures: Sequence[tuple[int, int, Measure]], replica: int) -> Callable[[], list[Report]]:
    """Start reading (slice, rows, measure) triples. The returned function waits for the device, and gives reports."""
    readback = Readback([(one.loss, one.weight, dict(one.logged), dict(one.extra), one.tokens) for *_, one in measures])

    def report(index: int, rows: int, loss: Any, weight: Any, logged: Any, extra: Any, tokens: Any) -> Report:
        numbers = {name: _number(value) for name, value in logged.items()}
        return Report(index, replica, rows, _number(loss), _number(weight), numbers, extra, tokens=int(tokens))

    return lambda: [report(*given[:2], *read) for given, read in zip(measures, readback.wait(), strict=True)]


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
