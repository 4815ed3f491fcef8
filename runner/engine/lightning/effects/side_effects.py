"""What a user's step leaves behind: logged values, calls of metrics and items added to lists.

Each slice starts clean, and these travel with its report. Every process that runs a Trainer then merges those of all
slices, in order, so that hooks find what they would after a step on the whole batch.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from pytorch_lightning import LightningModule

from runner.engine.evaluation.metric_calls import Journal, results
from runner.engine.evaluation.metric_states import flattened
from runner.engine.lightning.effects.attributes import Attributes
from runner.engine.lightning.effects.logged import How, SliceLog, Weighted, combine
from runner.engine.lightning.effects.metrics import Metrics
from runner.engine.step.reports import Report


class SliceEffects(NamedTuple):
    """What one slice logged and did. These become the fields of the same names in its report."""

    logged: dict[str, Any]
    extra: dict[str, Any]


class SideEffects:
    def __init__(self, module: LightningModule, on_stray_change: Callable[[str], None]) -> None:
        self._logging_parts = [part for part in module.modules() if isinstance(part, LightningModule)]
        self.metrics, self._attributes = Metrics(module), Attributes(module, on_stray_change)
        self.hows: dict[str, How] = {}
        """For each name that `merge_reports` has returned, with its suffix."""
        self._epoch: dict[str, list[Any]] = {}
        """For each value logged on_epoch in training: its reduction, its value so far and its weight."""

    @property
    def lists(self) -> Collection[str]:
        """The names of the module's lists that steps append to."""
        return self._attributes.appended_to

    @contextmanager
    def of_slice(self, training: bool, rows: int, suffix: str, in_order: bool) -> Iterator[SliceEffects]:
        """Collect a slice's effects. If this process computes all slices `in_order`, metrics are updated directly."""
        log, origins = SliceLog(self.metrics.find(), training, rows, suffix), dict[str, Any]()
        journal = Journal(self.metrics.by_path, training)
        metrics = self.metrics.live() if in_order else journal.recording()
        with self._attributes.of_slice() as items, metrics, self._logging_to(log):
            yield SliceEffects(log.values, {"how": log.how, "calls": journal.calls, "origins": origins, "items": items})
        for name, how in log.how.items():
            is_added_up = training and how.reduction == "sum"
            if not is_added_up and (origin := journal.origin(log.values.get(name, how.reduction))):
                origins[name] = origin

    @contextmanager
    def of_whole_step(self, rows: int) -> Iterator[SliceEffects]:
        """Collect what a whole step logs. It updates the module's metrics and lists directly."""
        log = SliceLog(self.metrics.find(), True, rows)
        with self._logging_to(log):
            yield SliceEffects(log.values, {"how": log.how, "last_calls": log.last_calls})

    def merge_reports(
        self, reports: Sequence[Report], training: bool, ends_epoch: bool
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the values of this step alone, and those that close an epoch or an evaluation."""
        hows = {name: How(*how) for report in reports for name, how in report.extra.get("how", {}).items()}
        last_calls = self.metrics.replay(reports, training) | reports[0].extra.get("last_calls", {})
        stepwise: dict[str, Any] = {}
        epoch = self._epoch if training else {}
        for name, (reduction, _, on_step, on_epoch, *_) in hows.items():
            step_name, epoch_name = (f"{name}_step", f"{name}_epoch") if on_step and on_epoch else (name, name)
            self.hows[step_name] = self.hows[epoch_name] = hows[name]
            if reduction.startswith("."):
                self.metrics.logged[training].add(reduction)
                if on_step and last_calls.get(name) is not None:
                    stepwise |= flattened(step_name, last_calls[name])
                if on_epoch:
                    epoch[epoch_name] = [reduction, None, 0]
                continue
            of_step = combine(reduction, _logged_by_slices(name, reports))
            if on_step:
                stepwise[step_name] = of_step.value
            if on_epoch:
                earlier = [Weighted(*epoch[epoch_name][1:])] if epoch_name in epoch else []
                epoch[epoch_name] = [reduction, *combine(reduction, [*earlier, of_step])]
        for report in reports:
            self._attributes.gather(report.extra.get("items", {}))
        if not ends_epoch:
            return stepwise, {}
        closing = self._end_epoch(epoch)
        if not training:  # A value logged both ways has a suffix, and task.monitor may name it without.
            closing |= {name: closing[f"{name}_epoch"] for name in hows if f"{name}_epoch" in closing}
        return stepwise, closing

    def reset_metrics(self, training: bool) -> None:
        """Reset the logged metrics, as Lightning does after the hooks for the end of the epoch."""
        while self.metrics.logged[training]:
            self.metrics.by_path[self.metrics.logged[training].pop()].reset()

    def state(self) -> dict[str, Any]:
        return {**self.metrics.state(), "epoch": self._epoch, "lists": self._attributes.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self._epoch = state["epoch"]
        self._attributes.restore(state["lists"])
        self.metrics.restore(state)

    @contextmanager
    def _logging_to(self, log: SliceLog) -> Iterator[None]:
        originals = [vars(part).get("log") for part in self._logging_parts]
        for part in self._logging_parts:
            vars(part)["log"] = log
        try:
            yield
        finally:
            for part, original in zip(self._logging_parts, originals, strict=True):
                vars(part)["log"] = original
                if original is None:
                    del vars(part)["log"]

    def _end_epoch(self, epoch: dict[str, list[Any]]) -> dict[str, Any]:
        closing: dict[str, Any] = {}
        for name, (reduction, value, _) in epoch.items():
            closing |= results(name, self.metrics.by_path[reduction]) if reduction.startswith(".") else {name: value}
        epoch.clear()
        return closing


def _logged_by_slices(name: str, reports: Sequence[Report]) -> list[Weighted]:
    return [Weighted(one.logged[name], How(*one.extra["how"][name]).weight) for one in reports if name in one.logged]
