"""A server other than server 0: some whole tensors and their optimizer state, updated when server 0 says so."""

import queue
import threading
from typing import NoReturn

import torch
from torch import nn

from runner import tree
from runner.comm import Channel, Message
from runner.contracts import Member
from runner.engine import Experiment, Gradients, add_tensors

from ..link import listen, packed


def cloned(state: Message) -> Message:
    """Copy one parameter's optimizer state out of the memory of the message that brought it."""
    return {key: value.clone() if torch.is_tensor(value) else value for key, value in state.items()}


class Shard:
    def __init__(self, experiment: Experiment) -> None:
        self.process, self.device = experiment.process, experiment.device
        for parameter in experiment.slice_runner.parameters.values():
            parameter.data = parameter.new_empty(0)  # Server 0 hands us our part.
        self.parameters: dict[str, nn.Parameter] = {}
        self.gradients = Gradients(self.parameters)
        self._pushed: dict[int, dict[tree.Span, Message]] = {}
        """The gradients that workers have sent, by order and by node of the tree."""
        self._version, self._weights = -1, b""
        self._updated = threading.Condition()
        self._leader: queue.SimpleQueue[Channel] = queue.SimpleQueue()
        listen(self.process, self._serve_peer)

    def serve(self) -> NoReturn:
        """Each message from server 0 is a list of calls, and the last call's result is its answer."""
        with self.process.waiting("waiting for server 0"):
            leader = self._leader.get()
        while True:
            with self.process.waiting("waiting for server 0"):
                message = leader.receive_tensors()
            self.process.at("updating the weights", step=message["step"])
            results = [getattr(self, f"_do_{name}")(*arguments) for name, *arguments in message["calls"]]
            if message["answer"]:
                with self.process.waiting("answering server 0"):
                    leader.send_tensors({"result": results[-1]})

    def _serve_peer(self, link: Channel, peer: Member) -> None:
        if peer.role == "server":
            return self._leader.put(link)
        while True:
            message = link.receive_tensors()
            with self._updated:
                if message["op"] == "push":
                    self._pushed[message["id"]] = {tuple(span): tensors for span, tensors in message["parts"]}
                    answer: Message | bytes = {}
                else:
                    # Newer weights do no harm: in a synchronous run, that order is no longer wanted.
                    while self._version < message["version"]:
                        self._updated.wait()
                    answer = self._weights
            link.send_tensors(answer)

    def _publish(self, version: int) -> None:
        weights = packed({"tensors": self.parameters})
        with self._updated:
            self._version, self._weights = version, weights
            self._updated.notify_all()

    def _do_adopt(self, tensors: Message, optimizer: str, groups: list[Message], states: Message, version: int) -> None:
        self.parameters.update(
            {name: nn.Parameter(value.to(self.device, copy=True)) for name, value in tensors.items()}
        )
        self._names = [name for group in groups for name in group["params"]]
        self.optimizer = getattr(torch.optim, optimizer)(
            [{**group, "params": [self.parameters[name] for name in group["params"]]} for group in groups]
        )
        state = {self._names.index(name): cloned(entry) for name, entry in states.items()}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state})
        self._publish(version)

    def _do_sum(self, pieces: list[tuple[int, int, int]], count: int, awaited: list[int]) -> None:
        """Add the chosen (order, start, stop) pieces. Slices that none covers were dropped."""
        with self._updated:
            parts: dict[tree.Span, Message] = {(index, index + 1): {} for index in range(count)}
            parts |= {(start, stop): self._pushed[order][start, stop] for order, start, stop in pieces}
            newest = max(order for order, *_ in pieces)
            self._pushed = {order: sent for order, sent in self._pushed.items() if order in awaited or order > newest}
        self.gradients.assign(tree.finish(parts, count, add_tensors))

    def _do_multiply(self, factor: float | torch.Tensor) -> None:
        self.gradients.multiply(factor)

    def _do_drop(self) -> None:
        self.gradients.drop()

    def _do_norms(self) -> dict[str, float]:
        return self.gradients.norms()

    def _do_step(self, settings: list[Message], version: int) -> None:
        for group, values in zip(self.optimizer.param_groups, settings, strict=True):
            group.update(values)
        self.optimizer.step()
        self.gradients.drop()
        self._publish(version)

    def _do_weights(self) -> Message:
        return dict(self.parameters)

    def _do_states(self) -> Message:
        return {self._names[index]: entry for index, entry in self.optimizer.state_dict()["state"].items()}
