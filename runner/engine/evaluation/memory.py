"""Telling the user of a metric whose state grows with the rows, before that memory is spent.

An exact AUROC, a rank correlation and their like need every row's score, so no bound would keep their values.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from runner.engine.data.splits import Data
from runner.engine.evaluation.metric_calls import Call, size_of
from runner.engine.evaluation.metric_states import states_of
from runner.plan import EvaluationPlan

LARGE_BYTES = 10**8
THRESHOLDS = 200


class MetricMemory:
    def __init__(self, plans: Mapping[str, EvaluationPlan], warn: Callable[[str], None]) -> None:
        self._plans, self._warn = plans, warn
        self._told: set[str] = set()

    def foresee(self, task: Any, data: Data, splits: list[str]) -> list[str]:
        """Warnings for the start of a run. They are made without running the model, which could change its state."""
        if not splits or not hasattr(task, "listing_metrics"):
            return []
        split = max(splits, key=lambda name: self._plans[name].total)
        texts = []
        for name, metric in task.listing_metrics().items():
            lists = [one for part in states_of(metric) for one in part.values() if isinstance(one, list)]
            texts.append(self._cost(f"task.metrics.{name}", split, size_of(lists) * task.targets_per_row(data)))
        return [text for text in texts if text]

    def observe(self, calls: Sequence[Call], split: str, rows: int) -> None:
        """Warn from a split's first slice about the metrics whose size could not be predicted."""
        for path in dict.fromkeys(call.path for call in calls):
            size = size_of([call for call in calls if call.path == path])
            if text := self._cost(f"self{path}" if path.startswith(".") else path, split, size / rows):
                self._warn(text)

    def _cost(self, name: str, split: str, bytes_per_row: float) -> str | None:
        rows = self._plans[split].total
        if name in self._told or rows * bytes_per_row < LARGE_BYTES:
            return None
        self._told.add(name)
        remedy = f"Set {name}=null to go without it. A curve metric also takes {name}.thresholds={THRESHOLDS}"
        if name.startswith("self."):
            remedy = f"A curve metric takes thresholds={THRESHOLDS}"
        return (
            f"{name} keeps about {rows * bytes_per_row / 1e6:,.0f} MB for the {rows:,} {split} rows, in each process "
            f"that evaluates, and a few times that while processes exchange it.\n{remedy}, for an estimate from bins, "
            "which is slow and coarse with many classes."
        )
