"""Hashes of what a training process reads and computes, for the verify command."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from runner.contracts import Measure
from runner.engine.data.splits import Data
from runner.engine.device.digests import digest
from runner.engine.step.buffers import Buffers
from runner.engine.step.learner import Learner
from runner.runtime.process import Process


class Tracer:
    """Sends each hash at once, so that a run which fails still shows how far it agreed."""

    def __init__(self, process: Process, learner: Learner, data: Data) -> None:
        self._process, self._model, self._buffers = process, learner.model, Buffers(learner.module)
        self._place = (0, 0)
        self._names = [name.removeprefix("model.") for name, _ in learner.module.named_parameters()]
        self._gradients: dict[str, str] = {}
        self._send("split", 0, None, {name: split.hash for name, split in data.splits.items()})
        process.share(f"{process.member} traces", True)

    def begin(self, whole: Callable[[Any], Any]) -> None:
        """Wait for all processes, then hash the initial weights. A server would not wait for a slow worker."""
        for member in self._process.assignment.members:
            self._process.shared(f"{member} traces", f"waiting for {member}")
        self.weights(0, whole)

    def weights(self, step: int, whole: Callable[[Any], Any]) -> None:
        stored = {name: digest(whole(value)) for name, value in self._model.state_dict().items()}
        self._send("weights", step, None, stored | _hashes(_named(self._buffers.current())))

    def begin_slice(self, step: int, index: int, batch: Any) -> None:
        """Hash the slice's batch, before the forward pass can change it in place."""
        self._place = step, index
        is_pair = isinstance(batch, list | tuple) and len(batch) == 2
        parts = {"input": batch[0], "target": batch[1]} if is_pair else {"batch": batch}
        self._send("batch", step, index, _hashes(parts))

    def gradient(self, name: str, gradient: Tensor) -> None:
        """Hash a gradient that will be freed before the slice ends."""
        self._gradients |= _hashes(_named({name: gradient}))

    def end_slice(self, measure: Measure, gradients: Mapping[str, Tensor], buffers: Mapping[str, Tensor]) -> None:
        self._send("loss", *self._place, _hashes({"loss": measure.loss, "loss's weight": measure.weight}))
        self._send("buffers", *self._place, _hashes(_named(buffers)))
        found, self._gradients = self._gradients | _hashes(_named(gradients)), {}
        self._send("gradients", *self._place, {name: found[name] for name in self._names if name in found})

    def _send(self, stage: str, step: int, index: int | None, hashes: Mapping[str, str]) -> None:
        member = str(self._process.member)
        self._process.find("trace", stage=stage, step=step, slice=index, member=member, hashes=list(hashes.items()))


def _hashes(values: Mapping[str, Any]) -> dict[str, str]:
    return {name: digest(value) for name, value in values.items()}


def _named(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename the tensors as they are named in the user's model."""
    return {name.removeprefix("model."): value for name, value in tensors.items()}
