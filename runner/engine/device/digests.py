"""Hashes of tensors, batches and whole models."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from runner.comm.wire import raw_bytes
from runner.engine.device.transfer import map_tensors, to_host
from runner.internals.torch import own_part

DIGITS = 12
CHECKSUM_ROW_WORDS = 512


@dataclass
class Pieces:
    """A tensor that is too large to hold, given as consecutive blocks of rows. It hashes like the whole tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    parts: Iterable[Tensor]


def feed(hasher: Any, value: Any) -> None:
    """Add `value` to a hash. An object whose content we cannot read counts by its type."""
    if isinstance(value, Tensor | Pieces):
        hasher.update(f"{value.dtype}{tuple(value.shape)}".encode())
        for part in [own_part(value)] if isinstance(value, Tensor) else value.parts:
            hasher.update(raw_bytes(part).cpu().numpy())
    elif isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        hasher.update(f"{value.dtype}{value.shape}".encode())
        hasher.update(value.tobytes())
    elif isinstance(value, Mapping):
        feed(hasher, list(value.items()))
    elif isinstance(value, list | tuple | np.ndarray):
        for item in value:
            feed(hasher, item)
    elif value is None or isinstance(value, str | bytes | int | float):
        hasher.update(repr(value).encode())
    else:
        hasher.update(type(value).__name__.encode())


def digest(value: Any) -> str:
    hasher = xxhash.xxh3_64()
    feed(hasher, value)
    return hasher.hexdigest()[:DIGITS]


def checksum(tensor: Tensor) -> Tensor:
    """One integer that depends on every byte and its position. It is the same on any device, with no copy."""
    data = raw_bytes(tensor)
    data = data.clone() if data.storage_offset() % 8 else data
    end = len(data) - len(data) % (8 * CHECKSUM_ROW_WORDS)
    words = data[:end].view(torch.int64).view(-1, CHECKSUM_ROW_WORDS)
    sums = torch.cat([words.sum(0), words.sum(1), data[end:].long()])
    return (sums * torch.arange(1, 2 * len(sums), 2, device=sums.device)).sum()


def digest_on_device(value: Any) -> str:
    """As `digest`, but only the checksum of a tensor on a GPU is copied to the host."""
    return digest(to_host(map_tensors(lambda tensor: tensor if tensor.is_cpu else checksum(tensor), value)))


def fingerprint(state: Mapping[str, Any]) -> str:
    """The start of the SHA-256 of a state_dict's names, types, shapes and bytes."""
    hasher = hashlib.sha256()
    feed(hasher, state)
    return hasher.hexdigest()[:DIGITS]


def first_difference(ours: Any, theirs: Any, path: str = "") -> str | None:
    """The dotted path at which two nested values first differ in any bit, or None."""
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        same_kind = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        return None if same_kind and torch.equal(raw_bytes(ours), raw_bytes(theirs)) else path
    ours, theirs = _by_key(ours), _by_key(theirs)
    if not (isinstance(ours, Mapping) and isinstance(theirs, Mapping)):
        return None if repr(ours) == repr(theirs) else path
    prefix = f"{path}." if path else ""
    inner = (first_difference(ours.get(key), theirs.get(key), f"{prefix}{key}") for key in {**ours, **theirs})
    return next(filter(None, inner), None)


def _by_key(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        return value._asdict()
    return dict(enumerate(value)) if isinstance(value, list | tuple) else value
