"""A worker: pull weights, compute, push. It knows only the servers."""

from collections.abc import Iterator
from typing import NoReturn

from runner.comm import Channel, Message
from runner.contracts import Member
from runner.engine import Contribution, Experiment, Work
from runner.plan import even_ranges

from ..link import connect
from . import snapshots


class Cancelled(Exception):
    """Server 0 no longer wants the order that is being computed."""


class Worker:
    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self.process = experiment, experiment.process
        self.leader = connect(self.process, Member("server", 0))
        self._shards: dict[int, Channel] = {}
        self._owners: dict[str, int] = {}
        self._version = -1
        self._slices = 0
        """Those begun of the present order, from which server 0 learns this worker's pace."""
        self._ahead: Work | None = None
        self._stream: Iterator[Work] | None = None
        experiment.slice_runner.tick = lambda: self._next_slice("computing a slice")
        experiment.slice_runner.sums_on_host = True
        experiment.evaluator.tick = self._next_slice

    def serve(self) -> NoReturn:
        while True:
            with self.process.waiting("waiting for server 0"):
                message = self.leader.receive_tensors()
            if message["op"] == "weights":
                self._take_weights(message)
            elif message["op"] == "order":
                self._execute(message)

    def _take_weights(self, message: Message) -> None:
        snapshots.apply(self.experiment, message)
        if "owners" in message:
            self._owners = message["owners"]
            for server in set(self._owners.values()) - self._shards.keys():
                self._shards[server] = connect(self.process, Member("server", server))

    def _execute(self, order: Message) -> None:
        self.process.at("taking an order", step=order["step"])
        self._slices, held = 0, range(*order["held"])
        self._pull(order["version"])
        try:
            compute = {"train": self._train, "audit": self._audit}.get(order["kind"], self._score)
            answer = {"op": "answer", "parts": compute(order, held)}
            self._slices = len(held)
        except Cancelled:
            answer = {"op": "cancelled"}
        with self.process.waiting("answering server 0"):
            self.leader.send_tensors({**answer, "id": order["id"], "slices": self._slices})
        if order.get("next") is not None:
            self._prefetch(order["next"], held)

    def _next_slice(self, phase: str) -> None:
        self.process.at(phase)
        if self.leader.has_message():  # A busy worker is sent nothing but a cancellation.
            raise Cancelled
        self._slices += 1

    def _pull(self, version: int) -> None:
        if version != self._version:
            for answer in self._ask_shards({server: {"op": "pull", "version": version} for server in self._shards}):
                snapshots.load(self.experiment, answer["tensors"])
            self._version = version

    def _train(self, order: Message, held: range) -> list[Message]:
        experiment = self.experiment
        experiment.precision.scale = order["scale"]
        work = self._work(order["number"])
        parts = experiment.slice_runner.contribute(work, held, self.process.member.rank)
        pushes: dict[int, Message] = {server: {"op": "push", "id": order["id"], "parts": []} for server in self._shards}
        for span, part in parts.items():
            for server, push in pushes.items():
                push["parts"].append([span, self._take_owned(part, server)])
        # Server 0 hears last, so whatever it counts has reached every other server.
        self._ask_shards(pushes)
        return [vars(part) for part in parts.values()]

    def _audit(self, order: Message, held: range) -> list[Message]:
        self.experiment.slice_runner.executor.audit()
        return [{}]

    def _take_owned(self, part: Contribution, server: int) -> Message:
        return {name: part.gradients.pop(name) for name in list(part.gradients) if self._owners.get(name) == server}

    def _score(self, order: Message, held: range) -> list[Message]:
        modes = {layer: layer.training for layer in self.experiment.module.modules()}
        if not self.experiment.has_hooks:  # Otherwise server 0's modes came with its weights.
            self.experiment.module.eval()
        try:
            return [vars(part) for part in self.experiment.evaluator.score(order["kind"], held).values()]
        finally:
            for layer, training in modes.items():
                layer.training = training

    def _ask_shards(self, messages: dict[int, Message]) -> list[Message]:
        if not messages:
            return []
        with self.process.waiting("waiting for the other servers"):
            for server, message in messages.items():
                self._shards[server].send_tensors(message)
            return [self._shards[server].receive_tensors() for server in messages]

    def _work(self, number: int) -> Work:
        return self._ahead if self._ahead and self._ahead.number == number else self.experiment.batches.work(number)

    def _prefetch(self, number: int, held: range) -> None:
        """Read our usual slices of the next batch while the server updates."""
        if self.experiment.batches.is_sequential or (self._ahead and self._ahead.number >= number):
            return
        self.process.at("fetching rows")
        experiment, workers = self.experiment, self.experiment.config["trainer"]["loader_workers"]
        if not workers:
            self._ahead = experiment.batches.work(number)
            with experiment.evaluator.watching():  # What reading changes is not a hook's doing.
                self._ahead.prefetch(index for index in held if index < len(self._ahead.slices))
            return
        if self._stream is None or not self._ahead or number - self._ahead.number > 2 * workers:
            replicas, rank = experiment.batching.replicas, self.process.member.rank
            numbers = range(number, experiment.total_batches)
            self._stream = experiment.batches.stream(numbers, lambda count: even_ranges(count, replicas)[rank], workers)
        self._ahead = next(work for work in self._stream if work.number >= number)
