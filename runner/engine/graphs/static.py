"""The tensors that a graph reads, which must stay where they were at its capture."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.engine.device.digests import digest
from runner.engine.device.transfer import copy_all

# cuBLAS chooses its kernels by alignments up to this.
MAX_ALIGNMENT_BYTES = 256


class Layout(NamedTuple):
    """All that a kernel's bits can depend on, apart from the values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @property
    def span(self) -> int:
        """The number of elements in storage from the tensor's first to its last, inclusive."""
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else reach + 1


def layout_of(tensor: Tensor) -> Layout:
    offset = int(tensor.storage_offset()) % (MAX_ALIGNMENT_BYTES // tensor.itemsize)
    return Layout(tuple(tensor.shape), tensor.stride(), offset, tensor.dtype)


class StaticTensors:
    """A graph's input tensors. They are copied as blocks of memory, so views keep their strides, even expanded."""

    def __init__(self, layouts: Sequence[Layout | None], device: torch.device) -> None:
        self._spans = {
            number: torch.empty(one.offset + one.span, dtype=one.dtype, device=device)[one.offset :]
            for number, one in enumerate(layouts)
            if one
        }
        self.tensors: list[Any] = [
            one and self._spans[number].as_strided(one.shape, one.strides) for number, one in enumerate(layouts)
        ]

    def load(self, tensors: Sequence[Any]) -> None:
        sources = [tensors[number].detach().as_strided(span.shape, (1,)) for number, span in self._spans.items()]
        copy_all(list(self._spans.values()), sources)

    def randomize(self) -> None:
        for span in self._spans.values():
            span.normal_()


def graph_mark(device: torch.device, value: Any) -> Any:
    """A `Snapshot` mark for graphs: the address of a tensor on the device, as a replay reads it, or else a hash."""
    if isinstance(value, Tensor) and value.layout != torch.strided:
        return id(value)
    if not isinstance(value, Tensor) or value.device != device:
        return digest(value)
    return value.data_ptr(), value.shape, value.stride(), value.dtype
