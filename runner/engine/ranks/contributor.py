"""Contributions from slices that meet. Where none do, they have the bits of the plain contributor's."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from runner import tree
from runner.contracts import Measure
from runner.engine.data.loader import Work
from runner.engine.device.randomness import seed_all
from runner.engine.ranks.rank import Rank, current, required
from runner.engine.ranks.threads import Turns
from runner.engine.ranks.views import Rates
from runner.engine.ranks.world import Peers, World
from runner.engine.step.contribution import Contribution, Contributor, Pass, Tensors, add_tensors
from runner.engine.step.logger_calls import SliceCalls
from runner.errors import InputError


class RankedContributor(Contributor):
    meets = True

    def __init__(self, plain: Contributor, slices: int, is_manual: bool) -> None:
        vars(self).update(vars(plain))
        self._slices, self.is_manual = slices, is_manual
        self.peers: Peers | None = None
        self.optimizers: Sequence[Optimizer] = ()
        self._threads: list[Turns] = []
        self._gradients: list[Tensor | None] | None = None
        # Slices in a backward pass would free each other's casts of the weights.
        self.precision.caches_casts = False

    def contribute(self, work: Work, held: range, replica: int = 0) -> dict[tree.Span, Contribution]:
        if self.is_manual:  # Such a step clears its gradients when it sees fit.
            self._gradients = [parameter.grad for parameter in self.parameters.values()]
        return super().contribute(work, held, replica)

    def compute(self, work: Work, held: range) -> tuple[dict[tree.Span, Tensors], dict[int, Pass]]:
        return self._run(World(self, work, held, self.peers, self.optimizers), work, held, self._gradients)

    def rehearse(self, work: Work) -> Contribution:
        held, rates = range(len(work.slices)), Rates(self.optimizers)
        world = World(self, work, held, None, self.optimizers)
        tracer, self.tracer = self.tracer, None
        try:
            with self._frozen_as_before():
                sums, passes = self._run(world, work, held, [None] * len(self.parameters) if self.is_manual else None)
        finally:
            self.tracer = tracer
            rates.take()
        (total,) = self.start_reading(work, sums, passes)().values()
        total.gradients = world.rehearsed if self.is_manual else total.gradients
        return total

    @contextmanager
    def alone(self, slices: int | None = None) -> Iterator[None]:
        rates = Rates(self.optimizers)
        try:
            with self._frozen_as_before(), Rank(0, slices or self._slices).as_current():
                yield
        finally:
            rates.take()

    def differentiate(self, batch: Any, index: int, rows: int, multiplier: float | Tensor) -> tuple[Measure, Tensors]:
        with nullcontext() if current() else self.alone():
            if not self.is_manual:
                return super().differentiate(batch, index, rows, multiplier)
            with self.precision.computing():
                measure, rank = self.learner.measure(batch, index, rows), required("a backward pass")
        if not measure.weight and rank.losses:  # For the record, since such a step seldom returns a loss.
            measure = measure._replace(loss=torch.stack(rank.losses).sum() * rows, weight=rows)
        return measure, reduce(add_tensors, rank.gradients, {})

    @contextmanager
    def _frozen_as_before(self) -> Iterator[None]:
        trained = {parameter: parameter.requires_grad for parameter in self.parameters.values()}
        try:
            yield
        finally:
            for parameter, flag in trained.items():
                parameter.requires_grad = flag

    def _run(
        self, world: World, work: Work, held: range, gradients: list[Tensor | None] | None
    ) -> tuple[dict[tree.Span, Tensors], dict[int, Pass]]:
        if not all(map(len, work.slices)):
            raise InputError("A slice has no rows, and the slices of this step must meet. Set sharding=data.")
        batches: Mapping[int, Any] = {index: self.fetch(work, index) for index in held or [0]}
        self._threads += [Turns(self.precision.device) for _ in range(len(batches) - len(self._threads))]

        def body(index: int) -> Pass:
            tracer = copy(self.tracer) if held else None
            if tracer:
                tracer.begin_slice(work.number + 1, index, batches[index])
            seed_all(self.slice_seed(work, index), self.precision.device)
            with self.buffers.private() as buffers, SliceCalls(counts=index == 0 and bool(held)) as calls:
                measure, found = self.forward_and_backward(batches[index], work, index)
                taken = buffers.take()
            if tracer:
                tracer.end_slice(measure, found, self.buffers.changed_by(taken))
            return Pass(calls.added_to(measure.detached()), found, taken, {})

        # A step in float64 sets the default type, which belongs to the whole process, and slices end in turn.
        with self.precision.default_type():
            try:
                sums, passes = world.run(self._threads, body, gradients)
            finally:
                written = self.rewrites.take(1)
        return sums, {index: one._replace(written=written) for index, one in passes.items()}
