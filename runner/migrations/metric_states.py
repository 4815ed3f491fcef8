"""Until release 0.3, a checkpoint held each metric's states slice by slice, to be reduced as those of processes are."""

from collections.abc import Mapping
from typing import Any

import torch
from torchmetrics import Metric, PearsonCorrCoef
from torchmetrics.utilities.data import dim_zero_cat

from runner.internals import torchmetrics as internals


def restore_merged(metrics: Mapping[str, Metric], stored: Mapping[str, Any]) -> None:
    for path, states in stored["held"].items():
        metric, own = metrics[path], vars(metrics[path])
        own[internals.COUNT] = 1
        for name, default in internals.defaults(metric).items():
            values = [one.to(metric.device) if torch.is_tensor(one) else one for one in states[f".{name}"]]
            if isinstance(default, list) or len(values) == 1:
                own[name] = values if isinstance(default, list) else values[0].clone()
            elif (reduction := internals.reduction(metric, name)) is dim_zero_cat:
                own[name] = reduction(values)
            else:
                own[name] = reduction(torch.stack(values)) if reduction else torch.stack(values)
        if isinstance(metric, PearsonCorrCoef) and len(states[".mean_x"]) > 1:  # It could not be updated as a stack.
            own.update(
                zip(
                    metric.metric_state,
                    internals.merge_correlations(*map(own.__getitem__, metric.metric_state)),
                    strict=True,
                )
            )
