"""One shape of slice, captured on one stream."""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from lightning_utilities import apply_to_collection
from torch import Tensor

from runner.engine.device.capture import Capture, Guard, Uncapturable, UnknownIndex
from runner.engine.device.transfer import ask_host, clones, copy_all, host_values, remember_original
from runner.engine.graphs.cuda import Stream
from runner.engine.step.slice_runner import Pass, SliceRunner, Tensors


class Batch:
    """A slice's rows on the device. Batches with the same `shape` differ only in the values of their `tensors`."""

    def __init__(self, content: Any, rows: int) -> None:
        self.content, self.rows = content, rows
        self.tensors: list[Tensor] = []
        self.shape = rows, self._describe(content)

    def copy(self) -> "Batch":
        copies = dict(zip(map(id, self.tensors), clones(self.tensors), strict=True))
        for tensor in self.tensors:
            remember_original(copies[id(tensor)], partial(host_values, tensor))
        return Batch(apply_to_collection(self.content, Tensor, lambda tensor: copies[id(tensor)]), self.rows)

    def passes(self, guards: Sequence[Guard]) -> bool:
        return all(ask_host(self.tensors[guard.position], guard.question) == guard.answer for guard in guards)

    def _describe(self, value: Any) -> Any:
        if type(value) is Tensor and not value.is_sparse and not value.requires_grad:
            self.tensors.append(value)
            return value.shape, value.stride(), value.dtype
        if isinstance(value, list | tuple):
            return type(value), *map(self._describe, value)
        if isinstance(value, Mapping) or dataclasses.is_dataclass(value):
            items = value.items() if isinstance(value, Mapping) else vars(value).items()
            return type(value), *((key, self._describe(item)) for key, item in items)
        if value is None or type(value) in (bool, int, float):
            return value
        raise Uncapturable(f"a batch holds a {type(value).__name__}, and a graph reads only tensors")


class Lane:
    """A stream with one graph per batch shape. All its graphs write their gradients to the same tensors."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.graphs: dict[Hashable, list[Graph]] = defaultdict(list)
        self.gradients: Tensors = {}

    @property
    def count(self) -> int:
        return sum(map(len, self.graphs.values()))

    def graph_for(self, batch: Batch) -> "Graph | None":
        return next((graph for graph in self.graphs.get(batch.shape, ()) if batch.passes(graph.guards)), None)


class Graph:
    def __init__(self, slice_runner: SliceRunner, lane: Lane, batch: Batch, multiplier: Tensor) -> None:
        self._lane, self.inputs, self.number = lane, batch.copy(), lane.count

        def compute() -> Pass:
            result = capturable_pass(slice_runner, self.inputs, multiplier, capture)
            known = [name for name in result.gradients if name in lane.gradients]
            copy_all([lane.gradients[name] for name in known], [result.gradients[name] for name in known])
            gradients = {name: lane.gradients.setdefault(name, value) for name, value in result.gradients.items()}
            return result._replace(gradients=gradients)

        capture = Capture(self.inputs.tensors)
        self._graph, self._result = lane.stream.capture(compute)
        self.guards = capture.guards

    def replay(self, seed: int) -> None:
        """Replay on the values that are now in `inputs`."""
        self._lane.stream.replay(self._graph, seed)

    def result(self) -> Pass:
        """The result of the last replay. The next replay on this lane overwrites its tensors."""
        self._lane.stream.join()
        return self._result


def capturable_pass(slice_runner: SliceRunner, batch: Batch, multiplier: Tensor, capture: Capture) -> Pass:
    """Run a slice on private buffers, raising `Uncapturable` for anything that a graph cannot replay."""
    index: Any = UnknownIndex()
    try:
        with capture.active(), slice_runner.buffers.private() as buffers:
            measure, gradients = slice_runner.differentiate(batch.content, index, batch.rows, multiplier)
            return Pass(measure.detached(), gradients, buffers.take(), {})
    finally:
        slice_runner.clear_gradients()
