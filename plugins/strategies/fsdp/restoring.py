"""Handing out the leader's checkpoint a tensor at a time, whichever strategy saved it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from runner.engine import shard_files
from runner.internals.torch import is_sharded

from .shards import Shards

OPTIMIZERS = "checkpoint/optimizer_states/"
WEIGHTS = "checkpoint/state_dict/"


class Restorer:
    def __init__(self, shards: Shards) -> None:
        self._shards, self._group = shards, shards.group
        self._readers: dict[str, Callable[[], Tensor]] = {}

    def outline(self, origin: dict[str, Any]) -> dict[str, Any]:
        """`origin` with only the shape and type of its large tensors."""
        outline, self._readers = shard_files.deferred(origin)
        return outline

    def with_the_rest(self, outline: dict[str, Any]) -> dict[str, Any]:
        """Fetch all tensors whole, except for the checkpoint's weights and its optimizers' state."""

        def fetch(key: str, tensor: Tensor) -> Tensor:
            is_due = tensor.is_meta and not key.startswith((WEIGHTS, OPTIMIZERS))
            return self._broadcast(key, tensor) if is_due else tensor

        return shard_files.replace_tensors(outline, fetch)

    def weights(self, saved: dict[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
        """Fetch the weights into the model's `own` tensors, to avoid a second copy. Call this before loading them."""

        def fetch(name: str, tensor: Tensor) -> Tensor:
            if not tensor.is_meta:
                return tensor
            whole, target = self._broadcast(WEIGHTS + name, tensor), own.get(name)
            if isinstance(target, Tensor) and (target.shape, target.dtype) == (whole.shape, whole.dtype):
                return target.copy_(whole)
            return whole

        return shard_files.replace_tensors(saved, fetch)

    def optimizer_state(self, number: int, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """Fetch an optimizer's state. Tensors with the shape of a sharded parameter are sharded like it."""
        places = (place for group in saved.get("param_groups", ()) for place in group["params"])
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        owners = dict(zip(map(str, places), weights, strict=False))

        def fetch(key: str, tensor: Tensor) -> Tensor:
            part, place, *_ = *key.split("/"), ""
            owner, key = owners.get(place) if part == "state" else None, f"{OPTIMIZERS}{number}/{key}"
            if owner is not None and is_sharded(owner) and owner.shape == tensor.shape:
                return self._shards.scatter(self._read(key, tensor)) if tensor.is_meta else self._shards.cut(tensor)
            return self._broadcast(key, tensor) if tensor.is_meta else tensor

        return shard_files.replace_tensors(saved, fetch)

    def _read(self, key: str, outline: Tensor) -> Tensor:
        self._group.process.at("resuming")
        return self._readers.pop(key)() if self._group.rank == 0 else outline

    def _broadcast(self, key: str, outline: Tensor) -> Tensor:
        whole = self._read(key, outline) if self._group.rank == 0 else torch.empty(outline.shape, dtype=outline.dtype)
        with self._group.process.waiting("waiting for replica 0"):
            dist.broadcast(whole.view(-1).view(torch.uint8), 0)
        return whole
