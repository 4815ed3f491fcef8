"""Server 0, which runs the Lightning Trainer and has the workers compute its slices."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from torch.optim import Optimizer

from runner import tree
from runner.comm import Message
from runner.engine import Contribution, Experiment, Scores, SlicedStrategy, Work

from .pool import Order, Pool
from .scheduling import Piece, collect
from .snapshots import Snapshots
from .spread import SpreadGradients


class Server(SlicedStrategy):
    """What both modes share. They differ in `combine`: which gradients make a step."""

    gradients: SpreadGradients

    def __init__(self, experiment: Experiment, servers: int) -> None:
        super().__init__(experiment)
        self.gradients = SpreadGradients(experiment)
        self.snapshots = Snapshots(experiment)
        self.pool = Pool(self.process, self.snapshots.for_worker)
        self.servers = servers
        self.version = 0
        """Updates made since this process started."""

    def stream(self, numbers: Sequence[int]) -> Iterator[Work]:
        return map(self.experiment.batches.work, numbers)

    def contribute(self, work: Work) -> Mapping[tree.Span, Contribution]:
        """Compute nothing, but audit one slice at the start, and whenever the server's hooks could hide state."""
        if not self.version or self.experiment.has_hooks:
            with self.slice_runner.auditing(work, range(0)):
                pass
        if not self.version and not self.snapshots.owners:
            self.snapshots.owners = self.gradients.spread(self.optimizers[0], self.servers, self.version)
        return {}

    def order_details(self, **more: Any) -> Message:
        return {"step": self.process.step, "version": self.version, "scale": self.experiment.precision.scale, **more}

    def add_up(self, work: Work, pieces: Mapping[tree.Span, Piece], awaited: Sequence[int]) -> Contribution:
        """Sum the pieces here and on the other servers, which keep what the `awaited` orders have pushed."""
        count = len(work.slices)
        parts = {(index, index + 1): Contribution() for index in range(count)}  # Those that stay were dropped.
        parts |= {span: Contribution.from_plain(piece.content) for span, piece in pieces.items()}
        total = tree.finish(parts, count, Contribution.add)
        self.gradients.sum(pieces, count, awaited)
        self.snapshots.changed.update(total.buffers, total.written)
        self.flags = self.local_flags()
        return total

    def after_update(self, optimizer: Optimizer) -> None:
        self.version += 1
        self.gradients.step(optimizer, self.version)

    def scores(self, split: str) -> Mapping[tree.Span, Scores]:
        self.snapshots.expire()
        count = self.experiment.evaluator.plans[split].count
        pieces = collect(self.pool, split, count, self.order_details(), other=self.queue_gradient)
        return {span: Scores.from_plain(piece.content) for span, piece in pieces.items()}

    def check_graphs(self) -> None:
        """Have one worker audit its CUDA graphs. All run the same code, so one is enough."""
        if self.pool.workers and self.experiment.slice_runner.executor.uses_graphs:
            self.snapshots.expire()
            collect(self.pool, "audit", 1, self.order_details(), other=self.queue_gradient)

    def queue_gradient(self, order: Order, answer: Message) -> None:
        """Take a gradient that arrives during an evaluation."""

    def fetch_weights(self) -> None:
        self.gradients.fetch_weights()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self.fetch_weights()
        return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        whole: dict[str, Any] = super().optimizer_state(optimizer)
        return {**whole, "state": dict(sorted({**whole["state"], **self.gradients.optimizer_states()}.items()))}

    def worker_shares(self) -> dict[int, float]:
        rows = self.recorder.replica_rows
        return {rank: rows[rank] / max(1, rows.total()) for rank in range(self.experiment.batching.replicas)}

    def logged_now(self) -> dict[str, float]:
        return {f"worker/{rank}/share": share for rank, share in self.worker_shares().items()}

    def summary(self) -> dict[str, Any]:
        return {"worker_shares": self.worker_shares()}


class SyncServer(Server):
    """Each step waits for all slices of its batch, or for the first `aggregate` of them."""

    def __init__(self, experiment: Experiment, servers: int, aggregate: int | None) -> None:
        super().__init__(experiment, servers)
        self.aggregate = aggregate

    def combine(self, work: Work, ours: Mapping[tree.Span, Contribution]) -> tuple[Work, Contribution]:
        self.snapshots.expire()
        following = work.number + 1 if work.number + 1 < self.experiment.total_batches else None
        count = len(work.slices)
        enough = min(self.aggregate, count) if self.aggregate else None
        details = self.order_details(number=work.number, next=None if enough else following)
        total = self.add_up(work, collect(self.pool, "train", count, details, enough), awaited=())
        if self.aggregate:
            self.recorder.totals["dropped_rows"] += work.rows - sum(report.rows for report in total.reports)
        return work, total


class AsyncServer(Server):
    """Each step applies the first whole-batch gradient to arrive. An epoch ends when all its batches are applied."""

    def __init__(self, experiment: Experiment, servers: int, bound: int | None) -> None:
        super().__init__(experiment, servers)
        self.bound = bound
        self._arrived: deque[tuple[Order, Message]] = deque()
        """Gradients that came during an evaluation."""
        self._pending: dict[int, set[int]] = {}
        """This epoch's batches that are not yet applied, each with the workers that were too slow for it."""
        if experiment.config["trainer"]["loader_workers"]:
            self.process.note(
                "trainer.loader_workers has no effect here: an asynchronous worker's next batch is not known."
            )

    def stream(self, numbers: Sequence[int]) -> Iterator[Work]:
        self._upcoming = iter(numbers)
        return super().stream(numbers)

    def combine(self, work: Work, ours: Mapping[tree.Span, Contribution]) -> tuple[Work, Contribution]:
        self.snapshots.expire()
        if not self._pending:
            steps = self.experiment.plan.steps_per_epoch
            left_in_epoch = steps - (self.process.step - 1) % steps
            self._pending = {number: set() for number in islice(self._upcoming, left_in_epoch)}
        order, answer = self._next_gradient()
        work = self.experiment.batches.work(order.details["number"])
        del self._pending[work.number]
        staleness = self.recorder.step_values["staleness"] = self.version - order.details["version"]
        totals = self.recorder.totals
        totals["summed_staleness"] += staleness
        totals["largest_staleness"] = max(totals["largest_staleness"], staleness)
        awaited = [other.id for other in (*self.pool.orders, *(other for other, _ in self._arrived))]
        return work, self.add_up(work, {(0, len(work.slices)): Piece(order.id, answer["parts"][0])}, awaited)

    def queue_gradient(self, order: Order, answer: Message) -> None:
        self._arrived.append((order, answer))

    def summary(self) -> dict[str, Any]:
        return {
            **super().summary(),
            "mean_staleness": self.recorder.totals["summed_staleness"] / max(1, self.process.step),
        }

    def _next_gradient(self) -> tuple[Order, Message]:
        while True:
            for worker, order in self.pool.busy:
                if order.kind == "train" and self._is_unusable(order):
                    self._pending.get(order.details["number"], set()).add(worker.rank)
            self.pool.cancel(lambda order: order.kind == "train" and self._is_unusable(order))
            self._arrived = deque(pair for pair in self._arrived if not self._is_unusable(pair[0]))
            self._assign()
            if self._arrived:
                return self._arrived.popleft()
            if answer := self.pool.wait():
                # Applied before its worker is given more, so that a lone worker is never stale.
                return answer

    def _is_unusable(self, order: Order) -> bool:
        """Whether its gradient can no longer be applied."""
        too_old = self.bound is not None and self.version - order.details["version"] > self.bound
        rescaled = order.details["scale"] != self.experiment.precision.scale
        return too_old or rescaled or order.details["number"] not in self._pending

    def _assign(self) -> None:
        for worker in self.pool.idle:
            answered = {order.details["number"] for order, _ in self._arrived}
            taken = answered | {order.details["number"] for order in self.pool.orders}
            on_time = answered | {order.details["number"] for order in self.pool.on_schedule()}
            # A new batch; else one that this worker was too slow for; else one that another is late with.
            choices = (
                (number for number, slow in self._pending.items() if number not in taken and worker.rank not in slow),
                (number for number in self._pending if number not in taken),
                (number for number in self._pending if number not in on_time),
            )
            number = next((number for choice in choices for number in choice), None)
            if number is None:
                return
            count = len(self.experiment.plan.slices(number))
            self.pool.give(worker, "train", range(count), **self.order_details(number=number))
