"""Encoding Python values as tensors and JSON types, so that checkpoints and messages return them unchanged."""

from collections import Counter, OrderedDict, deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.engine.device.randomness import is_generator, set_state, state_of
from runner.engine.device.transfer import to_device
from runner.engine.state.optimizers import parameters_of
from runner.engine.state.snapshot import ABSENT, refill
from runner.internals.torch import is_sharded

SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
MAPPINGS = {kind.__name__: kind for kind in (OrderedDict, Counter)}


class NotPlain(Exception):
    pass


def freeze(value: Any) -> Any:
    """Encode a value. Numbers, strings, bools and None stay as they are; others become `[kind, content, ...]`."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, bytes):  # Such as a mask in COCO's encoding.
        return ["bytes", value.decode("latin-1")]
    if isinstance(value, torch.dtype):
        return ["dtype", str(value).removeprefix("torch.")]
    if is_sharded(value) or (type(value) is Tensor and value.layout == torch.strided):
        return ["tensor", value.detach(), value.is_cpu, *(["trained"] if value.requires_grad and value.is_leaf else [])]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return ["array", torch.from_numpy(np.array(value, ndmin=1).view(np.uint8)), value.dtype.str, [*value.shape]]
    if is_generator(value):
        return ["generator", freeze(state_of(value))]
    if isinstance(value, torch.optim.Optimizer):  # One inside another, whose state_dict leaves it out.
        return ["optimizer", [freeze(value.state.get(weight, {})) for weight in parameters_of(value)]]
    if type(value) in SEQUENCES.values():
        return [type(value).__name__, list(map(freeze, value)), getattr(value, "maxlen", None)]
    if isinstance(value, dict):
        return [type(value).__name__, [[freeze(key), freeze(item)] for key, item in value.items()]]
    raise NotPlain(type(value).__name__)


def thaw(frozen: Any, device: torch.device, old: Any = ABSENT) -> Any:
    """Decode a `freeze`d value. If `old` is of the same kind, it is updated in place, since others may hold it."""
    if not isinstance(frozen, list):
        return frozen
    kind, content, *more = frozen
    if kind in ("bytes", "dtype"):
        return content.encode("latin-1") if kind == "bytes" else getattr(torch, content)
    if kind == "tensor":
        if "trained" in more and type(old) is Tensor and old.requires_grad and old.shape == content.shape:
            old.detach().copy_(content)  # An optimizer may hold it.
            return old
        moved = to_device(content, torch.device("cpu") if more[0] else device)
        return (moved.clone() if moved is content else moved).requires_grad_("trained" in more)
    if kind == "array":
        array = content.numpy().view(more[0]).reshape(more[1]).copy()
        return array if more[1] else array[()]
    if kind == "generator":
        if not is_generator(old):
            raise NotPlain("generator")
        set_state(old, thaw(content, device))
        return old
    if kind == "optimizer":
        for weight, state in zip(parameters_of(old), content, strict=True):
            old.state[weight] = thaw(state, device)
        return old
    if kind in SEQUENCES:
        items: Any = [thaw(item, device) for item in content]
        new: Any = deque(items, more[0]) if kind == "deque" else SEQUENCES[kind](items)
    else:
        new = items = {thaw(key, device): thaw(item, device) for key, item in content}
    if type(old).__name__ == kind and isinstance(old, list | set | deque | dict):
        refill(old, items)
        return old
    return MAPPINGS[kind](items) if kind in MAPPINGS else new
