"""Server 0's view of tensors that are spread over several servers."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from pytorch_lightning.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint, Timer
from torch import Tensor
from torch.optim import Optimizer

from runner import tree
from runner.comm import Channel, Message
from runner.contracts import Member
from runner.engine import Experiment, Gradients

from ..link import connect
from . import snapshots
from .scheduling import Piece
from .shard import cloned
from .shares import by_size

# These touch neither weights nor gradients, other than through a checkpoint.
HARMLESS_CALLBACKS = (EarlyStopping, LearningRateMonitor, ModelCheckpoint, Timer)


class SpreadGradients(Gradients):
    """Applies each gradient operation on every server. Calls are batched until one needs an answer."""

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment.slice_runner.parameters)
        self._experiment, self._process = experiment, experiment.process
        self._links: dict[int, Channel] = {}
        self._calls: list[Sequence[Any]] = []
        self._fetched = True

    def spread(self, optimizer: Optimizer, servers: int, version: int) -> dict[str, int]:
        """Hand out tensors and their optimizer state. Returns the server of each that is no longer ours."""
        if servers == 1 or not self._can_spread(optimizer):
            return {}
        names = {parameter: name for name, parameter in self.parameters.items()}
        groups = [[names[weight] for weight in group["params"]] for group in optimizer.param_groups]
        self._order = [name for group in groups for name in group]
        # A tensor would arrive with other strides, on which a fused optimizer's bits depend.
        weights = ((name, self.parameters[name]) for name in self._order)
        sizes = {name: weight.nbytes for name, weight in weights if weight.requires_grad and weight.is_contiguous()}
        owners = {name: server for name, server in by_size(sizes, servers).items() if server}
        for server in sorted(set(owners.values())):
            ours = {name: self.parameters[name] for name in owners if owners[name] == server}
            members = [
                {**settings, "params": [name for name in group if name in ours]}
                for settings, group in zip(_settings(optimizer), groups, strict=True)
            ]
            states = {name: optimizer.state.pop(weight) for name, weight in ours.items() if weight in optimizer.state}
            self._links[server] = connect(self._process, Member("server", server))
            self._send(server, [("adopt", ours, type(optimizer).__name__, members, states, version)], answer=False)
        return owners

    def sum(self, pieces: Mapping[tree.Span, Piece], count: int, awaited: Sequence[int]) -> None:
        self._calls = [("sum", [(piece.order, *span) for span, piece in pieces.items()], count, awaited)]

    def multiply(self, factor: float | Tensor) -> None:
        self._calls.append(("multiply", factor))
        super().multiply(factor)

    def drop(self) -> None:
        self._calls.append(("drop",))
        super().drop()

    def norms(self) -> dict[str, float]:
        self._flush(("norms",), answer=True)
        return super().norms() | self._answers()

    def _holds_all(self) -> bool:
        return not self._links

    def step(self, optimizer: Optimizer, version: int) -> None:
        self._flush(("step", _settings(optimizer) if self._links else [], version), answer=False)
        self._fetched = not self._links

    def fetch_weights(self) -> None:
        if not self._fetched:
            self._flush(("weights",), answer=True)
            snapshots.load(self._experiment, self._answers())
            self._fetched = True

    def optimizer_states(self) -> dict[int, Message]:
        """The other servers' entries of the optimizer's state_dict."""
        self._flush(("states",), answer=True)
        return {self._order.index(name): cloned(entry) for name, entry in self._answers().items()}

    def _can_spread(self, optimizer: Optimizer) -> bool:
        kind = type(optimizer)
        reasons = [
            f"the callback {type(callback).__name__} may use weights or gradients"
            for callback in self._experiment.callbacks
            if type(callback) not in HARMLESS_CALLBACKS
        ]
        if self._experiment.learner.has_hooks:
            reasons.append(f"the hooks of {type(self._experiment.module).__name__} may use weights or gradients")
        if self._experiment.accumulation_schedule.accumulates:
            reasons.append("a step accumulates several batches")
        if self._experiment.config["trainer"]["gradient_clip_algorithm"] == "value":
            reasons.append("gradients are clipped by value")
        if self._experiment.slice_runner.mutations.names:
            reasons.append("the step writes to parameters")
        if getattr(torch.optim, kind.__name__, None) is not kind or kind in (torch.optim.LBFGS, torch.optim.SparseAdam):
            reasons.append(f"the optimizer {kind.__name__} must see all tensors in one process")
        if reasons:
            self._process.note(f"Server 0 keeps every tensor and the other servers idle, because {reasons[0]}.")
        return not reasons

    def _flush(self, call: Sequence[Any], answer: bool) -> None:
        calls, self._calls = [*self._calls, call], []
        for server in self._links:
            self._send(server, calls, answer)

    def _send(self, server: int, calls: Sequence[Sequence[Any]], answer: bool) -> None:
        with self._process.waiting(f"waiting for server {server}"):
            self._links[server].send_tensors({"calls": calls, "answer": answer, "step": self._process.step})

    def _answers(self) -> Message:
        merged: Message = {}
        for server, link in self._links.items():
            with self._process.waiting(f"waiting for server {server}"):
                merged |= link.receive_tensors()["result"]
        return merged


def _settings(optimizer: Optimizer) -> list[Message]:
    return [
        {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for group in optimizer.param_groups
    ]
