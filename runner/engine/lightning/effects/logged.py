"""`self.log` inside a slice, and how the values of several slices and steps are reduced to one."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from runner.engine.step.reports import total
from runner.errors import InputError
from runner.internals.torchmetrics import value_of_last_call

RESERVED = ("step", "samples", "epoch", "seconds")  # Our own keys in metrics.jsonl.
REDUCTIONS: dict[Any, str] = {
    **dict.fromkeys(("mean", "avg", torch.mean), "mean"),
    **dict.fromkeys(("sum", sum, torch.sum), "sum"),
    **dict.fromkeys(("max", max, torch.max), "max"),
    **dict.fromkeys(("min", min, torch.min), "min"),
}


class How(NamedTuple):
    """The options with which a slice logged a name. They are sent between processes as a list."""

    reduction: str
    """One of the `REDUCTIONS`, or the path of the Metric that was logged."""
    weight: int
    on_step: bool
    on_epoch: bool
    logger: bool
    prog_bar: bool


class Weighted(NamedTuple):
    value: float
    weight: int


class SliceLog:
    """Stands in for LightningModule.log during one slice. `metric_paths` is by each Metric's `id`."""

    def __init__(self, metric_paths: Mapping[int, str], training: bool, rows: int, suffix: str = "") -> None:
        self._suffix = suffix
        self._metric_paths, self._training, self._rows = metric_paths, training, rows
        self.values: dict[str, Any] = {}
        self.how: dict[str, How] = {}
        self.last_calls: dict[str, Any] = {}
        """For each Metric that was logged, its value on the last batch that it was called with."""

    def __call__(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        batch_size: int | None = None,
        add_dataloader_idx: bool = True,
        **_: Any,
    ) -> None:
        name += self._suffix if add_dataloader_idx else ""
        name = f"logged/{name}" if name in RESERVED else name
        if isinstance(value, Metric):
            if id(value) not in self._metric_paths:
                raise InputError(
                    f"self.log({name!r}) got a Metric that is not an attribute of the module. Make it one."
                )
            reduction, self.last_calls[name] = self._metric_paths[id(value)], value_of_last_call(value)
        elif reduce_fx not in REDUCTIONS:
            raise InputError(f"self.log({name!r}) has reduce_fx={reduce_fx}. Use mean, sum, max or min, or a Metric.")
        elif not _is_one_number(value):
            raise InputError(f"self.log({name!r}) got a {type(value).__name__}. Log one number, or a Metric.")
        else:
            reduction = REDUCTIONS[reduce_fx]
            self.values[name] = value.detach() if isinstance(value, Tensor) else value
        self.how[name] = How(
            reduction,
            weight=int(batch_size or self._rows),
            on_step=self._training if on_step is None else bool(on_step),
            on_epoch=bool(on_epoch) if self._training else True,
            logger=logger is None or bool(logger),
            prog_bar=bool(prog_bar),
        )


def combine(reduction: str, parts: Sequence[Weighted]) -> Weighted:
    weight = sum(part.weight for part in parts)
    if reduction == "mean":
        return Weighted(total(part.value * part.weight for part in parts) / weight, weight)
    values = [part.value for part in parts]
    if reduction == "sum":
        return Weighted(total(values), weight)
    return Weighted(max(values) if reduction == "max" else min(values), weight)


def _is_one_number(value: Any) -> bool:
    return isinstance(value, int | float) or (hasattr(value, "ndim") and value.reshape(-1).shape == (1,))
