"""Merging the metric calls of a step's slices into the calls that one step on the whole batch would make."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import MaxMetric, MeanMetric, Metric, MinMetric, SumMetric
from torchmetrics.aggregation import BaseAggregator

from runner.engine.device.transfer import tensors_in
from runner.engine.evaluation import metric_states
from runner.engine.evaluation.metric_calls import Call, replay
from runner.engine.state.plain import thaw
from runner.engine.step.reports import Report
from runner.internals import torchmetrics as internals


class Piece(NamedTuple):
    """One slice's part of a call."""

    report: Report
    place: int
    call: Call


class Unjoinable(Exception):
    pass


def in_order(reports: Sequence[Report]) -> list[Piece]:
    return [Piece(one, place, Call(*call)) for one in reports for place, call in enumerate(one.extra.get("calls", ()))]


def matched(reports: Sequence[Report]) -> list[list[Piece]]:
    """Group the slices' calls: the nth call of a metric's method in each slice belongs to the same group."""
    groups: dict[tuple[Any, ...], list[Piece]] = {}
    # A slice may skip a call, so the order is that of the one with the most.
    for report in sorted(reports, key=lambda one: -len(one.extra.get("calls", ()))):
        seen: Counter[tuple[str, str]] = Counter()
        for piece in in_order([report]):
            seen[key := piece.call[:2]] += 1
            groups.setdefault((*key, seen[key]), []).append(piece)
    return [sorted(pieces, key=lambda piece: piece.report.slice) for pieces in groups.values()]


def replay_whole(metric: Metric, pieces: Sequence[Piece]) -> Any:
    """Update the metric with the joined arguments, or else slice by slice. Returns the value on the whole batch."""
    first = pieces[0].call
    if first.arguments and (len(pieces) == 1 or first.method in ("compute", "reset")):
        return replay(metric, first)
    try:
        arguments = _whole_arguments(metric, pieces)
    except Unjoinable:
        return _replay_each(metric, [piece.call._replace(method="update") for piece in pieces], first.method)
    return replay(metric, first, arguments)


def _replay_each(metric: Metric, updates: Sequence[Call], method: str) -> Any:
    for call in updates:
        replay(metric, call)
    if method != "forward":
        return None
    with metric_states.emptied(metric_states.parts(metric)):
        for call in updates:
            replay(metric, call)
        value = metric.compute()
    vars(metric)[internals.LAST_VALUE] = value
    return value


def _whole_arguments(metric: Metric, pieces: Sequence[Piece]) -> Any:
    reports = [piece.report for piece in pieces]
    if any(piece.call.states for piece in pieces) or all(map(_is_one_of_a_loop, pieces)):
        raise Unjoinable
    given = [thaw(piece.call.arguments, metric.device) for piece in pieces]
    if isinstance(aggregator := getattr(metric, "base_metric", metric), BaseAggregator):
        numbers = [_value_and_weight(*positional, **named) for positional, named in given]
        if all(torch.as_tensor(value).ndim == 0 for value, _ in numbers):
            return _aggregated(aggregator, numbers, reports), {}
    return _joined(given, [report.rows for report in reports])


def _is_one_of_a_loop(piece: Piece) -> bool:
    """Whether the step seems to call the metric in a loop over rows, rather than once on the batch."""
    report = piece.report
    same = sum(tuple(call[:2]) == piece.call[:2] for call in report.extra["calls"])
    shapes = [tensor.shape[:1] for tensor in tensors_in(piece.call.arguments)]
    return same == report.rows > 1 and (report.rows,) not in shapes


def _value_and_weight(value: Any, weight: Any = None) -> tuple[Any, Any]:
    return value, weight


def _aggregated(metric: Metric, numbers: Sequence[tuple[Any, Any]], reports: Sequence[Report]) -> tuple[Any, ...]:
    """Reduce the slices' numbers for an aggregation metric, as `self.log` would. The loss is always averaged."""
    values = [float(value) for value, _ in numbers]
    weights = [report.rows for report in reports]
    if isinstance(metric, MeanMetric) and all(weight is not None for _, weight in numbers):
        own = [float(weight) for _, weight in numbers]
        return _mean(values, own), sum(own)
    if all(
        math.isclose(value * one.weight, one.loss, rel_tol=1e-6) for value, one in zip(values, reports, strict=True)
    ):
        return (_mean(values, [report.weight for report in reports]),)
    return (values if isinstance(metric, SumMetric | MaxMetric | MinMetric) else _mean(values, weights),)


def _mean(values: Sequence[float], weights: Sequence[float]) -> float:
    return sum(value * weight for value, weight in zip(values, weights, strict=True) if weight) / (sum(weights) or 1)


def _joined(parts: Sequence[Any], rows: Sequence[int]) -> Any:
    first = parts[0]
    if any(type(part) is not type(first) for part in parts):
        raise Unjoinable
    if isinstance(first, Tensor) and all(part.ndim and part.shape[1:] == first.shape[1:] for part in parts):
        is_constant = len(first) % rows[0] and all(torch.equal(part, first) for part in parts)
        return first if is_constant else torch.cat(list(parts))
    if isinstance(first, Mapping) and all(part.keys() == first.keys() for part in parts):
        return {key: _joined([part[key] for part in parts], rows) for key in first}
    if isinstance(first, list) and list(map(len, parts)) == list(rows):
        return [item for part in parts for item in part]
    if isinstance(first, list | tuple) and all(len(part) == len(first) for part in parts):
        return type(first)(_joined(column, rows) for column in zip(*parts, strict=True))
    if isinstance(first, bool | str | None) and parts.count(first) == len(parts):
        return first
    raise Unjoinable  # A number, for one, may be a count, a mean or a setting.
