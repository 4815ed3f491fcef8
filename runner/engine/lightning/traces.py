"""What a user's step leaves behind: logged values, metric states and items added to lists.

Each slice starts clean and its traces travel with its report. Every process that runs a Trainer then takes in those of
all slices, in order, so that hooks find what they would after a step on the whole batch.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from pytorch_lightning import LightningModule
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from runner.engine import metric_states
from runner.engine.metric_states import States
from runner.engine.reports import Report, total
from runner.engine.wire import decode, encode
from runner.errors import InputError

RESERVED = ("step", "samples", "epoch", "seconds")
REDUCTIONS: dict[Any, str] = {torch.mean: "mean", torch.sum: "sum", torch.max: "max", torch.min: "min"}
REDUCTIONS |= {name: name for name in REDUCTIONS.values()} | {"avg": "mean", sum: "sum", max: "max", min: "min"}


class Slice:
    """The traces of one slice. `log` has the arguments of LightningModule.log."""

    def __init__(self, paths: dict[int, str], training: bool, rows: int) -> None:
        self._paths, self._training, self._rows = paths, training, rows
        self.logged: dict[str, Any] = {}
        self.extra: dict[str, Any] = {"how": {}, "states": {}, "items": {}}

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        batch_size: int | None = None,
        **_: Any,
    ) -> None:
        name = f"logged/{name}" if name in RESERVED else name
        if isinstance(value, Metric):
            if id(value) not in self._paths:
                raise InputError(f"self.log({name!r}) got a Metric that is no attribute of the module. Make it one.")
            reduction = self._paths[id(value)]
        elif reduce_fx not in REDUCTIONS:
            raise InputError(f"self.log({name!r}) has reduce_fx={reduce_fx}. Use mean, sum, max or min, or a Metric.")
        elif not (
            isinstance(value, int | float)
            or (getattr(value, "ndim", None) is not None and value.reshape(-1).shape == (1,))
        ):
            raise InputError(f"self.log({name!r}) got a {type(value).__name__}. Log one number, or a Metric.")
        else:
            reduction, self.logged[name] = REDUCTIONS[reduce_fx], value.detach() if isinstance(value, Tensor) else value
        steps = on_step is not False if self._training else bool(on_step)
        self.extra["how"][name] = [
            reduction,
            int(batch_size or self._rows),
            steps,
            not self._training or bool(on_epoch),
        ]


class Traces:
    def __init__(self, module: LightningModule, on_stray_state: Callable[[str], None]) -> None:
        self._module, self._on_stray_state = module, on_stray_state
        self._loggers = [part for part in module.modules() if isinstance(part, LightningModule)]
        self._lightnings_own = {*vars(LightningModule()), "log", "_hparams"}
        self._metrics: dict[str, Metric] = {}
        for path, part in module.named_modules():
            if isinstance(part, MetricCollection):  # Groups share states behind our back.
                part._enable_compute_groups = part._groups_checked = False
            elif isinstance(part, Metric):
                part.dist_sync_on_step = part.sync_on_compute = part._to_sync = False
                self._metrics[f".{path}"] = part
        self._paths = {id(metric): path for path, metric in self._metrics.items()}
        self._held: dict[str, States] = {}
        """What each metric has gathered since its last reset."""
        self._epoch: dict[str, list[Any]] = {}
        """For each value logged on_epoch in training: its reduction, its value so far and its weight."""
        self._lists: set[str] = set()
        self._spent: set[str] = set()

    @contextmanager
    def of_slice(self, training: bool, rows: int) -> Iterator[Slice]:
        traces, attributes = Slice(self._paths, training, rows), vars(self._module)
        before = {name: value for name, value in attributes.items() if name not in self._lightnings_own}
        lengths = {name: len(value) for name, value in before.items() if type(value) is list}
        marks = {name: _mark(value) for name, value in before.items() if name not in lengths}
        aside = {path: _set_aside(metric) for path, metric in self._metrics.items()}
        logs = [part.log for part in self._loggers]
        for part in self._loggers:
            vars(part)["log"] = traces.log
        try:
            yield traces
        finally:
            for part, log in zip(self._loggers, logs, strict=True):
                vars(part)["log"] = log
        for path, metric in self._metrics.items():
            if metric._update_count and metric._defaults:
                traces.extra["states"][path] = metric_states.capture(metric, deep=False)
            vars(metric).update(aside[path])
        for name, length in lengths.items():
            if added := before[name][length:]:
                traces.extra["items"][name] = _as_sent(name, added)
                del before[name][length:]
        for name, value in attributes.items():
            if name not in self._lightnings_own and (
                value is not before.get(name) or _mark(value) != marks.get(name, _mark(value))
            ):
                self._on_stray_state(name)

    def take_in(
        self, reports: Sequence[Report], training: bool, ends_epoch: bool
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the values of this step alone, and those that close an epoch or an evaluation."""
        how = {name: way for report in reports for name, way in report.extra.get("how", {}).items()}
        merged = self._merged_states(reports)
        stepwise: dict[str, Any] = {}
        epoch = self._epoch if training else {}
        for name, (reduction, _, on_step, on_epoch) in how.items():
            step_name, epoch_name = (f"{name}_step", f"{name}_epoch") if on_step and on_epoch else (name, name)
            if reduction in self._metrics:
                if on_step:
                    stepwise |= self._compute(step_name, reduction, merged)
                if on_epoch:
                    epoch[epoch_name] = [reduction, None, 0]
                continue
            pairs = [(one.logged[name], one.extra["how"][name][1]) for one in reports if name in one.logged]
            value, weight = _reduce(reduction, pairs)
            if on_step:
                stepwise[step_name] = value
            if on_epoch:
                earlier = [tuple(epoch[epoch_name][1:])] if epoch_name in epoch else []
                epoch[epoch_name] = [reduction, *_reduce(reduction, [*earlier, (value, weight)])]
        self._gather(merged, reports)
        if not ends_epoch:
            return stepwise, {}
        closing: dict[str, Any] = {}
        for name, (reduction, value, _) in epoch.items():
            if reduction in self._metrics:
                closing |= metric_states.results(name, self._metrics[reduction])
                self._spent |= {path for path in self._metrics if f"{path}.".startswith(f"{reduction}.")}
            else:
                closing[name] = value
        if not training:  # A value logged both ways has a suffix, and task.monitor may name it without.
            closing |= {name: closing[f"{name}_epoch"] for name in how if f"{name}_epoch" in closing}
        epoch.clear()
        return stepwise, closing

    def state(self) -> dict[str, Any]:
        held = {
            # A metric that only hooks update, such as the best accuracy so far, has nothing in `_held`.
            path: self._held.get(path) or metric_states.capture(metric, deep=False)
            for path, metric in self._metrics.items()
            if metric._defaults and not self._is_reset(path)
        }
        return {
            "held": held,
            "from_slices": list(self._held),
            "epoch": self._epoch,
            "lists": {name: getattr(self._module, name) for name in self._lists},
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._held, self._epoch, self._lists = state["held"], state["epoch"], set(state["lists"])
        vars(self._module).update(state["lists"])
        for path, states in self._held.items():
            metric_states.restore(self._metrics[path], states, deep=False)
        self._held = {path: states for path, states in self._held.items() if path in state["from_slices"]}

    def _merged_states(self, reports: Sequence[Report]) -> dict[str, States]:
        merged: dict[str, States] = {}
        for report in reports:
            for path, states in report.extra.get("states", {}).items():
                merged[path] = metric_states.merge(self._metrics[path], merged.get(path), states, deep=False)
        return merged

    def _compute(self, name: str, path: str, merged: dict[str, States]) -> dict[str, Any]:
        """A metric's value on this step's rows alone."""
        inner = [other for other in merged if f"{other}.".startswith(f"{path}.")]
        aside = {other: _set_aside(self._metrics[other]) for other in {*inner, path}}
        for other in inner:
            metric_states.restore(self._metrics[other], merged[other], deep=False)
        values = metric_states.results(name, self._metrics[path]) if inner else {}
        for other, state in aside.items():
            vars(self._metrics[other]).update(state)
        return values

    def _gather(self, merged: dict[str, States], reports: Sequence[Report]) -> None:
        for path, states in merged.items():
            metric, earlier = self._metrics[path], None if self._is_reset(path) else self._held.get(path)
            self._spent.discard(path)
            self._held[path] = metric_states.merge(metric, earlier, states, deep=False)
            metric_states.restore(metric, self._held[path], deep=False)
        for metric in self._metrics.values() if merged else ():
            metric._computed = None  # A wrapper would answer from its cache.
        for report in reports:
            for name, items in report.extra.get("items", {}).items():
                self._lists.add(name)
                getattr(self._module, name).extend(
                    apply_to_collection(items, Tensor, lambda item: item.to(self._module.device, copy=True))
                )

    def _is_reset(self, path: str) -> bool:
        """By the user, or as Lightning resets a logged metric when its epoch ends."""
        return path in self._spent or not self._metrics[path]._update_count


def _mark(value: Any) -> Any:
    """Changes when a tensor or a container is changed in place."""
    if isinstance(value, Tensor):
        return value._version
    if isinstance(value, dict):
        return [item if isinstance(item, int | float) else _mark(item) for item in value.values()]
    return len(value) if isinstance(value, list | set | deque) else None


def _as_sent(name: str, items: list[Any]) -> Any:
    """In the form that they have after crossing to another process, so that it is the same on every layout."""
    try:
        items = apply_to_collection(items, np.ndarray, torch.as_tensor)
        return decode(torch.frombuffer(bytearray().join(encode(items)), dtype=torch.uint8))
    except TypeError as error:
        raise InputError(f"A step appends to self.{name}. {error} Append tensors, numbers or text.") from error


def _set_aside(metric: Metric) -> dict[str, Any]:
    """Give the metric its initial state, and return the one that it had."""
    kept = {name: getattr(metric, name) for name in (*metric._defaults, "_update_count", "_computed")}
    for name, default in metric._defaults.items():
        setattr(metric, name, default.to(metric.device, copy=True) if isinstance(default, Tensor) else [])
    metric._update_count, metric._computed = 0, None
    return kept


def _reduce(reduction: str, pairs: Sequence[tuple[Any, ...]]) -> tuple[float, int]:
    weight = sum(pair[1] for pair in pairs)
    if reduction == "mean":
        return total(value * share for value, share in pairs) / weight, weight
    values = [pair[0] for pair in pairs]
    return total(values) if reduction == "sum" else max(values) if reduction == "max" else min(values), weight
