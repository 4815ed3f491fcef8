"""torchmetrics' states as plain tensors, which are merged in float64 by each metric's own reduction."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum

from runner.internals import torchmetrics as internals

# These can be merged early. Any other state is kept slice by slice until all are there.
PAIRWISE: dict[Any, Any] = {dim_zero_sum: torch.add, dim_zero_max: torch.maximum, dim_zero_min: torch.minimum}
# torchmetrics would divide these counts in float32.
COUNTS = ("tp", "fp", "tn", "fn")

States = dict[str, list[Any]]


def capture(metric: nn.Module, deep: bool = True, device: str | None = "cpu") -> States:
    """`deep` takes in the metrics inside a wrapper or a collection. With no `device`, each copy stays where it is."""

    def kept(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        dtype = torch.float64 if value.is_floating_point() else value.dtype
        return value.detach().to(device or value.device, dtype, copy=True)

    values = {path: getattr(part, name) for path, part, name in _states(metric, deep)}
    return {path: list(map(kept, value if isinstance(value, list) else [value])) for path, value in values.items()}


def merge(metric: nn.Module, ours: States | None, later: States, deep: bool = True) -> States:
    """`ours` is changed in place, and `later` is not."""
    if ours is None:
        return {path: list(values) for path, values in later.items()}
    for path, part, name in _states(metric, deep):
        if pairwise := _pairwise(part, name):
            ours[path][0] = pairwise(ours[path][0], later[path][0])
        else:
            ours[path] += later[path]
    return ours


def unmerged(metric: nn.Module, states: States) -> States:
    """Those of `states` that grow with each slice."""
    return {path: states[path] for path, part, name in _states(metric, True) if not _pairwise(part, name)}


def listed(metric: nn.Module, states: States) -> States:
    """Those of `states` that grow with each row."""
    return {path: states[path] for path, part, name in _states(metric, True) if _is_list(part, name)}


def restore(metric: nn.Module, states: States, deep: bool = True) -> None:
    """Reduce the slices' states as torchmetrics reduces those of several processes."""
    for path, part, name in _states(metric, deep):
        values, reduction = states[path], internals.reduction(part, name)
        if _is_list(part, name):
            merged: Any = list(values)
        elif len(values) == 1:
            merged = values[0].double() if name in COUNTS else values[0]
        elif reduction is dim_zero_cat:
            merged = reduction(values)
        else:
            merged = reduction(torch.stack(values)) if reduction else torch.stack(values)
        setattr(part, name, merged)
    for inner in metric.modules() if deep else [metric]:
        if isinstance(inner, Metric):
            internals.mark_updated(inner)
            internals.never_sync(inner)  # Every replica already holds the whole state.


def computes_on_host(metric: nn.Module) -> bool:
    """Whether it is known to need no tensor but its states for its value."""
    packages = ("torchmetrics.classification", "torchmetrics.regression", "torchmetrics.aggregation")
    return type(metric).__module__.startswith(packages) and not [*metric.buffers(), *metric.children()]


def results(name: str, metric: Any) -> dict[str, Any]:
    """The metric's value as plain numbers or lists, with one entry for each part of a mapping."""
    return flattened(name, metric.compute())


def _states(metric: nn.Module, deep: bool) -> Iterator[tuple[str, Metric, str]]:
    for prefix, part in metric.named_modules() if deep else [("", metric)]:
        if isinstance(part, Metric):
            for name in internals.defaults(part):
                yield f"{prefix}.{name}", part, name


def _is_list(metric: Metric, state: str) -> bool:
    return isinstance(internals.defaults(metric)[state], list)


def _pairwise(metric: Metric, state: str) -> Any:
    return None if _is_list(metric, state) else PAIRWISE.get(internals.reduction(metric, state))


def flattened(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {key: item for part in value for key, item in flattened(f"{name}/{part}", value[part]).items()}
    return {name: _plain(value)}


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.item() if value.numel() == 1 else value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
