"""The model's state as it travels from server 0 to the workers."""

from collections.abc import Mapping

import torch
from torch import Tensor

from runner.comm import Message
from runner.engine import Experiment, to_device

from ..link import packed
from .pool import WorkerHandle


class Snapshots:
    """Serialises the state once for all workers. What cannot have changed is sent only to a new worker."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self.owners: dict[str, int] = {}
        """The server of each tensor that server 0 does not update itself."""
        self.changed: set[str] = set()
        self._serial = 0
        self._packed: dict[bool, bytes] = {}

    def expire(self) -> None:
        self._serial += 1
        self._packed = {}

    def for_worker(self, worker: WorkerHandle) -> bytes:
        if worker.snapshot == self._serial:
            return b""
        whole = worker.snapshot is None or self._experiment.has_hooks
        worker.snapshot = self._serial
        if whole not in self._packed:
            self._packed[whole] = packed(self._message(whole))
        return self._packed[whole]

    def _message(self, whole: bool) -> Message:
        parameters, buffers = self._experiment.slice_runner.parameters, self._experiment.slice_runner.buffers.current()
        tensors = {name: value for name, value in buffers.items() if whole or name in self.changed}
        tensors |= {
            name: value
            for name, value in parameters.items()
            if name not in self.owners and (whole or value.requires_grad or name in self.changed)
        }
        if not whole:
            return {"op": "weights", "tensors": tensors}
        # Without hooks this is sent once, and a worker that joined during an evaluation would stay in that mode.
        settings = self._experiment.state.capture() if self._experiment.has_hooks else None
        return {"op": "weights", "tensors": tensors, "owners": self.owners, "settings": settings}


def apply(experiment: Experiment, message: Message) -> None:
    load(experiment, message["tensors"])
    if message.get("settings"):
        experiment.state.apply(message["settings"])


@torch.no_grad()
def load(experiment: Experiment, tensors: Mapping[str, Tensor]) -> None:
    ours = {**experiment.slice_runner.buffers.current(), **experiment.slice_runner.parameters}
    for name, value in tensors.items():
        if name in ours and ours[name].shape == value.shape:  # Any other is a cache that a step has resized.
            ours[name].copy_(to_device(value, ours[name].device))
