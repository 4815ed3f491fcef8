"""Moving tensors between the host and a device, with few copies and no needless wait."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from runner.engine.device.capture import Capture, Guard, prevent_capture
from runner.internals.torch import copy_each, version

T = TypeVar("T")

# Smaller tensors cross in one copy, since launching a copy costs more than moving them.
MAX_JOINED_BYTES = 2**20
ALIGNMENT_BYTES = 64

# For each tensor of a batch on a device: its version then, and a function that gives its values on the host.
_originals = WeakIdKeyDictionary()


def to_device(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """As `tensor.to`, without waiting for a GPU."""
    if not tensor.is_cpu or device.type == "cpu":
        moved = tensor.to(device, dtype)
        if moved is not tensor and not moved.is_cpu:
            remember_original(moved, lambda: host_values(tensor))
        return moved
    prevent_capture("the step copies a tensor from the host")
    # CUDA may finish its earlier work before it copies from pageable memory.
    pins = device.type == "cuda" and tensor.layout == torch.strided and tensor.is_contiguous()
    moved = (tensor.pin_memory() if pins else tensor).to(device, dtype, non_blocking=True)
    remember_original(moved, lambda: tensor)
    return moved


def remember_original(tensor: Tensor, values: Callable[[], Tensor]) -> None:
    _originals[tensor] = version(tensor), values


def on_host(tensor: Tensor) -> Tensor:
    """A read-only CPU copy of the tensor. For an unchanged tensor of a slice's batch, the GPU is not waited for.

    A step that calls this cannot be captured in a CUDA graph. One that calls `ask_host` can.
    """
    prevent_capture("the step reads its batch on the host")
    return host_values(tensor)


def ask_host(tensor: Tensor, question: Callable[[NDArray[Any]], T]) -> T:
    """Apply `question` to a batch tensor's values on the host. A CUDA graph is replayed only for the same answer."""
    answer = question(host_values(tensor).numpy(force=True))
    if capture := Capture.current:
        if id(tensor) not in capture.positions:
            prevent_capture("the step reads a tensor on the host")
        capture.guards.append(Guard(capture.positions[id(tensor)], question, answer))
    return answer


def host_values(tensor: Tensor) -> Tensor:
    if tensor.is_cpu:
        return tensor
    then, values = _originals.get(tensor, (None, None))
    return values().to(tensor.dtype) if then == version(tensor) else tensor.cpu()


class ResidentRows:
    """A data set's columns, cached on a device. A column that the host asks about is copied back once."""

    def __init__(self, columns: Sequence[Tensor]) -> None:
        self._columns = columns
        self._on_host = cache(lambda number: columns[number].cpu())

    def fetch(self, slices: Sequence[NDArray[Any]]) -> list[list[Tensor]]:
        """Each slice's columns. The number of launches does not grow with the slices."""
        index = to_device(torch.from_numpy(np.concatenate(slices)), self._columns[0].device)
        sizes = list(map(len, slices))
        columns = [clones(column.index_select(0, index).split(sizes)) for column in self._columns]
        for number, parts in enumerate(columns):
            for part, rows in zip(parts, slices, strict=True):
                remember_original(part, partial(self._rows_on_host, number, torch.from_numpy(rows)))
        return [list(parts) for parts in zip(*columns, strict=True)]

    def _rows_on_host(self, number: int, index: Tensor) -> Tensor:
        return self._on_host(number).index_select(0, index)


def move_all(value: T, device: torch.device) -> T:
    """`value` with all its tensors on `device`, each in memory of its own. A GPU is not waited for."""
    if device.type == "cpu":
        return to_host(value)
    tensors, moved = [tensor for tensor in tensors_in(value) if tensor.device != device], {}
    if not tensors:
        return value
    for group in _joinable(tensors):
        if len(group) > 1:
            parts = clones(_split(to_device(_joined(group), device), group))
            for tensor, part in zip(group, parts, strict=True):
                moved[id(tensor)] = part
                remember_original(part, partial(host_values, tensor))
    # Unlike map_tensors, this keeps the class of a user's batch.
    return apply_to_collection(
        value, Tensor, lambda tensor: moved.pop(id(tensor)) if id(tensor) in moved else to_device(tensor, device)
    )


class Readback(Generic[T]):
    """An asynchronous copy of a value's tensors to the host. One wait completes all readbacks begun before it."""

    _streams: ClassVar[set[torch.cuda.Stream]] = set()
    """Those with copies that have not been waited for."""

    def __init__(self, value: T) -> None:
        self._value, self._copies = value, []
        if torch.cuda.is_initialized():
            for group in _joinable(tensor for tensor in tensors_in(value) if not tensor.is_cpu):
                source = group[0].detach() if len(group) == 1 else _joined(group)
                self._copies.append((group, source.to("cpu", non_blocking=source.layout == torch.strided)))
                self._streams.add(torch.cuda.current_stream(source.device))

    @property
    def has_arrived(self) -> bool:
        return not (self._copies and self._streams)

    def wait(self) -> T:
        """The value, with all its tensors on the CPU."""
        if not self._copies:
            return self._value
        while self._streams:
            self._streams.pop().synchronize()
        arrived: dict[int, Tensor] = {}
        for group, copy in self._copies:
            arrived |= zip(map(id, group), [copy] if len(group) == 1 else _split(copy, group), strict=True)
        return map_tensors(lambda tensor: arrived.get(id(tensor), tensor), self._value)


def to_host(value: T) -> T:
    """`value` with all its tensors on the CPU, after one wait at most."""
    return Readback(value).wait()


def _joinable(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Group the tensors that can be transferred together as one flat tensor."""
    groups: dict[Any, dict[int, Tensor]] = defaultdict(dict)
    for tensor in tensors:
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.requires_grad
        joins = is_plain and tensor.is_contiguous() and tensor.nbytes <= MAX_JOINED_BYTES
        groups[(tensor.device, tensor.dtype) if joins else id(tensor)][id(tensor)] = tensor
    return [list(group.values()) for group in groups.values()]


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.view(-1) for tensor in tensors])


def _split(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]


@torch.no_grad()
def clones(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Clone the tensors, with one kernel launch per dtype."""
    copies = [torch.empty_like(tensor) for tensor in tensors]
    copy_all(copies, tensors)
    return copies


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for_each_dtype(copy_each, targets, sources)


def for_each_dtype(operation: Callable[..., Any], targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Apply one of torch's foreach operations. Given several dtypes at once, it would launch a kernel per tensor."""
    for dtype in {target.dtype for target in targets}:
        pairs = [pair for pair in zip(targets, sources, strict=True) if pair[0].dtype == dtype]
        operation([target for target, _ in pairs], [source for _, source in pairs])


def aligned(tensor: Tensor) -> Tensor:
    """Copy a misaligned GPU tensor, such as a view, since a kernel may sum its values in a different order."""
    return tensor.clone() if tensor.is_cuda and tensor.data_ptr() % ALIGNMENT_BYTES else tensor


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with `function` applied to each tensor in its dicts, lists and tuples."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, item) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(map_tensors(function, item) for item in value))
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return found
