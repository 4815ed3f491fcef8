"""Which step and epoch a batch belongs to, where a step may accumulate the gradients of several batches."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

UNENDING = 2**62


class StepPosition(NamedTuple):
    step: int
    """From 1."""
    epoch: int
    batch_idx: int
    accumulation: int
    """What its loss is divided by."""
    begins_step: bool
    ends_step: bool
    learns: bool = True
    """False where the batch only renews BatchNorm's statistics."""


class AccumulationSchedule:
    """Maps batches to steps. `accumulation` maps an epoch to the batches per step from then on.

    No step crosses the end of an epoch.
    """

    def __init__(self, batches_per_epoch: int, accumulation: Mapping[int, int]) -> None:
        self.batches_per_epoch, self.accumulation = batches_per_epoch, {0: 1, **accumulation}

    @property
    def accumulates(self) -> bool:
        return max(self.accumulation.values()) > 1

    def steps_in(self, epochs: int) -> int:
        """The number of steps in the first `epochs` epochs."""
        return sum((min(stop, epochs) - start) * steps for start, stop, _, steps in self._stretches() if start < epochs)

    def batches_in(self, steps: int) -> int:
        """The number of batches in the first `steps` steps."""
        for start, stop, size, each in self._stretches():
            if steps < (stop - start) * each:
                return (start + steps // each) * self.batches_per_epoch + steps % each * size
            steps -= (stop - start) * each
        raise AssertionError

    def epoch_of(self, step: int) -> int:
        return self.batches_in(max(0, step - 1)) // self.batches_per_epoch

    def place(self, number: int) -> StepPosition:
        epoch, index = divmod(number, self.batches_per_epoch)
        if len(self.accumulation) == 1 == self.accumulation[0]:
            return StepPosition(number + 1, epoch, index, 1, True, True)
        size = self.accumulation[max(start for start in self.accumulation if start <= epoch)]
        ends = (index + 1) % size == 0 or index + 1 == self.batches_per_epoch
        return StepPosition(self.steps_in(epoch) + index // size + 1, epoch, index, size, index % size == 0, ends)

    def _stretches(self) -> Iterator[tuple[int, int, int, int]]:
        """For each range of epochs: its start, its stop, the batches per step and the steps per epoch."""
        for start, stop in pairwise([*sorted(self.accumulation), UNENDING]):
            yield start, stop, self.accumulation[start], -(-self.batches_per_epoch // self.accumulation[start])
