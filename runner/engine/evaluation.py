"""Evaluation in slices. Metric states, never their values, are merged in float64 along the tree."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum

from runner import tree
from runner.engine import reports
from runner.engine.buffers import Buffers
from runner.engine.data import SPLITS, Data
from runner.engine.learner import Learner
from runner.engine.precision import SlicedPrecision
from runner.engine.randomness import seed_all
from runner.engine.reports import Report
from runner.launch.process import Process
from runner.plan import EvaluationPlan
from runner.seeds import Purpose, derive

# These can be merged early. Any other state is kept slice by slice until all are there.
PAIRWISE: dict[Any, Any] = {dim_zero_sum: torch.add, dim_zero_max: torch.maximum, dim_zero_min: torch.minimum}
# torchmetrics would divide these counts in float32.
COUNTS = ("tp", "fp", "tn", "fn")
PHASES = {"train": "evaluating the training rows", "val": "validating", "test": "testing"}

States = dict[str, list[Any]]


@dataclass
class Scores:
    """The merged results of the slices under one node of the tree."""

    reports: list[Report] = field(default_factory=list)
    metrics: dict[str, str] = field(default_factory=dict)
    states: dict[str, States] = field(default_factory=dict)
    predictions: dict[str, list[Any]] = field(default_factory=dict)

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Scores:
        return cls(**{**plain, "reports": [Report(*report) for report in plain["reports"]]})


class Evaluator:
    def __init__(
        self,
        learner: Learner,
        data: Data,
        plans: Mapping[str, EvaluationPlan],
        precision: SlicedPrecision,
        seed: int,
        process: Process,
    ) -> None:
        self.learner, self.data, self.plans, self.precision = learner, data, plans, precision
        self.seed, self.process = seed, process
        self._buffers = Buffers(learner.module)
        self.predicted_split: str | None = None
        self.predictions: dict[str, list[Any]] = {}
        self.tick: Callable[[str], None] = process.at

    @torch.no_grad()
    def score(self, split: str, held: range) -> dict[tree.Span, Scores]:
        """The scores of the whole subtrees among the slices `held`. The model is already in evaluation mode."""
        self._buffers.begin_step()
        spans = tree.subtrees(held, self.plans[split].count)
        return {span: tree.fold(span, lambda index: self._score_slice(split, index), self.add) for span in spans}

    def add(self, scores: Scores, later: Scores) -> Scores:
        scores.reports += later.reports
        scores.metrics |= later.metrics
        for column, values in later.predictions.items():
            scores.predictions[column] += values
        for key, states in later.states.items():
            if key not in scores.states:
                scores.states[key] = states
                continue
            for path, part, name in _states(self.learner.metric(key)):
                ours = scores.states[key][path]
                merge = PAIRWISE.get(part._reductions[name])
                if merge and not isinstance(part._defaults[name], list):
                    ours[0] = merge(ours[0], states[path][0])
                else:
                    ours += states[path]
        return scores

    def results(self, split: str, parts: Mapping[tree.Span, Scores]) -> dict[str, Any]:
        """The split's metrics, from scores that cover all its slices."""
        scores = tree.finish(parts, self.plans[split].count, self.add)
        self.predictions = scores.predictions or self.predictions
        loss = reports.mean_loss(scores.reports)
        results: dict[str, Any] = {f"{split}/loss": math.nan if loss is None else loss}
        results |= {f"{split}/{name}": value for name, value in reports.logged_means(scores.reports).items()}
        for name, key in scores.metrics.items():
            metric = self.learner.metric(key)
            _restore(metric, scores.states[key])
            try:
                results |= _flat(name, metric.compute())  # type: ignore[operator]
            except ValueError as error:  # Such as R² of a single row.
                self.process.note(f"{name} cannot be computed: {error}")
                results[name] = math.nan
        results[f"{split}/samples"] = sum(report.rows for report in scores.reports)
        return results

    def _score_slice(self, split: str, index: int) -> Scores:
        self.tick(PHASES[split])
        rows, place = self.plans[split].rows(index), (SPLITS.index(split), index)
        batch = self.data.splits[split].fetch(rows, derive(self.seed, Purpose.EVALUATE, 0, *place))
        seed_all(derive(self.seed, Purpose.EVALUATE, 1, *place), self.precision.device)
        with self.precision.computing():
            batch = self.precision.prepare(batch)
            measure, metrics = self.learner.judge(batch, index, split)
            predictions = self.learner.predict(batch) if split == self.predicted_split else {}
        states = {key: _capture(self.learner.metric(key)) for key in metrics.values()}
        found = reports.read([(index, len(rows), measure)], self.process.member.rank)
        # Some modules, such as quantisation's observers, change buffers here too, and replicas would drift apart.
        self._buffers.take()
        return Scores(found, dict(metrics), states, {name: list(values) for name, values in predictions.items()})


def _states(metric: nn.Module) -> Iterator[tuple[str, Metric, str]]:
    """Each state's path, owner and name. Wrappers and collections keep theirs in the metrics inside them."""
    for prefix, part in metric.named_modules():
        if isinstance(part, Metric):
            for name in part._defaults:
                yield f"{prefix}.{name}", part, name


def _capture(metric: nn.Module) -> States:
    def kept(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to("cpu", torch.float64 if value.is_floating_point() else value.dtype, copy=True)

    values = {path: getattr(part, name) for path, part, name in _states(metric)}
    return {path: list(map(kept, value if isinstance(value, list) else [value])) for path, value in values.items()}


def _restore(metric: nn.Module, states: States) -> None:
    """Reduce the slices' states as torchmetrics reduces those of several processes."""
    for path, part, name in _states(metric):
        values, reduction = states[path], cast(Any, part._reductions[name])
        if isinstance(part._defaults[name], list):
            merged: Any = values
        elif len(values) == 1:
            merged = values[0].double() if name in COUNTS else values[0]
        elif reduction is dim_zero_cat:
            merged = reduction(values)
        else:
            merged = reduction(torch.stack(values)) if reduction else torch.stack(values)
        setattr(part, name, merged)
    for inner in metric.modules():
        if isinstance(inner, Metric):
            inner._update_count, inner._computed = 1, None
            inner._to_sync = inner.sync_on_compute = False  # Every replica already holds the whole state.


def _flat(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {key: item for part in value for key, item in _flat(f"{name}/{part}", value[part]).items()}
    return {name: _plain(value)}


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.item() if value.numel() == 1 else value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
