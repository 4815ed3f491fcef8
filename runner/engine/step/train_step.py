"""One step under batch.slicing=step, on any strategy: contribute, combine, update."""

from collections.abc import Callable, Mapping
from typing import Protocol

from torch import Tensor
from torch.optim import Optimizer

from runner import tree
from runner.engine.data.accumulation import StepPosition
from runner.engine.data.loader import Work
from runner.engine.step import divergence, reports
from runner.engine.step.gradients import Gradients, not_finite
from runner.engine.step.slice_runner import Contribution, SliceRunner

# No sum of values below this overflows, nor does the sum of their squares.
MAX_SAFE_VALUE = 1e12


class StepStrategy(Protocol):
    """Decides where a step's slices are computed and summed. `SlicedStrategy` documents each method."""

    slice_runner: SliceRunner
    gradients: Gradients

    def contribute(self, work: Work) -> Mapping[tree.Span, Contribution]: ...

    def combine(self, work: Work, ours: Mapping[tree.Span, Contribution]) -> tuple[Work, Contribution]: ...

    def fetch_weights(self) -> None: ...

    def after_update(self, optimizer: Optimizer) -> None: ...


class Hooks(Protocol):
    """Where the Trainer's records and a user's callbacks see the step."""

    max_norm: float | None
    """None if there is no clipping, or if `optimizer_step` sees to it."""

    def after_sum(self, work: Work, total: Contribution) -> Tensor:
        """Returns the step's loss."""

    def before_backward(self) -> None:
        """Called before the model gets the summed gradients, which is what hooks see as the backward pass."""

    def record_norms(self, known: dict[str, float] | None) -> None:
        """Record the gradients' norms, before any hook or clipping changes them."""

    def after_backward(self) -> None: ...

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Tensor]) -> None: ...


def train_step(
    position: StepPosition, planned: Work, strategy: StepStrategy, optimizer: Optimizer, hooks: Hooks
) -> None:
    """Train on one batch. With gradient accumulation, only a step's last batch updates the weights."""
    earlier = {} if position.begins_step and position.learns else strategy.gradients.copies()

    def closure() -> Tensor:
        # Contribute: one forward and backward pass for each of this process's slices.
        ours = strategy.contribute(planned)
        # Combine: all slices, along one tree. An asynchronous server may answer with another batch's.
        work, total = strategy.combine(planned, ours)
        del ours
        if not strategy.slice_runner.precision.can_back_off:  # Otherwise the update is skipped, as by GradScaler.
            divergence.check_losses(position.step, work, total.reports)
        strategy.slice_runner.buffers.commit(total.buffers, total.buffer_rows, sum(one.rows for one in total.reports))
        strategy.slice_runner.mutations.commit(total.written)
        loss = hooks.after_sum(work, total)
        # Update: the gradients of the mean loss, clipped once.
        hooks.before_backward()
        norms = _assign_gradients(position, work, total, earlier, strategy)
        if position.ends_step:
            hooks.record_norms(norms)
        hooks.after_backward()
        if hooks.max_norm and position.ends_step:
            strategy.gradients.clip(hooks.max_norm, norms)
        return loss

    if position.ends_step:
        hooks.optimizer_step(optimizer, closure)
        strategy.after_update(optimizer)
    else:
        closure()


def _assign_gradients(
    position: StepPosition, work: Work, total: Contribution, earlier: Mapping[str, Tensor], strategy: StepStrategy
) -> dict[str, float] | None:
    """Scale and assign the summed gradients, and return their norms if read. An overflow leaves no gradients."""
    gradients, slice_runner, precision = strategy.gradients, strategy.slice_runner, strategy.slice_runner.precision
    gradients.assign(total.gradients)
    total.gradients, factor = {}, 0.0
    if position.learns and (weight := reports.total(report.weight for report in total.reports)):
        mean = 1 if slice_runner.learner.summed else work.rows / weight
        gradients.multiply(factor := mean / precision.scale / position.accumulation)
    else:
        gradients.drop()
        if not earlier:
            return {}
    gradients.add(earlier)
    if precision.scales and not position.ends_step:  # An overflow stays in the sum, and skips the whole step.
        return {}
    # The bounds came with the losses, so that a GPU is not waited for again. They say nothing of earlier batches.
    bound = max(1, abs(factor)) * sum(report.gradient_bound for report in total.reports)
    norms = None if bound < MAX_SAFE_VALUE and not (precision.scales and earlier) else gradients.norms()
    if overflowed := list(not_finite(norms or {})):
        if not precision.can_back_off:
            strategy.fetch_weights()
            divergence.blame_gradient(position.step, work, total.reports, overflowed[0], slice_runner)
        gradients.drop()
    precision.update_scale(bool(overflowed))
    return {} if overflowed else norms
