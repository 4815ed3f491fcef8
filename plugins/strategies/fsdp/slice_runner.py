"""Computing slices with a sharded model."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import Tensor

from runner import tree
from runner.contracts import Measure
from runner.engine import (
    Computed,
    Differentiate,
    Executor,
    Experiment,
    Pass,
    SliceRunner,
    Tensors,
    Work,
    add_tensors,
    release_freed_memory,
)
from runner.errors import InputError
from runner.internals.torch import is_sharded

from .collectives import Unit
from .sums import RunningSums, TreeSums
from .units import USED_OUTSIDE_UNIT, Units


class ShardedSliceRunner(SliceRunner):
    """Runs slices on a sharded model.

    `differentiate` serves audits, which compute a slice on one replica and only compare its gradients. No replica has
    room for those, so it gets a sketch of each: the sum of its shards, to which every value contributes.
    """

    def __init__(self, experiment: Experiment, units: Units) -> None:
        built = experiment.slice_runner
        written = [*built.mutations.known, *built.mutations.names]
        super().__init__(built.learner, experiment.precision, built.seed, built.tick, written)
        self.units, self.collectives, self.tracer = units, units.collectives, built.tracer

    def alone(self) -> AbstractContextManager[None]:
        return self.units.entered()

    def differentiate(self, batch: Any, index: int, rows: int, multiplier: float | Tensor) -> tuple[Measure, Tensors]:
        sketches: Tensors = {}

        def sketch(unit: Unit, gradients: Tensor) -> None:
            add_tensors(sketches, {name: part.sum(0) for name, _, part in unit.columns(gradients, unit.used)})
            release_freed_memory()  # Each sketch pins the heap behind the unit's freed buffers.

        with self.units.entered():
            measure, gradients = self.both_passes(batch, index, rows, float(multiplier), sketch)
        return measure, gradients | sketches

    def both_passes(
        self, batch: Any, index: int, rows: int, multiplier: float, on_gradients: Callable[[Unit, Tensor], None]
    ) -> tuple[Measure, Tensors]:
        """Returns the gradients of the parameters that are not sharded."""
        try:
            with self.precision.computing():
                measure = self.units.call(lambda: self.learner.measure(batch, index, rows))
            if self.learner.model is self.learner.module:
                self.clear_gradients()  # As Lightning does, after any backward pass of the step's own.
                self.units.clear_gradients()
            self.collectives.on_gradients = on_gradients
            if measure.loss.requires_grad:
                self.units.prepare_backward(measure.loss)
                self.learner.backward(measure.loss, measure.loss.new_full(measure.loss.shape, multiplier))
            self.units.end_pass()
        finally:
            self.collectives.on_gradients = None
        if any(is_sharded(weight.grad) for weight in self.parameters.values()):
            raise InputError(USED_OUTSIDE_UNIT)
        return measure, self.take_gradients()


class ShardedExecutor(Executor):
    """The replicas compute neighbouring slices at the same time, so that the tree's nodes finish early."""

    communicates = True

    def __init__(self, experiment: Experiment, slice_runner: ShardedSliceRunner) -> None:
        self._slice_runner, self.collectives = slice_runner, slice_runner.collectives
        self._process, self._is_exact = experiment.process, experiment.config["parity"] == "exact"

    def compute(self, slice_runner: SliceRunner, work: Work, held: range) -> Computed:
        count, scheduler, replicas = len(work.slices), self.collectives.scheduler, held.step
        sums = self.collectives.sums = TreeSums(count, self._note_disorder) if self._is_exact else RunningSums()
        whole: dict[tree.Span, Tensors] = {(index, index + 1): {} for index in held}
        passes: dict[int, Pass] = {}
        scheduler.meet("begin a step")
        with slice_runner.alone():
            for first in range(0, count, replicas):
                if (index := first + held.start) < count and len(work.slices[index]):
                    found = slice_runner.run_slice(work, index, slice_runner.fetch(work, index))
                    whole[index, index + 1], passes[index] = found.gradients, found._replace(gradients={})
                scheduler.meet("end a slice")
                sums.close(min(count, first + replicas))
        return whole, passes

    def take_sums(self) -> Tensors:
        """This replica's rows of the step's gradients, flat."""
        sums, self.collectives.sums = self.collectives.sums, RunningSums()
        return sums.total()

    def differentiation(self, slice_runner: SliceRunner, index: int) -> Differentiate:
        return partial(self._slice_runner.both_passes, on_gradients=partial(self._reduce, index))

    def _reduce(self, index: int, unit: Unit, gradients: Tensor) -> None:
        if tracer := self._slice_runner.tracer:
            for name, shape, part in unit.columns(gradients, unit.used):
                tracer.gradient(name, part.flatten()[: shape.numel()].view(shape))
        self.collectives.reduce(index, unit, gradients)

    def _note_disorder(self, name: str) -> None:
        self._process.inexact(
            f"a slice gives {name.removeprefix('model.')} its gradient in several backward passes, which fsdp adds in "
            "another order; checkpoint with use_reentrant=False"
        )
