"""Moving a slice to its device, so that code can still look at its values without waiting for that device."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

# For each moved tensor: its version then, and the tensor that it came from.
_originals = WeakIdKeyDictionary()


def to_device(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """As `tensor.to`, without waiting for a GPU."""
    # CUDA may finish its earlier work before it copies from pageable memory.
    pins = device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided and tensor.is_contiguous()
    moved = (tensor.pin_memory() if pins else tensor).to(device, dtype, non_blocking=True)
    if tensor.is_cpu and not moved.is_cpu:
        _originals[moved] = moved._version, tensor
    return moved


def on_host(tensor: Tensor) -> Tensor:
    """The values on the CPU, to be read only. For an unchanged tensor of a slice's batch, no GPU is waited for."""
    if tensor.is_cpu:
        return tensor
    version, original = _originals.get(tensor, (None, None))
    return original.to(tensor.dtype) if version == tensor._version else tensor.cpu()
