"""Giving every replica what the leader has loaded, without a second copy of it on either side."""

import io
from collections.abc import Callable, Iterator
from itertools import compress
from typing import Any

import torch
from torch import Tensor

# The allocator keeps several freed pieces, so larger ones would show in the peak.
PIECE_BYTES = 2**20
# A smaller tensor is not worth a message of its own.
LARGE_BYTES = 2**16


def share(content: dict[str, Any], broadcast: Callable[[Any], Any], is_source: bool) -> dict[str, Any]:
    """Broadcast the source's `content`: first its structure, and then each large tensor in pieces."""
    outline = broadcast(_outline(content) if is_source else None)
    if not is_source:
        content = torch.load(io.BytesIO(outline.numpy()), map_location="cpu", weights_only=True)
    places = list(_large_tensors(content))
    # One that has no values at the source either is the strategy's to hand out.
    for holder, key in compress(places, broadcast([not holder[key].is_meta for holder, key in places])):
        if not is_source:
            holder[key] = torch.empty_like(holder[key], device="cpu")
        for piece in _as_stored(holder[key]).view(-1).split(PIECE_BYTES // holder[key].element_size()):
            received = broadcast(piece if is_source else None)
            if not is_source:
                piece.copy_(received)
    return content


def _outline(content: dict[str, Any]) -> Tensor:
    """The bytes of `content` with only the type, shape and strides of its large tensors."""
    file, large = io.BytesIO(), [(holder, key, holder[key]) for holder, key in _large_tensors(content)]
    for holder, key, tensor in large:
        holder[key] = tensor.to("meta")
    torch.save(content, file)
    for holder, key, tensor in large:
        holder[key] = tensor
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)


def _large_tensors(holder: Any) -> Iterator[tuple[Any, Any]]:
    """The container and key of each large contiguous tensor in nested dicts and lists."""
    for key, item in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(item, dict | list):
            yield from _large_tensors(item)
        elif is_large(item) and _as_stored(item).is_contiguous():
            yield holder, key


def is_large(item: Any) -> bool:
    is_plain = type(item) is Tensor and item.layout == torch.strided and not (item.is_quantized or item.requires_grad)
    return is_plain and item.nbytes >= LARGE_BYTES


def _as_stored(tensor: Tensor) -> Tensor:
    return tensor.permute(tensor.dim_order())
