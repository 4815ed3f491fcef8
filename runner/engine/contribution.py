"""One slice is one forward and backward pass. It needs no Trainer and no process group."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from runner import tree
from runner.contracts import Measure
from runner.engine import reports
from runner.engine.buffers import Buffers, is_averaged, weighted
from runner.engine.learner import Learner
from runner.engine.loader import Work
from runner.engine.precision import SlicedPrecision
from runner.engine.randomness import seed_all
from runner.engine.reports import Report
from runner.engine.tracing import Tracer
from runner.seeds import Purpose, derive

Tensors = dict[str, Tensor]


@dataclass
class Contribution:
    """The sum over one node of the tree. A tensor that no slice under the node produced is absent."""

    gradients: Tensors = field(default_factory=dict)
    """Of the summed loss times the step's `loss_multiplier`."""
    buffers: Tensors = field(default_factory=dict)
    """Changed buffers, each times its slice's rows."""
    buffer_rows: dict[str, int] = field(default_factory=dict)
    reports: list[Report] = field(default_factory=list)

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Contribution:
        return cls(**{**plain, "reports": [Report(*report) for report in plain["reports"]]})

    def add(self, later: Contribution) -> Contribution:
        """Add the node that follows this one, in place."""
        add_tensors(self.gradients, later.gradients)
        for name, value in later.buffers.items():
            if name not in self.buffers:
                self.buffers[name] = value
            elif is_averaged(value):
                self.buffers[name] = self.buffers[name] + value.to(self.buffers[name].device)
        for name, rows in later.buffer_rows.items():
            self.buffer_rows[name] = self.buffer_rows.get(name, 0) + rows
        self.reports += later.reports
        return self


def add_tensors(sums: Tensors, later: Tensors) -> Tensors:
    if shared := [name for name in later if name in sums]:
        torch._foreach_add_([sums[name] for name in shared], [later[name] for name in shared])
    for name, value in later.items():
        sums.setdefault(name, value)
    return sums


class Contributor:
    """Computes contributions, each a pure function of the weights, the batch and the slice."""

    def __init__(self, learner: Learner, precision: SlicedPrecision, seed: int, tick: Callable[[], None]) -> None:
        self.learner, self.precision, self.seed, self.tick = learner, precision, seed, tick
        self.parameters = dict(learner.module.named_parameters())
        self.buffers = Buffers(learner.module)
        self.tracer: Tracer | None = None

    def loss_multiplier(self, rows: int) -> float:
        """Dividing by the batch's rows up front keeps float16 in range, and usually leaves nothing to divide later."""
        return self.precision.scale / (1 if self.learner.summed else rows)

    def contribute(self, work: Work, held: range, replica: int = 0) -> dict[tree.Span, Contribution]:
        """The sums of the whole subtrees among the slices `held`."""
        measures: list[tuple[int, int, Measure]] = []
        taken: dict[int, Tensors] = {}

        def run_slice(index: int) -> Tensors:
            taken[index] = {}
            if not (rows := len(work.slices[index])):
                return {}
            self.tick()
            batch = self.precision.prepare(work.batch(index))
            if self.tracer:
                self.tracer.begin_slice(work.number + 1, index, batch)
            # Seeded by slice, not by rank, so that dropout is the same on every layout.
            seed_all(derive(self.seed, Purpose.FORWARD, work.number, index), self.precision.device)
            measure, gradients = self.forward_and_backward(batch, work, index)
            measures.append((index, rows, measure.detached()))
            taken[index] = self.buffers.take()
            if self.tracer:
                self.tracer.end_slice(measure, gradients, taken[index])
            return gradients

        def describe(index: int) -> Contribution:
            rows = len(work.slices[index])
            buffers = {name: weighted(value, rows) for name, value in taken.pop(index).items()}
            return Contribution({}, buffers, dict.fromkeys(buffers, rows), [found[index]] if rows else [])

        self.clear_gradients()
        self.buffers.begin_step()
        spans = tree.subtrees(held, len(work.slices))
        sums = {span: tree.fold(span, run_slice, add_tensors) for span in spans}
        # Only now is the device waited for.
        found = {report.slice: report for report in reports.read(measures, replica)}
        self.buffers.drop_unchanged(taken.values())
        return {span: Contribution(sums[span]).add(tree.fold(span, describe, Contribution.add)) for span in spans}

    def forward_and_backward(self, batch: Any, work: Work, index: int) -> tuple[Measure, Tensors]:
        with self.precision.computing():
            measure = self.learner.measure(batch, work.index_in_epoch, len(work.slices[index]))
        if measure.loss.requires_grad:
            measure.loss.backward(torch.full_like(measure.loss, self.loss_multiplier(work.rows)))
        return measure, self.take_gradients()

    def take_gradients(self) -> Tensors:
        gradients = {}
        for name, parameter in self.parameters.items():
            if (gradient := parameter.grad) is not None:
                # One memory layout everywhere, since the order of a norm's sum follows it.
                gradients[name] = gradient.to_dense() if gradient.is_sparse else gradient.contiguous()
                parameter.grad = None
        return gradients

    def clear_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None
