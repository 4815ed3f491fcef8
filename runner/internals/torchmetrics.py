"""torchmetrics' private names."""

from typing import Any

from torchmetrics import Metric, MetricCollection

# What a metric holds beside its states, with the values that it starts from.
BOOKKEEPING = {"_update_count": 0, "_computed": None, "_forward_cache": None}


def defaults(metric: Metric) -> dict[str, Any]:
    """Each state's first value."""
    return metric._defaults


def reduction(metric: Metric, state: str) -> Any:
    return metric._reductions[state]


def mark_updated(metric: Metric) -> None:
    """After its states have been set."""
    metric._update_count, metric._computed = 1, None


def value_of_last_call(metric: Metric) -> Any:
    """What `metric(…)` returned for its batch alone. None after a plain `update`."""
    return metric._forward_cache


def forget_value(metric: Metric) -> None:
    metric._computed = None


def never_sync(metric: Metric) -> None:
    metric.dist_sync_on_step = metric.sync_on_compute = metric._to_sync = False


def separate_states(collection: MetricCollection) -> None:
    collection._enable_compute_groups = collection._groups_checked = False
