"""The states of torchmetrics' metrics: setting them aside, adding to them, and storing them."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum

from runner.engine.device.transfer import map_tensors
from runner.engine.state.plain import NotPlain, freeze, thaw
from runner.internals import torchmetrics as internals

PAIRWISE: dict[Any, Any] = {dim_zero_sum: torch.add, dim_zero_max: torch.maximum, dim_zero_min: torch.minimum}

States = list[dict[str, Any]]
"""By name, for a metric and each that it wraps."""


def find(root: nn.Module, prefix: str = "") -> dict[str, Metric]:
    """The metrics in a module, or the metric itself, by path."""
    found = {}
    for path, part in internals.walk(root, prefix):
        if isinstance(part, MetricCollection):  # Its groups would share states, and skip calls.
            internals.separate_states(part)
        elif isinstance(part, Metric):
            found[path] = part
    return found


def parts(metric: nn.Module) -> list[Metric]:
    return [part for _, part in internals.walk(metric) if isinstance(part, Metric)]


def states_of(metric: Metric) -> States:
    return [{name: vars(one)[name] for name in (*internals.defaults(one), internals.COUNT)} for one in parts(metric)]


def back_up(metrics: list[Metric], empty: bool = False) -> Callable[[], None]:
    """Swap in copies of the metrics' mutable state, or `empty` states. The returned function restores the originals."""
    kept = [(vars(metric), dict(vars(metric))) for metric in metrics]
    for metric in metrics:
        own, defaults = vars(metric), internals.defaults(metric)
        values = {**internals.attributes(metric), internals.BUFFERS: own[internals.BUFFERS]}
        own.update({name: _copied(value) for name, value in values.items()})
        own.update({name: dict(own[name]) for name in internals.TABLES})
        for name, default in defaults.items():
            state = default if empty else own[name]
            own[name] = state.to(metric.device, copy=True) if isinstance(state, Tensor) else list(state)
        own.update(internals.BOOKKEEPING if empty else {})

    def undo() -> None:
        for own, before in kept:
            own.clear()
            own.update(before)

    return undo


@contextmanager
def emptied(metrics: list[Metric]) -> Iterator[None]:
    """Run the block on empty states, and then restore the metrics."""
    undo = back_up(metrics, empty=True)
    try:
        yield
    finally:
        undo()


def can_add(metric: Metric) -> bool:
    """Whether each state is declared a sum, a maximum, a minimum or a list of items."""
    return all(
        internals.reduction(part, name) in ((dim_zero_cat, None) if isinstance(default, list) else PAIRWISE)
        for part in parts(metric)
        for name, default in internals.defaults(part).items()
    )


def add(metric: Metric, states: States) -> None:
    """Add the states that a call left in an empty metric. Any other attribute among them is set."""
    for part, theirs in zip(parts(metric), states, strict=True):
        own, defaults = vars(part), internals.defaults(part)
        own.update(internals.BOOKKEEPING | {internals.COUNT: own[internals.COUNT] + theirs[internals.COUNT]})
        for name, value in theirs.items():
            if isinstance(defaults.get(name), list):
                own[name].extend(value)
            elif name in defaults:
                own[name] = PAIRWISE[internals.reduction(part, name)](own[name], value.to(own[name].device))
            elif name != internals.COUNT:
                own[name] = value


def save(metric: Metric) -> dict[str, Any]:
    """A single metric's entry in a checkpoint: its plain attributes, and the states that it has accumulated."""
    own, saved, defaults = vars(metric), {}, internals.defaults(metric)
    gathered = [name for name, default in defaults.items() if metric.update_count or _differs(own[name], default)]
    for name in (*internals.attributes(metric), *gathered, internals.COUNT):
        with suppress(NotPlain):  # Such as a function, which is a setting.
            saved[name] = freeze(own[name])
    # Some metrics learn the shapes of their states from their first batch.
    shapes = {name: list(default.shape) for name, default in defaults.items() if isinstance(default, Tensor)}
    return {"values": saved, "shapes": shapes}


def load(metric: Metric, saved: Mapping[str, Any]) -> None:
    own = vars(metric)
    for name, shape in saved["shapes"].items():
        if list((default := own[internals.DEFAULTS][name]).shape) != shape:
            own[name] = default.new_zeros(shape)
            own[internals.DEFAULTS][name] = default.new_zeros(shape)
    own.update(internals.BOOKKEEPING)
    own.update({name: thaw(value, metric.device, own.get(name)) for name, value in saved["values"].items()})


def flattened(name: str, value: Any) -> dict[str, Any]:
    """A metric's value as plain numbers or lists, with one entry for each part of a mapping."""
    if isinstance(value, Mapping):
        return {key: item for part in value for key, item in flattened(f"{name}/{part}", value[part]).items()}
    return {name: _plain(value)}


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.item() if value.numel() == 1 else value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _differs(state: Any, default: Any) -> bool:
    return not (torch.equal(state, default) if isinstance(default, Tensor) else len(state) == 0)


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor) or type(value) in (list, dict):
        return map_tensors(torch.clone, value)
    return copy.copy(value) if isinstance(value, dict | set | deque) else value
