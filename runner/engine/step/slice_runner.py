"""Running one slice, a microbatch: one forward and backward pass, with no Trainer and no process group."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner import tree
from runner.contracts import Measure
from runner.engine.data.loader import Work
from runner.engine.device.determinism import strictly
from runner.engine.device.memory import peak_memory
from runner.engine.device.randomness import seed_all
from runner.engine.device.transfer import Readback
from runner.engine.step import reports
from runner.engine.step.buffers import Buffers, Taken, is_averaged
from runner.engine.step.casts import WeightCasts
from runner.engine.step.gradients import dense, device_norms
from runner.engine.step.learner import Learner
from runner.engine.step.logger_calls import SliceCalls
from runner.engine.step.mutations import ParameterMutations, Written, add_written
from runner.engine.step.precision import Precision
from runner.engine.step.reports import Report
from runner.engine.step.tracing import Tracer
from runner.internals.torch import add_each, default_group
from runner.seeds import Purpose, derive

Tensors = dict[str, Tensor]


@dataclass
class Contribution:
    """The sum over one node of the reduction tree. A tensor that no slice under the node produced is absent."""

    gradients: Tensors = field(default_factory=dict)
    """Of the summed loss times the step's `loss_multiplier`."""
    buffers: Tensors = field(default_factory=dict)
    """Changed buffers, each times its slice's rows."""
    buffer_rows: dict[str, int] = field(default_factory=dict)
    reports: list[Report] = field(default_factory=list)
    written: Written = field(default_factory=dict)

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
        add_written(self.written, later.written)
        return self


def add_tensors(sums: Tensors, later: Tensors) -> Tensors:
    if shared := [name for name in later if name in sums]:
        add_each([sums[name] for name in shared], [later[name] for name in shared])
    for name, value in later.items():
        sums.setdefault(name, value)
    return sums


class Pass(NamedTuple):
    """One slice's results, still on the device and perhaps not computed yet."""

    measure: Measure
    gradients: Tensors
    buffers: Taken
    written: Written


Computed = tuple[dict[tree.Span, Tensors], dict[int, Pass]]
"""Each subtree's summed gradients, and the rest of what each slice left."""
Differentiate = Callable[[Any, int, int, float], tuple[Measure, Tensors]]
"""From a batch, its batch_idx, its rows and the loss multiplier."""


class Executor:
    """Decides how a process launches its slices. This one runs them eagerly, one after another."""

    uses_graphs = False
    communicates = False
    """Whether its passes sum gradients with other replicas. It then does not return those, and cannot repeat a step."""

    def differentiation(self, slice_runner: SliceRunner, index: int) -> Differentiate:
        """What computes the forward and backward pass of a slice."""
        return slice_runner.differentiate

    def compute(self, slice_runner: SliceRunner, work: Work, held: range) -> Computed:
        passes: dict[int, Pass] = {}

        def gradients_of(index: int) -> Tensors:
            if not len(work.slices[index]):
                return {}
            found = slice_runner.run_slice(work, index, slice_runner.fetch(work, index), self)
            passes[index] = found._replace(gradients={})
            return found.gradients

        count = len(work.slices)
        sums = {span: tree.fold(span, gradients_of, add_tensors) for span in tree.subtrees(held[:-1], count)}
        if held:
            with slice_runner.around_last_slice(sums):
                last = gradients_of(held[-1])
            sums[held[-1], held.stop] = last
        return {span: tree.finish(sums, count, add_tensors, span) for span in tree.subtrees(held, count)}, passes

    def audit(self) -> None:
        """Before a checkpoint: compare any graph that was replayed since its last audit with an eager slice."""

    def give_up_memory(self) -> None:
        """Handle a GPU that has run out of memory. Raises `Restart` if the run can continue with less."""


class SliceRunner:
    """Computes contributions, each a pure function of the weights, the batch and the slice."""

    def __init__(
        self, learner: Learner, precision: Precision, seed: int, tick: Callable[[], None], written: Collection[str] = ()
    ) -> None:
        """`written` names the parameters and buffers that a step is known to write to."""
        self.learner, self.precision, self.seed, self.tick = learner, precision, seed, tick
        self.parameters = dict(learner.module.named_parameters())
        self.buffers = Buffers(learner.module)
        self.mutations = ParameterMutations(self.parameters, self.buffers, written)
        self.executor = Executor()
        self.casts: WeightCasts | None = None
        self.sums_on_host = False
        """For a strategy that sums in main memory. The gradients then arrive there with the step's one wait."""
        self.tracer: Tracer | None = None
        self.auditing: Callable[[Work, range], AbstractContextManager[None]] = lambda work, held: nullcontext()
        self.around_last_slice: Callable[[Mapping[tree.Span, Tensors]], AbstractContextManager[Any]] = nullcontext
        """For a strategy that begins its sum early. It gets the subtrees of the earlier slices, to read."""

    def begin_step(self) -> None:
        self.clear_gradients()
        self.buffers.begin_step()
        self.mutations.begin_step()
        if self.casts:
            self.casts.refresh()

    def loss_multiplier(self, rows: int) -> float:
        """The loss's factor. Dividing by the rows up front keeps float16 in range, and saves a later division."""
        return self.precision.scale / (1 if self.learner.summed else rows)

    def contribute(
        self, work: Work, held: range, replica: int = 0, executor: Executor | None = None
    ) -> dict[tree.Span, Contribution]:
        """Compute the slices `held`, and return the sum of each complete subtree among them."""
        executor = executor or self.executor

        def compute() -> Computed:
            self.begin_step()
            if device.type != "cpu":
                work.prefetch(held, device)
            return executor.compute(self, work, held)

        device = self.precision.device
        with self.auditing(work, held):
            sums, passes = compute() if device.type == "cpu" else strictly(compute, not executor.communicates)
            finish_reading = self.start_reading(work, sums, passes, replica)
            work.meanwhile()
        peak, parts = peak_memory(device), finish_reading()
        for part in parts.values():
            part.reports[:1] = [report._replace(peak_memory=peak) for report in part.reports[:1]]
        return parts

    def start_reading(
        self, work: Work, sums: Mapping[tree.Span, Tensors], passes: Mapping[int, Pass], replica: int = 0
    ) -> Callable[[], dict[tree.Span, Contribution]]:
        """Start copying all that the host needs from the device. The returned function makes the step's one wait."""
        rows, order = list(map(len, work.slices)), sorted(passes)
        read_reports = reports.start_reading([(index, rows[index], passes[index].measure) for index in order], replica)
        read_buffers = self.buffers.start_reading({index: passes[index].buffers for index in order}, rows, list(sums))
        readback = Readback((sums if self.sums_on_host else None, self._norms(sums)))

        def finish() -> dict[tree.Span, Contribution]:
            found, changes, (arrived, norms) = read_reports(), read_buffers(), readback.wait()
            parts = {span: Contribution(gradients, *changes[span]) for span, gradients in (arrived or sums).items()}
            for span, part in parts.items():
                part.reports = [report for report in found if span[0] <= report.slice < span[1]]
                if norms:
                    bound = norms[span].sum().item()
                    part.reports = [report._replace(gradient_bound=bound) for report in part.reports]
                if self.mutations.names:
                    part.written = tree.fold(
                        span, lambda i: dict(passes[i].written) if i in passes else {}, add_written
                    )
            return parts

        return finish

    def _norms(self, sums: Mapping[tree.Span, Tensors]) -> dict[tree.Span, Tensor]:
        """The sums' norms, which show on a GPU that the total is finite with no second wait. Not so in float16."""
        if self.precision.device.type == "cpu" or self.executor.communicates:
            return {}
        if any(parameter.dtype == torch.float16 for parameter in self.parameters.values()):
            return {}
        return {span: device_norms(gradients) for span, gradients in sums.items()}

    def fetch(self, work: Work, index: int) -> Any:
        self.tick()
        return self.precision.prepare(work.batch(index))

    def slice_seed(self, work: Work, index: int) -> int:
        """The slice's seed. It does not depend on the rank, so dropout is the same on every layout."""
        return derive(self.seed, Purpose.FORWARD, work.number, index)

    def run_slice(self, work: Work, index: int, batch: Any, executor: Executor | None = None) -> Pass:
        differentiate, rows = (executor or self.executor).differentiation(self, index), len(work.slices[index])
        if self.tracer:
            self.tracer.begin_slice(work.number + 1, index, batch)
        seed_all(self.slice_seed(work, index), self.precision.device)
        try:
            with SliceCalls(counts=index == 0) as calls:
                measure, gradients = differentiate(batch, work.index_in_epoch, rows, self.loss_multiplier(work.rows))
        finally:
            taken, written = self.buffers.take(), self.mutations.take(rows)
        if self.tracer:
            self.tracer.end_slice(measure, gradients, self.buffers.changed_by(taken))
        return Pass(calls.added_to(measure.detached()), gradients, taken, written)

    def differentiate(self, batch: Any, index: int, rows: int, multiplier: float | Tensor) -> tuple[Measure, Tensors]:
        casts = self.casts.shared(self.mutations.names) if self.casts else nullcontext()
        with self.precision.computing(), casts, self.alone():
            measure = self.learner.measure(batch, index, rows)
        if self.learner.model is self.learner.module:
            self.clear_gradients()  # As Lightning does, after any backward pass of the step's own.
        if measure.loss.requires_grad:
            self.learner.backward(measure.loss, _filled_like(measure.loss, multiplier))
        return measure, self.take_gradients()

    def alone(self) -> AbstractContextManager[None]:
        """Hide the process group from user code in a slice, where a collective would depend on the layout."""
        return default_group(None)

    def take_gradients(self) -> Tensors:
        return take_gradients(self.parameters)

    def clear_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None


def take_gradients(leaves: Mapping[str, Tensor], others: Collection[Tensor | None] = ()) -> Tensors:
    """Take the leaves' gradients, copying any that shares memory with another or with one of `others`."""
    gradients = {}
    storages = {one.untyped_storage() for one in others if one is not None and one.layout == torch.strided}
    for name, leaf in leaves.items():
        if (gradient := leaf.grad) is not None:
            gradient = dense(gradient)
            # Autograd may give two parameters the same memory, and gradients are added in place.
            storage = gradient.untyped_storage()
            gradients[name], leaf.grad = gradient.clone() if storage in storages else gradient, None
            storages.add(storage)
    return gradients


def _filled_like(tensor: Tensor, value: float | Tensor) -> Tensor:
    """Like `torch.full_like`, but the value may be a tensor, which a CUDA graph can change between replays."""
    return torch.empty_like(tensor).fill_(value) if isinstance(value, Tensor) else torch.full_like(tensor, value)
