"""Evaluation in slices. Their reports are gathered in order, with the calls of metrics that each slice made."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from runner import tree
from runner.contracts import Measure
from runner.engine.data.splits import SPLITS, Data, kind_of, number_of
from runner.engine.device.determinism import strictly
from runner.engine.device.randomness import own_randomness, seed_all
from runner.engine.evaluation.memory import MetricMemory
from runner.engine.step import reports
from runner.engine.step.learner import Learner
from runner.engine.step.logger_calls import SliceCalls
from runner.engine.step.mutations import ParameterMutations
from runner.engine.step.precision import Precision
from runner.engine.step.reports import Report
from runner.internals.torch import default_group
from runner.plan import EvaluationPlan
from runner.runtime.process import Process
from runner.seeds import Purpose, derive

PHASES = {"train": "evaluating the training rows", "val": "validating", "test": "testing"}


@dataclass
class Scores:
    """The merged evaluation results of the slices under one node of the reduction tree."""

    reports: list[Report] = field(default_factory=list)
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
        precision: Precision,
        seed: int,
        process: Process,
        rewrites: ParameterMutations,
    ) -> None:
        self.learner, self.data, self.plans, self.precision = learner, data, plans, precision
        self.seed, self.process = seed, process
        self.memory = MetricMemory(plans, process.note)
        self.keeps_changes = False
        """Whether what a slice writes to buffers and weights stays. Otherwise each starts from the trained values."""
        self.draws_on = False
        """Whether steps draw on from the global generators, as under Lightning. Otherwise each slice has a seed."""
        self.predicted_split: str | None = None
        self.predictions: dict[str, list[Any]] = {}
        self.mutations = rewrites
        self.watching: Callable[[], AbstractContextManager[None]] = nullcontext
        self.alone: Callable[[], AbstractContextManager[None]] = partial(default_group, None)
        self.tick: Callable[[str], None] = process.at

    @torch.no_grad()
    def score(self, split: str, held: range, count: int | None = None, batch: Any = None) -> dict[tree.Span, Scores]:
        """Evaluate the slices `held`, and merge them by complete subtree. The model is already in evaluation mode.

        With a `count`, every process that runs a Trainer evaluates that many slices itself, because it runs every hook.
        `batch` is then the single slice's batch, if a hook has seen it.
        """
        spans = tree.subtrees(held, count or self.plans[split].count)
        measures: list[tuple[int, int, Measure]] = []

        score_slice = partial(self._score_slice, split, measures, batch)

        def compute() -> dict[tree.Span, Scores]:
            measures.clear()
            if not self.keeps_changes:
                self.mutations.buffers.begin_step()
                self.mutations.begin_step()
            return {span: tree.fold(span, score_slice, self.add) for span in spans}

        with self.mutations.guarding() if count else self.watching(), self.alone():
            parts = strictly(compute)
            read_reports = reports.start_reading(measures, self.process.member.rank)
        found = read_reports()
        for (start, stop), scores in parts.items():
            scores.reports = found[start - held.start : stop - held.start]
        return parts

    def add(self, scores: Scores, later: Scores) -> Scores:
        scores.reports += later.reports
        for column, values in later.predictions.items():
            scores.predictions[column] += values
        return scores

    def results(self, split: str, parts: Mapping[tree.Span, Scores], count: int | None = None) -> dict[str, Any]:
        """The split's metrics, from scores that cover all its slices."""
        scores = tree.finish(parts, count or self.plans[split].count, self.add)
        self.predictions = scores.predictions or self.predictions
        loss = reports.mean_loss(scores.reports)
        has_none = loss is None and self.learner.model is self.learner.module  # Its steps need not give a loss.
        results: dict[str, Any] = {} if has_none else {f"{split}/loss": math.nan if loss is None else loss}
        results |= self.learner.merge_reports(split, scores.reports)[1]
        results[f"{split}/samples"] = sum(report.rows for report in scores.reports)
        return results

    def fetch(self, split: str, index: int) -> Any:
        """Fetch a slice's batch, and seed the generators for its evaluation step."""
        place = SPLITS.index(kind_of(split)) + len(SPLITS) * number_of(split), index
        with own_randomness() if self.draws_on else nullcontext():
            batch = self.data.splits[split].fetch(
                self.plans[split].rows(index), derive(self.seed, Purpose.EVALUATE, 0, *place)
            )
            seed_all(derive(self.seed, Purpose.EVALUATE, 1, *place), self.precision.device)
        return self.precision.prepare(batch)

    def _score_slice(self, split: str, measures: list[tuple[int, int, Measure]], batch: Any, index: int) -> Scores:
        self.tick(PHASES[kind_of(split)])
        rows, batch = self.plans[split].rows(index), self.fetch(split, index) if batch is None else batch
        try:
            with self.precision.computing(), SliceCalls(counts=True) as calls:
                measure = self.learner.evaluate(batch, index, len(rows), split)
                predictions = self.learner.predict(batch) if split == self.predicted_split else {}
        finally:  # Some modules, such as quantisation's observers, change buffers here too.
            taken = {} if self.keeps_changes else self.mutations.buffers.take()
            self.mutations.take(0)
        if predictions and hasattr(dataset := self.data.splits[split].dataset, "name_rows"):
            predictions = {**dataset.name_rows(rows), **predictions}
        if index == 0 and taken:
            for name in self.mutations.buffers.changed_by(taken):
                self.process.note(
                    f"Evaluation changes the buffer {name.removeprefix('model.')}. Every slice starts from the trained "
                    "value, which is then put back. To add up over the evaluated rows, use a Metric, or set "
                    "batch.slicing=networks."
                )
        measures.append((index, len(rows), calls.added_to(measure)))
        if index == 0:
            self.memory.observe(measure.extra.get("calls", ()), split, len(rows))
        return Scores([], {name: list(values) for name, values in predictions.items()})
