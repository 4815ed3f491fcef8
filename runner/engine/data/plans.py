"""Plans that follow a user's sampler or stream, and plans that are made from another."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace

import numpy as np

from runner.engine.device.digests import digest
from runner.engine.device.randomness import own_randomness, seed_all
from runner.errors import InputError, RunError
from runner.plan import EvaluationPlan, Plan, Rows
from runner.seeds import Purpose, derive

# Beyond the first epoch and the last two. An asynchronous worker may ask for a batch that is several steps old.
MAX_KEPT_ROWS = 2**22


class FirstBatches:
    """Ends each epoch after `count` batches: for drop_last=True, and for trainer.limit_train_batches."""

    def __init__(self, plan: Plan, count: int, size: int, name: str) -> None:
        self._plan, self.steps_per_epoch = plan, count
        self.name, self.rows_per_epoch = f"{plan.name}, {name}", min(count * size, plan.rows_per_epoch)
        self.smallest_slice = min(len(rows) for rows in (*plan.slices(0), *plan.slices(count - 1)) if len(rows))

    def slices(self, number: int) -> Sequence[Rows]:
        epoch, index = divmod(number, self.steps_per_epoch)
        return self._plan.slices(epoch * self._plan.steps_per_epoch + index)


class Sampled:
    """A plan that follows the user's sampler. Each process draws every epoch in turn, under the plan's seed.

    So a sampler that keeps a generator or a counter of its own gives one order on any layout, and after a resume.
    `draw` takes the epoch, and whether to ask the user's own samplers rather than copies that no hook can reach.
    """

    def __init__(
        self, name: str, draw: Callable[[int, bool], list[Rows]], cut: Callable[[Rows], Sequence[Rows]], seed: int
    ) -> None:
        self.name, self._draw, self._cut, self._seed = name, draw, cut, seed
        self.present = SimpleNamespace(epoch=-1, rows=None, starts=None)
        """The last order that `begin_epoch` drew. It cannot be drawn again, so checkpoints carry it."""
        self._epochs: dict[int, list[Rows]] = {}
        first = self._batches(0)
        if not first:
            raise InputError("train_dataloader gives no batch. Check its sampler, its batch size and drop_last.")
        self.steps_per_epoch, self.rows_per_epoch = len(first), sum(map(len, first))
        self.smallest_slice = min(len(cut(rows)[-1]) for rows in {len(rows): rows for rows in first}.values())
        self.hash = digest([digest(rows) for rows in first])

    def slices(self, number: int) -> Sequence[Rows]:
        epoch, index = divmod(number, self.steps_per_epoch)
        if epoch == (present := self.present).epoch:
            return self._cut(present.rows[present.starts[index] : present.starts[index + 1]])
        batches = self._batches(epoch)
        if present.epoch < 0:  # Otherwise this is a guess, for reading ahead.
            self._check_count(batches, epoch)
        return self._cut(batches[index % len(batches)])

    def begin_epoch(self, epoch: int) -> None:
        """Draw an epoch from the samplers as hooks have left them. Rows that were prefetched may then be wrong."""
        for due in range(self.present.epoch + 1, epoch + 1):
            self._check_count(batches := self._drawn(due, True), due)
            vars(self.present).update(
                epoch=due, rows=np.concatenate(batches), starts=np.cumsum([0, *map(len, batches)])
            )

    def _check_count(self, batches: list[Rows], epoch: int) -> None:
        if len(batches) != self.steps_per_epoch:
            raise RunError(
                f"train_dataloader's sampler gives {len(batches)} batches in epoch {epoch}, and gave "
                f"{self.steps_per_epoch} at the start.\nHave it give the same number in every epoch."
            )

    def _drawn(self, epoch: int, is_live: bool) -> list[Rows]:
        with own_randomness():
            seed_all(derive(self._seed, Purpose.ORDER, epoch))
            return self._draw(epoch, is_live)

    def _batches(self, epoch: int) -> list[Rows]:
        while (due := next(reversed(self._epochs), -1) + 1) <= epoch:
            self._epochs[due] = self._drawn(due, False)
            if len(self._epochs) > 3 and len(self._epochs) * self.rows_per_epoch > MAX_KEPT_ROWS:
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
    """A plan for a stream. Rows are numbered across epochs, since each epoch reads the stream again."""

    def __init__(self, in_order: Plan) -> None:
        self._plan, self.name = in_order, "stream"
        self.steps_per_epoch, self.rows_per_epoch = in_order.steps_per_epoch, in_order.rows_per_epoch
        self.smallest_slice = in_order.smallest_slice

    def slices(self, number: int) -> Sequence[Rows]:
        epoch, index = divmod(number, self.steps_per_epoch)
        return [rows + epoch * self.rows_per_epoch for rows in self._plan.slices(index)]
