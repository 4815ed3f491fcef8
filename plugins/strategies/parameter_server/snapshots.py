"""The model's state as it travels from server 0 to the workers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from runner.engine import Experiment

from .link import Message, packed
from .pool import Hand


class Snapshots:
    """Packs the state once for all workers. What cannot have changed is sent only to a newcomer."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self.owners: dict[str, int] = {}
        """The server of each tensor that server 0 does not update itself."""
        self.changed_buffers: set[str] = set()
        self._first_attributes = _attributes(experiment.module)
        self._touched: set[tuple[str, str]] = set()
        self._serial = 0
        self._packed: dict[bool, bytes] = {}

    def expire(self) -> None:
        self._serial += 1
        self._packed = {}

    def for_hand(self, hand: Hand) -> bytes:
        if hand.snapshot == self._serial:
            return b""
        whole = hand.snapshot is None or self._experiment.has_hooks
        hand.snapshot = self._serial
        if whole not in self._packed:
            self._packed[whole] = packed(self._message(whole))
        return self._packed[whole]

    def _message(self, whole: bool) -> Message:
        parameters, buffers = self._experiment.contributor.parameters, self._experiment.contributor.buffers.current()
        tensors = {name: value for name, value in buffers.items() if whole or name in self.changed_buffers}
        tensors |= {
            name: value
            for name, value in parameters.items()
            if name not in self.owners and (whole or value.requires_grad)
        }
        if not whole:
            return {"op": "weights", "tensors": tensors}
        # A callback may freeze a layer, put it in evaluation mode or change its dropout rate.
        # Without one this is sent once, and a worker that joined during an evaluation would stay in that mode.
        attributes = _attributes(self._experiment.module) if self._experiment.has_hooks else {}
        self._touched |= {
            place for place, value in attributes.items() if (place, value) not in self._first_attributes.items()
        }
        return {
            "op": "weights",
            "tensors": tensors,
            "owners": self.owners,
            "frozen": [name for name, value in parameters.items() if not value.requires_grad],
            "attributes": [[*place, attributes[place]] for place in self._touched if place in attributes],
        }


def apply(experiment: Experiment, message: Message) -> None:
    load(experiment, message["tensors"])
    if "frozen" in message:
        frozen = set(message["frozen"])
        for name, parameter in experiment.contributor.parameters.items():
            parameter.requires_grad_(name not in frozen)
        for owner, name, value in message["attributes"]:
            vars(experiment.module.get_submodule(owner))[name] = value


@torch.no_grad()
def load(experiment: Experiment, tensors: Mapping[str, Tensor]) -> None:
    ours = {**experiment.contributor.buffers.current(), **experiment.contributor.parameters}
    for name, value in tensors.items():
        ours[name].copy_(value)


def _attributes(module: nn.Module) -> dict[tuple[str, str], Any]:
    """The public attributes of every layer that are numbers, flags or text."""
    return {
        (owner, name): value
        for owner, layer in module.named_modules()
        for name, value in vars(layer).items()
        if not name.startswith("_") and (value is None or type(value) in (bool, int, float, str))
    }
