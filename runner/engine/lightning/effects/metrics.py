"""A module's torchmetrics. A whole step calls them itself. The calls of slices are recorded, and replayed in order."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn
from torchmetrics import Metric, MetricCollection, MetricTracker

from runner.engine.evaluation import joining, metric_states
from runner.engine.evaluation.metric_calls import numbers, replay, same_randomness
from runner.engine.step.reports import Report
from runner.internals import torchmetrics as internals
from runner.internals.torch import MODULE_PARTS
from runner.migrations.metric_states import restore_merged


class Metrics:
    """A module's metrics by path. A path starts with a dot, so that it cannot be confused with a reduction's name."""

    def __init__(self, module: nn.Module) -> None:
        internals.never_sync()
        internals.count_classes_linearly()
        self._module = module
        self.by_path: dict[str, Metric] = {}
        self.logged: dict[bool, set[str]] = {True: set(), False: set()}
        """Those that steps have logged in this epoch, by whether that was in training."""
        self.find()

    def find(self) -> dict[int, str]:
        """Find the metrics again, as a hook may have added some. Returns their paths by `id`."""
        self.by_path = metric_states.find(self._module)
        for name, value in vars(self._module).items():  # Lightning would not know these, but they work in a script.
            if type(value) in (dict, list, tuple) and not name.startswith(MODULE_PARTS):
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    if not isinstance(item, Metric | MetricCollection):
                        break
                    self.by_path |= metric_states.find(item, f".{name}[{key}]")
        return {id(metric): path for path, metric in self.by_path.items()}

    @contextmanager
    def live(self) -> Iterator[None]:
        """Update the real metrics, for a batch that every replica evaluates. An error undoes that, to allow a retry."""
        undo = metric_states.back_up(list(self.by_path.values()))
        try:
            yield
        except Exception:
            undo()
            raise

    def replay(self, reports: Sequence[Report], training: bool) -> dict[str, Any]:
        """Replay the slices' metric calls, and update the reports' logged values that came from those calls.

        Returns, for each name under which a Metric was logged, its value on the step's batch.
        """
        if not any(report.extra.get("calls") for report in reports):
            return {}
        self.find()
        values: dict[tuple[int, int], Any] = {}
        with same_randomness():
            for pieces in joining.matched(reports) if training else zip(joining.in_order(reports)):
                metric = self.by_path[pieces[0].call.path]
                value = joining.replay_whole(metric, pieces) if training else replay(metric, pieces[0].call)
                values |= {(piece.report.slice, piece.place): value for piece in pieces}
        last_calls = {}
        for report in reports:
            for name, (place, key) in report.extra["origins"].items():
                if key is None:
                    last_calls[name] = values[report.slice, place]
                elif (number := numbers(values[report.slice, place]).get(key)) is not None:
                    report.logged[name] = number.item()
        return last_calls

    def state(self) -> dict[str, Any]:
        self.find()
        trackers = {name: one.n_steps for name, one in self._module.named_modules() if isinstance(one, MetricTracker)}
        saved = {path: metric_states.save(metric) for path, metric in self.by_path.items()}
        return {"metrics": saved, "trackers": trackers, "logged": sorted(self.logged[True])}

    def restore(self, state: Mapping[str, Any]) -> None:
        for name, steps in state.get("trackers", {}).items():
            internals.extend(self._module.get_submodule(name), steps)  # type: ignore[arg-type]
        self.find()
        if "held" in state:
            return restore_merged(self.by_path, state)
        self.logged[True] = set(state["logged"])
        for path in state["metrics"].keys() & self.by_path.keys():
            metric_states.load(self.by_path[path], state["metrics"][path])
