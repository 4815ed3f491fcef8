"""Plans that follow a user's sampler or stream, and plans that are made from another."""

from collections.abc import Callable, Sequence

import numpy as np

from runner.engine.device.digests import digest
from runner.engine.device.randomness import own_randomness, seed_all
from runner.errors import InputError, RunError
from runner.plan import EvaluationPlan, Plan, Rows
from runner.seeds import Purpose, derive

# Beyond the first epoch and the last two. An asynchronous worker may ask for a batch that is several steps old.
MOST_KEPT_ROWS = 2**22


class FirstBatches:
    """Ends each epoch after `count` batches: for drop_last=True, and for trainer.limit_train_batches."""

    def __init__(self, plan: Plan, count: int, size: int, name: str) -> None:
        self._plan, self.steps_per_epoch = plan, count
        self.name, self.rows_per_epoch = f"{plan.name}, {name}", min(count * size, plan.rows_per_epoch)
        self.smallest_slice = min(len(rows) for rows in (*plan.slices(0), *plan.slices(count - 1)) if len(rows))

    def slices(self, number: int) -> Sequence[Rows]:
        epoch, index = divmod(number, self.steps_per_epoch)
        return self._plan.slices(epoch * self._plan.steps_per_epoch + index)


class EqualSlices:
    """For steps that gather. Their tensors must have one shape, and they find a slice's rows by its number."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self.name = plan, f"{plan.name}, in equal slices"
        self.steps_per_epoch, self.rows_per_epoch = plan.steps_per_epoch, plan.rows_per_epoch
        self.smallest_slice = min(len(self.slices(number)[0]) for number in (0, plan.steps_per_epoch - 1))

    def slices(self, number: int) -> Sequence[Rows]:
        planned = self._plan.slices(number)
        rows = np.concatenate(planned)
        return np.split(rows, next(count for count in range(len(planned), 0, -1) if len(rows) % count == 0))


class Sampled:
    """Each process draws every epoch's batches in turn, under the plan's seed.

    So a sampler that keeps a generator or a counter of its own gives one order on any layout, and after a resume.
    """

    def __init__(
        self, name: str, draw: Callable[[int], list[Rows]], cut: Callable[[Rows], Sequence[Rows]], seed: int
    ) -> None:
        self.name, self._draw, self._cut, self._seed = name, draw, cut, seed
        self._epochs: dict[int, list[Rows]] = {}
        first = self._batches(0)
        if not first:
            raise InputError("train_dataloader gives no batch. Check its sampler, its batch size and drop_last.")
        self.steps_per_epoch, self.rows_per_epoch = len(first), sum(map(len, first))
        self.smallest_slice = min(len(cut(rows)[-1]) for rows in {len(rows): rows for rows in first}.values())
        self.hash = digest([digest(rows) for rows in first])

    def slices(self, number: int) -> Sequence[Rows]:
        epoch, index = divmod(number, self.steps_per_epoch)
        if len(batches := self._batches(epoch)) != self.steps_per_epoch:
            raise RunError(
                f"train_dataloader's sampler gives {len(batches)} batches in epoch {epoch}, and gave "
                f"{self.steps_per_epoch} in the first.\nHave it give the same number in every epoch."
            )
        return self._cut(batches[index])

    def _batches(self, epoch: int) -> list[Rows]:
        while (due := next(reversed(self._epochs), -1) + 1) <= epoch:
            with own_randomness():
                seed_all(derive(self._seed, Purpose.ORDER, due))
                self._epochs[due] = self._draw(due)
            if len(self._epochs) > 3 and len(self._epochs) * self.rows_per_epoch > MOST_KEPT_ROWS:
                del self._epochs[list(self._epochs)[1]]
        return self._epochs[epoch]


class UnevenEvaluation(EvaluationPlan):
    """Every row once, in order, in slices of these sizes."""

    def __init__(self, sizes: Sequence[int], limit: int | None) -> None:
        self._starts = np.cumsum([0, *sizes[:limit]])
        self.total, self.count = int(self._starts[-1]), len(self._starts) - 1

    def rows(self, index: int) -> Rows:
        return np.arange(self._starts[index], self._starts[index + 1])


class Streamed:
    """A stream's rows are numbered through all epochs, since each epoch reads it anew."""

    def __init__(self, in_order: Plan) -> None:
        self._plan, self.name = in_order, "stream"
        self.steps_per_epoch, self.rows_per_epoch = in_order.steps_per_epoch, in_order.rows_per_epoch
        self.smallest_slice = in_order.smallest_slice

    def slices(self, number: int) -> Sequence[Rows]:
        epoch, index = divmod(number, self.steps_per_epoch)
        return [rows + epoch * self.rows_per_epoch for rows in self._plan.slices(index)]
