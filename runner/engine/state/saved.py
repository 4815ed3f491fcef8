"""Saving the state that a forward or backward pass can change, and restoring it."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from runner.engine.state.snapshot import Snapshot
from runner.internals.torch import own_buffers, own_part


class SavedState:
    """A module's gradients, the Python state in `attributes`, and the values of the `copied` weights and buffers."""

    def __init__(self, module: nn.Module, attributes: Snapshot | None = None, copied: Iterable[Tensor] = ()) -> None:
        self._attributes = attributes
        self._gradients = {weight: weight.grad for weight in module.parameters()}
        self._copies = {tensor: tensor.detach().clone() for tensor in copied}
        holders = map(own_buffers, module.modules()) if self._copies else ()
        self._buffers = [(held, key, one) for held in holders for key, one in held.items() if one in self._copies]

    def changes(self) -> list[str]:
        """The paths of the attributes that differ by now, and "tensors" if a copied one does."""
        is_changed = any(held[key] is not one for held, key, one in self._buffers) or bool(self._changed_tensors())
        return [*(self._attributes.changes() if self._attributes else ()), *(["tensors"] if is_changed else [])]

    def restore(self) -> None:
        if self._attributes:
            self._attributes.restore()
        for held, key, buffer in self._buffers:
            held[key] = buffer
        for tensor in self._changed_tensors():
            copy = self._copies[tensor]
            tensor.data = tensor.data.copy_(copy) if tensor.shape == copy.shape else copy.clone()
        for weight, gradient in self._gradients.items():
            weight.grad = gradient

    def _changed_tensors(self) -> list[Tensor]:
        dense = (pair for pair in self._copies.items() if pair[0].layout == torch.strided)
        return [tensor for tensor, copy in dense if not torch.equal(own_part(tensor), own_part(copy))]
