"""torchmetrics' private names."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection, MetricTracker, SumMetric
from torchmetrics.classification import stat_scores
from torchmetrics.functional.classification.stat_scores import _multiclass_stat_scores_update
from torchmetrics.regression.pearson import _final_aggregation

COUNT, LAST_VALUE, DEFAULTS, BUFFERS = "_update_count", "_forward_cache", "_defaults", "_buffers"
# What a metric holds beside its states, with the values that it starts from.
BOOKKEEPING = {COUNT: 0, "_computed": None, LAST_VALUE: None}
# A metric may add states to these as it is updated.
TABLES = (DEFAULTS, "_reductions", "_persistent")
merge_correlations = _final_aggregation


def walk(module: nn.Module, path: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, with a dot before each name, but without hashing metrics, which hashes their lists."""
    seen = set() if seen is None else seen
    seen.add(id(module))
    yield path, module
    for name, child in module._modules.items():
        if child is not None and id(child) not in seen:
            yield from walk(child, f"{path}.{name}", seen)


def has_network(metric: Metric) -> bool:
    return any(part._parameters for _, part in walk(metric))


def defaults(metric: Metric) -> dict[str, Any]:
    """Each state's first value. A ClasswiseWrapper lists the states of the metric inside it, which are left out."""
    return {name: value for name, value in metric._defaults.items() if name in vars(metric)}


def reduction(metric: Metric, state: str) -> Any:
    return metric._reductions[state]


def attributes(metric: Metric) -> dict[str, Any]:
    """The metric's own attributes that are not states, such as its settings or its position in a running window."""
    common, states = _common_attributes(), metric._defaults
    return {name: value for name, value in vars(metric).items() if name not in common and name not in states}


@cache
def _common_attributes() -> frozenset[str]:
    return frozenset({*vars(SumMetric()), "forward", "reset"} - {"sum_value", "nan_strategy", "state_name"})


def value_of_last_call(metric: Metric) -> Any:
    """What `metric(…)` returned for its batch alone. None after a plain `update`."""
    return metric._forward_cache


def never_sync() -> None:
    """Disable torchmetrics' own syncing for the whole process, since every replica's metrics see all rows."""
    Metric.sync = lambda *_, **__: None  # type: ignore[method-assign]


def separate_states(collection: MetricCollection) -> None:
    collection._enable_compute_groups, collection._groups_checked, collection._groups = False, False, {}


def extend(tracker: MetricTracker, steps: int) -> None:
    while tracker.n_steps < steps:
        tracker.increment()


def count_classes_linearly() -> None:
    """Patch accuracy, F1 and similar metrics for the whole process, to avoid a classes × classes matrix per update."""
    stat_scores._multiclass_stat_scores_update = _count  # type: ignore[assignment]


def _count(preds: Tensor, target: Tensor, classes: int, *settings: Any) -> tuple[Tensor, ...]:
    top_k, average, multidim_average, ignore_index = settings
    if top_k != 1 or average == "micro" or multidim_average != "global":
        return _multiclass_stat_scores_update(preds, target, classes, *settings)
    preds, target = preds.flatten().long(), target.flatten().long()
    counts = torch.ones_like(target) if ignore_index is None else (target != ignore_index).long()

    def by_class(numbers: Tensor, ones: Tensor) -> Tensor:
        return ones.new_zeros(classes).index_add_(0, numbers * counts, ones)

    tp = by_class(target, counts * (preds == target))
    fp, fn = by_class(preds, counts) - tp, by_class(target, counts) - tp
    return tp, fp, counts.sum() - (tp + fp + fn), fn
