"""What a user's step leaves behind: logged values, metric states and items added to lists.

Each slice starts clean, and these travel with its report. Every process that runs a Trainer then merges those of all
slices, in order, so that hooks find what they would after a step on the whole batch.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from pytorch_lightning import LightningModule

from runner.engine.evaluation.metric_states import flattened
from runner.engine.lightning.effects.attributes import Attributes
from runner.engine.lightning.effects.logged import How, SliceLog, Weighted, combine
from runner.engine.lightning.effects.metrics import Metrics
from runner.engine.step.reports import Report


class SliceEffects(NamedTuple):
    """These become the fields of the same names in the slice's report."""

    logged: dict[str, Any]
    extra: dict[str, Any]


class SideEffects:
    def __init__(self, module: LightningModule, on_stray_change: Callable[[str], None]) -> None:
        self._logging_parts = [part for part in module.modules() if isinstance(part, LightningModule)]
        self._metrics, self._attributes = Metrics(module), Attributes(module, on_stray_change)
        self._epoch: dict[str, list[Any]] = {}
        """For each value logged on_epoch in training: its reduction, its value so far and its weight."""
        self.metric_paths: dict[str, str] = {}
        """For each name under which a step has logged a Metric."""

    @property
    def lists(self) -> Collection[str]:
        """The names of those that steps append to."""
        return self._attributes.appended_to

    @contextmanager
    def of_slice(self, training: bool, rows: int, suffix: str = "") -> Iterator[SliceEffects]:
        """The effects are whole once the block has ended."""
        log = SliceLog(self._metrics.paths, training, rows, suffix)
        with self._attributes.of_slice() as items, self._metrics.of_slice() as states, self._logging_to(log):
            yield SliceEffects(log.values, {"how": log.how, "states": states, "items": items})

    @contextmanager
    def of_whole_step(self, rows: int) -> Iterator[SliceEffects]:
        """Only what it logs is taken. Its metrics and lists are the module's own."""
        log = SliceLog(self._metrics.paths, True, rows)
        with self._metrics.live(), self._logging_to(log):
            yield SliceEffects(log.values, {"how": log.how, "last_calls": log.last_calls})

    def merge_reports(
        self, reports: Sequence[Report], training: bool, ends_epoch: bool
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the values of this step alone, and those that close an epoch or an evaluation."""
        hows = {name: How(*how) for report in reports for name, how in report.extra.get("how", {}).items()}
        self.metric_paths |= {name: how.reduction for name, how in hows.items() if how.reduction in self._metrics}
        merged = self._metrics.merge(report.extra.get("states", {}) for report in reports)
        stepwise: dict[str, Any] = {}
        epoch = self._epoch if training else {}
        for name, (reduction, _, on_step, on_epoch) in hows.items():
            step_name, epoch_name = (f"{name}_step", f"{name}_epoch") if on_step and on_epoch else (name, name)
            if reduction in self._metrics:
                if on_step and (value := reports[0].extra.get("last_calls", {}).get(name)) is not None:
                    stepwise |= flattened(step_name, value)
                elif on_step:
                    stepwise |= self._metrics.of_step(step_name, reduction, merged)
                if on_epoch:
                    epoch[epoch_name] = [reduction, None, 0]
                elif ends_epoch and "last_calls" in reports[0].extra:
                    self._metrics.spend(reduction)
                continue
            of_step = combine(reduction, _logged_by_slices(name, reports))
            if on_step:
                stepwise[step_name] = of_step.value
            if on_epoch:
                earlier = [Weighted(*epoch[epoch_name][1:])] if epoch_name in epoch else []
                epoch[epoch_name] = [reduction, *combine(reduction, [*earlier, of_step])]
        self._metrics.gather(merged)
        for report in reports:
            self._attributes.gather(report.extra.get("items", {}))
        if not ends_epoch:
            return stepwise, {}
        closing = self._end_epoch(epoch)
        if not training:  # A value logged both ways has a suffix, and task.monitor may name it without.
            closing |= {name: closing[f"{name}_epoch"] for name in hows if f"{name}_epoch" in closing}
        return stepwise, closing

    def state(self) -> dict[str, Any]:
        return {**self._metrics.state(), "epoch": self._epoch, "lists": self._attributes.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self._epoch = state["epoch"]
        self._attributes.restore(state["lists"])
        self._metrics.restore(state)

    @contextmanager
    def _logging_to(self, log: SliceLog) -> Iterator[None]:
        originals = [part.log for part in self._logging_parts]
        for part in self._logging_parts:
            vars(part)["log"] = log
        try:
            yield
        finally:
            for part, original in zip(self._logging_parts, originals, strict=True):
                vars(part)["log"] = original

    def _end_epoch(self, epoch: dict[str, list[Any]]) -> dict[str, Any]:
        closing: dict[str, Any] = {}
        for name, (reduction, value, _) in epoch.items():
            closing |= self._metrics.end_epoch(name, reduction) if reduction in self._metrics else {name: value}
        epoch.clear()
        return closing


def _logged_by_slices(name: str, reports: Sequence[Report]) -> list[Weighted]:
    return [Weighted(one.logged[name], How(*one.extra["how"][name]).weight) for one in reports if name in one.logged]
