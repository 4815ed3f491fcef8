"""Server 0's workers: who is there, what each is doing, and how fast it has been."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from statistics import median

from runner.comm import Channel, Message
from runner.contracts import Member
from runner.engine import Process

from ..link import listen, packed

# An order is overdue after this many times its expected duration, plus a margin for scheduling noise.
OVERDUE_FACTOR = 2.0
MARGIN_SECONDS = 0.02
UNKNOWN_SECONDS = 1.0


@dataclass
class Order:
    """A work order: consecutive slices of one batch or one split, given to one worker."""

    id: int
    kind: str
    """"train", "audit", or the split to evaluate."""
    held: range
    issued: float
    details: Message
    cancelled: bool = False


@dataclass(eq=False)
class WorkerHandle:
    """One connected worker. Its own threads do the sending and receiving, so a frozen one blocks nobody."""

    rank: int
    outbox: queue.SimpleQueue[bytes | None] = field(default_factory=queue.SimpleQueue)
    order: Order | None = None
    snapshot: int | None = None
    """The serial number of the last weights that it was sent."""
    seconds_per_slice: dict[str, float] = field(default_factory=dict)
    answered: float = 0.0
    """When it last answered."""


class Pool:
    def __init__(self, process: Process, weights_for: Callable[[WorkerHandle], bytes]) -> None:
        self.process, self._weights_for = process, weights_for
        self.workers: list[WorkerHandle] = []
        self._events: queue.SimpleQueue[tuple[WorkerHandle, Message]] = queue.SimpleQueue()
        self._ids = count()
        self._checked_at = 0.0
        """When `on_schedule` last looked. An order that was overdue by then need not wake us again."""
        listen(process, self._serve)

    @property
    def idle(self) -> list[WorkerHandle]:
        return [worker for worker in self.workers if worker.order is None]

    @property
    def busy(self) -> list[tuple[WorkerHandle, Order]]:
        """The workers whose answers are still wanted, each with its order."""
        return [(worker, worker.order) for worker in self.workers if worker.order and not worker.order.cancelled]

    @property
    def orders(self) -> list[Order]:
        return [order for _, order in self.busy]

    def give(self, worker: WorkerHandle, kind: str, held: range, **details: object) -> None:
        worker.order = order = Order(next(self._ids), kind, held, time.monotonic(), details)
        message = {"op": "order", "id": order.id, "kind": kind, "held": [held.start, held.stop], **details}
        if weights := self._weights_for(worker):
            worker.outbox.put(weights)
        worker.outbox.put(packed(message))

    def cancel(self, unwanted: Callable[[Order], bool]) -> None:
        """Cancel orders. A worker stops between two slices, and is then idle."""
        for worker, order in self.busy:
            if unwanted(order):
                order.cancelled = True
                worker.outbox.put(packed({"op": "cancel"}))

    def pace(self, worker: WorkerHandle, kind: str) -> float:
        """A worker's seconds per slice. One that has not been timed yet gets the median of the others."""
        if kind in worker.seconds_per_slice:
            return worker.seconds_per_slice[kind]
        known = [other.seconds_per_slice[kind] for other in self.workers if kind in other.seconds_per_slice]
        return median(known) if known else UNKNOWN_SECONDS

    def _due(self, worker: WorkerHandle, order: Order) -> float:
        return order.issued + OVERDUE_FACTOR * len(order.held) * self.pace(worker, order.kind) + MARGIN_SECONDS

    def on_schedule(self) -> list[Order]:
        """The orders that are on time, and so need not be given to another worker."""
        now = self._checked_at = time.monotonic()
        return [
            order
            for worker, order in self.busy
            if self._due(worker, order) > now and not self._is_outpaced(worker, order, now)
        ]

    def _is_outpaced(self, worker: WorkerHandle, order: Order, now: float) -> bool:
        """Whether an idle worker would finish the order much sooner, as when a slow worker was given a large one."""
        remaining = order.issued + len(order.held) * self.pace(worker, order.kind) - now
        return any(
            OVERDUE_FACTOR * len(order.held) * self.pace(other, order.kind) + MARGIN_SECONDS < remaining
            for other in self.idle
        )

    def wait(self) -> tuple[Order, Message] | None:
        """Wait for an answer, which is returned, for a worker to come or go, or for an order to become overdue."""
        timeout = None
        if self.idle:
            dues = [self._due(worker, order) for worker, order in self.busy]
            timeout = min((max(due - time.monotonic(), 0.0) for due in dues if due > self._checked_at), default=None)
        try:
            with self.process.waiting("waiting for the workers"):
                worker, message = self._events.get(timeout=timeout)
        except queue.Empty:
            return None
        if message["op"] == "joined":
            self.workers = sorted([*self.workers, worker], key=lambda one: one.rank)
        elif message["op"] == "left":
            self.workers.remove(worker)
        else:
            return self._finish_order(worker, message)
        return None

    def has_events(self) -> bool:
        return not self._events.empty()

    def _finish_order(self, worker: WorkerHandle, message: Message) -> tuple[Order, Message] | None:
        order, worker.order, worker.answered = worker.order, None, message["arrived"]
        assert order and order.id == message["id"]
        if message["slices"]:
            seconds = (message["arrived"] - order.issued) / message["slices"]
            worker.seconds_per_slice[order.kind] = (seconds + worker.seconds_per_slice.get(order.kind, seconds)) / 2
        return None if order.cancelled or message["op"] != "answer" else (order, message)

    def _serve(self, link: Channel, peer: Member) -> None:
        worker = WorkerHandle(peer.rank)

        def send() -> None:
            with suppress(OSError):
                for message in iter(worker.outbox.get, None):
                    link.send_tensors(message)

        threading.Thread(target=send, daemon=True).start()
        self._events.put((worker, {"op": "joined"}))
        try:
            while True:
                message = link.receive_tensors()
                self._events.put((worker, {**message, "arrived": time.monotonic()}))
        finally:
            worker.outbox.put(None)
            self._events.put((worker, {"op": "left"}))
