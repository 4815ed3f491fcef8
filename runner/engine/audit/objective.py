"""Whether the slices of a batch add up to the whole batch: in the loss, its gradient and the buffers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from runner.contracts import Config
from runner.engine.data.loader import Batches, Work
from runner.engine.device.randomness import seed_all
from runner.engine.device.transfer import tensors_in
from runner.engine.state.snapshot import Snapshot
from runner.engine.step.dry_run import dry_run
from runner.engine.step.slice_runner import SliceRunner, Tensors, add_tensors
from runner.internals.torch import BatchNorm, Dropout
from runner.shares import even_ranges

# A batch this small is taken whole. Of any other we take one slice's rows, so that it needs no more memory.
SMALL_BATCH_VALUES, SMALL_MODEL = 2**13, 2**20
# Shares of the gradient's norm. Rounding stays far below them, but for a unit that it happens to switch on or off.
TOLERANCES = {"64-true": 1e-6, "32-true": 1e-2}
HALF_PRECISION_TOLERANCE = 1e-1

SUM = (
    "The loss looks like a sum over rows, and is taken for their mean. "
    "Return the mean, or give task.loss the argument reduction=sum if it has one."
)
OTHER_MEAN = (
    "The loss looks like a mean over something other than rows, such as tokens. "
    'Return {"loss": …, "loss_weight": their count} from training_step, or (sum, count) from task.loss.'
)
COUPLED = (
    "The loss seems to couple rows, as in-batch negatives do, and sees one slice at a time. "
    "Set batch.slicing=networks, which runs the step on the whole batch."
)


class Outcome(NamedTuple):
    loss: float
    gradients: Tensors
    buffers: Tensors
    slice_losses: list[float]


class Objective:
    def __init__(self, slice_runner: SliceRunner, batches: Batches, work: Work, state: Snapshot) -> None:
        self._slice_runner, self._batches, self._work, self._state = slice_runner, batches, work, state
        self._switched_off: list[nn.Module] = []
        slices = [rows for rows in work.slices if len(rows)]
        values = tensors_in(batches.split.fetch(slices[0], seed=0))
        weights = sum(parameter.numel() for parameter in slice_runner.parameters.values())
        is_small = 0 < len(slices) * sum(map(Tensor.numel, values)) < SMALL_BATCH_VALUES and weights < SMALL_MODEL
        if is_small and batches.plan.name != "file":  # There a replica opens only its own files.
            self._rows, self._parts = np.concatenate(slices), even_ranges(work.rows, len(slices))
        else:
            self._rows = np.concatenate(slices)[: max(2, len(slices[0]))]
            self._parts = even_ranges(len(self._rows), 2)

    def findings(self) -> tuple[Config | None, list[str]]:
        """What the summary says of a changed objective, and the buffers that differ from a plain loop's."""
        whole, model = [range(len(self._rows))], self._slice_runner.learner.model
        self._switched_off = [layer for layer in model.modules() if isinstance(layer, BatchNorm | Dropout)]
        expected, found = self._outcome(whole), self._outcome(self._parts)
        buffers = _differing(expected.buffers, found.buffers)
        if not buffers and self._agree(expected, found):
            return None, []
        again = self._outcome(whole, seed=1)
        buffers = [name for name in buffers if name not in _differing(expected.buffers, again.buffers)]
        if not self._agree(expected, again):  # The model draws in some other way, which its evaluation mode may not.
            self._switched_off = list(model.modules())
            expected, found, again = self._outcome(whole), self._outcome(self._parts), self._outcome(whole, seed=1)
        gap, noise = abs(expected.loss - found.loss), abs(expected.loss - again.loss)
        is_random = not self._agree(expected, again)
        if self._agree(expected, found) or (is_random and gap < max(20 * noise, abs(found.loss) / 2)):
            return None, buffers
        return {
            "rows": len(self._rows),
            "slices": len(self._parts),
            "whole_loss": expected.loss,
            "sliced_loss": found.loss,
            "gradient_difference": _distance(expected.gradients, found.gradients),
            "cause": self._cause(expected.loss, found),
        }, buffers

    def _outcome(self, parts: Sequence[range], seed: int = 0) -> Outcome:
        slice_runner, precision = self._slice_runner, self._slice_runner.precision
        items, count = self._batches.split.reader(self._rows, seed=0), len(self._rows)
        if cut := self._batches.cut:  # As in training, a slice is cut from the collated batch.
            collated = items(range(count))
        gradients: Tensors = {}
        taken, losses, weights = {}, [], []
        with dry_run(slice_runner, self._state):
            for index, part in enumerate(parts):
                self._state.restore()
                for layer in self._switched_off:
                    layer.training = False
                seed_all(seed, precision.device)
                batch = precision.prepare(self._batches.encoded(cut(collated, part, count) if cut else items(part)))
                measure, found = slice_runner.differentiate(batch, self._work.index_in_epoch, len(part), 1.0)
                add_tensors(gradients, found)
                losses.append(float(measure.loss.detach()))
                weights.append(float(measure.weight))
                taken[index] = slice_runner.buffers.take()
                slice_runner.mutations.take(0)
            (changes,) = slice_runner.buffers.start_reading(taken, list(map(len, parts)), [(0, len(parts))])().values()
            buffers = slice_runner.buffers.means(*changes, len(self._rows))
        total = 1 if slice_runner.learner.summed else sum(weights) or 1
        means = [loss / weight for loss, weight in zip(losses, weights, strict=True) if weight]
        return Outcome(sum(losses) / total, {name: one.div_(total) for name, one in gradients.items()}, buffers, means)

    def _agree(self, ours: Outcome, theirs: Outcome) -> bool:
        tolerance = TOLERANCES.get(self._slice_runner.precision.name, HALF_PRECISION_TOLERANCE)
        return not _distance(ours.gradients, theirs.gradients) > tolerance  # A NaN is reported by the step itself.

    def _cause(self, whole: float, sliced: Outcome) -> str:
        if math.isclose(whole, sum(sliced.slice_losses), rel_tol=0.2):
            return SUM
        return OTHER_MEAN if min(sliced.slice_losses) <= whole <= max(sliced.slice_losses) else COUPLED


def _distance(ours: Tensors, theirs: Tensors) -> float:
    """The norm of the difference between two sets of tensors, relative to the norm of `ours`."""
    zero = torch.zeros(())
    gaps = [float((ours.get(name, zero) - theirs.get(name, zero)).norm()) for name in {**ours, **theirs}]
    return math.hypot(*gaps) / (math.hypot(*(float(value.norm()) for value in ours.values())) or 1)


def _differing(ours: Tensors, theirs: Tensors) -> list[str]:
    return [
        name
        for name in {**ours, **theirs}
        if name not in ours
        or name not in theirs
        or not torch.allclose(ours[name].double(), theirs[name].double(), rtol=1e-2, atol=1e-6, equal_nan=True)
    ]
