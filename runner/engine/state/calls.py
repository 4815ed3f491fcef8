"""Saving what a module's call depends on, so that it can be repeated with the same result and no side effects."""

import copy
import math
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from runner.engine.device.randomness import generator_states, is_generator, own_randomness, set_generator_states
from runner.engine.state.snapshot import has_state
from runner.internals.torch import BUFFERS, MODULE_PARTS, version

CONTAINERS = (list, dict, set, deque, OrderedDict, defaultdict)


class Arguments:
    """A call's saved arguments. Tensors are shared, and their containers, such as a key-value cache, are copied."""

    def __init__(self, arguments: Sequence[Any], named: Mapping[str, Any]) -> None:
        self._found: dict[int, tuple[Tensor, int]] = {}
        """Each tensor, with its version."""
        self._kept = replace_tensors((arguments, named), self._note)
        self.device = next((tensor.device for tensor, _ in self._found.values()), torch.device("cpu"))
        direct = [one for one in (*arguments, *named.values()) if isinstance(one, Tensor) and _can_be_written(one)]
        self._spares = {id(one): one.detach().clone().requires_grad_(one.requires_grad) for one in direct}

    def end_first_call(self) -> None:
        """Keep backup copies only of the tensors that the call changed in place, as nn.ReLU(inplace=True) does."""
        changed = [key for key in self._spares if version(self._found[key][0]) != self._found[key][1]]
        spares = {key: self._spares[key] for key in changed}
        if spares:  # A changed tensor now belongs to the call's own graph, which must not hold it in turn.
            self._kept = replace_tensors(self._kept, lambda tensor: spares.get(id(tensor), tensor))
        self._found = {key: pair for key, pair in self._found.items() if key not in spares}
        self._spares = {id(spare): spare for spare in spares.values()}

    def has_changed(self) -> bool:
        return any(version(tensor) != first for tensor, first in self._found.values())

    def call(self, function: Callable[..., Any]) -> Any:
        arguments, named = replace_tensors(self._kept, lambda one: one.clone() if id(one) in self._spares else one)
        return function(*arguments, **named)

    def _note(self, tensor: Tensor) -> Tensor:
        if not tensor.is_inference():
            self._found[id(tensor)] = tensor, version(tensor)
        return tensor


class Surroundings:
    """What a call depends on besides arguments: attributes, modes, hooks, buffers, generators and default dtype."""

    def __init__(self, module: nn.Module) -> None:
        self._layers = list(module.modules())
        self._attributes, self._clones = _own_copies([vars(layer) for layer in self._layers])
        self._trained = {parameter: parameter.requires_grad for parameter in module.parameters()}
        self._generators, self._dtype = generator_states(), torch.get_default_dtype()

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Run the block in the saved state, and drop its changes, such as BatchNorm's second statistics update."""
        attributes, dtype = [dict(vars(layer)) for layer in self._layers], torch.get_default_dtype()
        trained = {parameter: parameter.requires_grad for parameter in self._trained}
        copies, clones = _own_copies(self._attributes)
        with own_randomness():
            set_generator_states(self._generators)
            self._install(copies, self._trained, self._dtype)
            try:
                yield
            finally:
                self._install(attributes, trained, dtype)
        # Had the first call saved a buffer for the backward pass, that would now read the buffer's latest values.
        for original, kept in self._clones.items():
            if original.shape == kept.shape:
                clones[kept].data.copy_(original)

    def _install(
        self, attributes: Sequence[Mapping[str, Any]], trained: Mapping[nn.Parameter, bool], dtype: torch.dtype
    ) -> None:
        for layer, own in zip(self._layers, attributes, strict=True):
            vars(layer).clear()
            vars(layer).update(own)
        for parameter, flag in trained.items():
            if parameter.requires_grad != flag:
                parameter.requires_grad = flag
        torch.set_default_dtype(dtype)


def _own_copies(layers: Sequence[Mapping[str, Any]]) -> tuple[list[dict[str, Any]], dict[Tensor, Tensor]]:
    """Copy each layer's attributes, cloning tensors. Parameters stay shared, since FSDP swaps them."""
    clones: dict[Tensor, Tensor] = {}
    others: dict[int, Any] = {}

    def own(value: Any) -> Any:
        if isinstance(value, Tensor):
            is_state = not (value.requires_grad or isinstance(value, nn.Parameter)) and _can_be_written(value)
            if is_state and value not in clones:
                clones[value] = value.clone()
            return clones.get(value, value)
        if type(value) in CONTAINERS:
            return others.setdefault(id(value), value.copy())
        return others.setdefault(id(value), copy.deepcopy(value)) if is_generator(value) else value

    copies = [
        {name: value if name in MODULE_PARTS else own(value) for name, value in attributes.items()}
        | {BUFFERS: {name: own(buffer) for name, buffer in attributes[BUFFERS].items()}}
        for attributes in layers
    ]
    return copies, clones


def replace_tensors(value: Any, of_tensor: Callable[[Tensor], Tensor]) -> Any:
    """A copy of nested containers and objects, with `of_tensor` applied once to each distinct tensor, in order."""
    return _replaced(value, of_tensor, {})


def outline(
    value: Any, of_leaf: Callable[[Any], Any] = lambda leaf: leaf, depth: int = 8, width: float = math.inf
) -> Any:
    """Convert nested objects to comparable nested lists. Containers longer than `width` are not expanded."""
    if not depth or isinstance(value, Tensor) or not (isinstance(value, tuple) or _is_holder(value)):
        return of_leaf(value) if depth else None
    held = value if isinstance(value, list | tuple | dict) else vars(value)
    items = () if len(held) > width else held.items() if isinstance(held, dict) else enumerate(held)
    return [type(value).__name__, *((key, outline(item, of_leaf, depth - 1, width)) for key, item in items)]


def _is_holder(value: Any) -> bool:
    return isinstance(value, list | dict) or (has_state(value) and not callable(value) and not isinstance(value, Enum))


def _replaced(value: Any, of_tensor: Callable[[Tensor], Tensor], copies: dict[int, Any]) -> Any:
    """`copies` holds those made so far, by the original's `id`."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, Tensor):
        copies[id(value)] = of_tensor(value)
    elif is_generator(value):
        copies[id(value)] = copy.deepcopy(value)
    elif isinstance(value, tuple):
        items = [_replaced(item, of_tensor, copies) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return tuple.__new__(type(value), items)
    elif _is_holder(value):
        copies[id(value)] = made = copy.copy(value)
        holder: Any = made if isinstance(made, list | dict) else vars(made)
        for key, item in list(enumerate(holder) if isinstance(holder, list) else holder.items()):
            if (new := _replaced(item, of_tensor, copies)) is not item:
                holder[key] = new
    return copies.get(id(value), value)


def _can_be_written(tensor: Tensor) -> bool:
    """Whether the tensor can be written to, and copied with its strides, which may decide a sum's order."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_inference():
        return False
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()
