"""The Python state that a step can reach: attributes, nested containers, generators, and the globals of its code."""

import io
import socket
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from runner.engine.device.digests import digest
from runner.engine.device.randomness import is_generator, set_state, state_of
from runner.engine.state.code import is_users, names_used
from runner.internals.torch import MODULE_HOOKS, MODULE_PARTS, own_buffers

# A longer container is known by its length and a sample, and a larger tensor or container cannot be put back.
MAX_VISITED_ITEMS = 256
SAMPLED_ITEMS = 16
MAX_COPIED = 2**16
# Counted from the nearest module or root.
DEPTH = 8
PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.generic, torch.dtype, torch.device)
CONTAINERS = (dict, list, tuple, deque, set, frozenset)
ABSENT: Any = object()
_used_hooks: dict[int, Any] = {}
"""The modules' tables of hooks that have held one. These keep their entries, so that a removal shows."""


class Slot(NamedTuple):
    """A place that holds a value: an item of a dict or a list, an attribute of a class, or a closure's cell."""

    holder: Any
    key: Any

    def get(self) -> Any:
        with suppress(LookupError, ValueError):
            if isinstance(self.holder, CellType):
                return self.holder.cell_contents
            return (vars(self.holder) if isinstance(self.holder, type) else self.holder)[self.key]
        return ABSENT

    def set(self, value: Any) -> None:
        if isinstance(self.holder, type | CellType):
            name = self.key if isinstance(self.holder, type) else "cell_contents"
            delattr(self.holder, name) if value is ABSENT else setattr(self.holder, name, value)
        elif value is ABSENT:
            del self.holder[self.key]
        else:
            self.holder[self.key] = value


class Entry(NamedTuple):
    mark: Any
    """What is compared."""
    value: Any
    parent: str
    slot: Slot | None


class Watch(NamedTuple):
    read: Callable[[], Any]
    before: Any
    undo: Callable[[], Any] | None


class Snapshot:
    """The state reachable from some roots, by path, such as `model.blocks.0.p` or `data.train.options['scale']`.

    `mark` turns a tensor or an array into a comparable value, or into None to ignore it. `skips` gives the attributes
    of an object that are left out.
    """

    def __init__(
        self, roots: Mapping[str, Any], mark: Callable[[Any], Any], skips: Callable[[Any], Collection[str]]
    ) -> None:
        self._roots, self._mark, self._skips = roots, mark, skips
        self.entries: dict[str, Entry] = {}
        self._seen: set[int] = set()
        self._empty: list[Any] = []
        self._watches: list[Watch] = []
        for name, root in roots.items():
            self._visit(name, root, "", None, DEPTH)

    def is_current(self) -> bool:
        """Whether the state is unchanged. This is much cheaper than taking a new snapshot."""
        return not any(self._empty) and all(read() == before for read, before, _ in self._watches)

    def again(self) -> "Snapshot":
        return self if self.is_current() else Snapshot(self._roots, self._mark, self._skips)

    def changes(self, later: "Snapshot | None" = None) -> list[str]:
        """The outermost paths whose values differ by now."""
        later = later or self.again()
        if later is self:
            return []
        ours, theirs = self.entries, later.entries
        changed = {path: new for path, new in theirs.items() if path not in ours or ours[path].mark != new.mark}
        return [path for path, entry in changed.items() if entry.parent not in changed]

    def settable(self, path: str) -> str | None:
        """`path`, or the nearest path above it whose value can be replaced."""
        while path in self.entries and self.entries[path].slot is None:
            path = self.entries[path].parent
        return path if path in self.entries else None

    def restore(self) -> None:
        """Put back what has changed, as far as that can be done."""
        for container in self._empty:
            container.clear()
        for read, before, undo in self._watches:
            if undo and read() != before:
                undo()

    def _visit(self, path: str, value: Any, parent: str, slot: Slot | None, depth: int) -> None:
        def enter(mark: Any) -> None:
            self.entries[path] = Entry(mark, value, parent, slot)

        if isinstance(value, PLAIN) or value is ABSENT:
            return enter(repr(value))
        if isinstance(value, Tensor | np.ndarray):
            mark = self._mark(value)
            return enter(mark and self._watch(partial(self._mark, value), _copy_back(value), mark))
        if is_generator(value):
            undo = partial(set_state, value, state_of(value))
            return enter(self._watch(lambda: digest(state_of(value)), undo))
        if isinstance(value, torch.optim.Optimizer) and parent:
            return enter(("optimizer", len(value.state)))
        enter(type(value))
        if not depth or (id(value) in self._seen and not isinstance(value, tuple)):
            return
        self._seen.add(id(value))
        if isinstance(value, CONTAINERS):
            enter(self._visit_container(path, value, depth))
        elif isinstance(value, FunctionType):
            enter(id(value.__code__))
            self._visit_function(path, value, depth)
        elif isinstance(value, MethodType):
            self._visit(f"{path}.__self__", value.__self__, path, None, depth)
            self._visit(f"{path}.__func__", value.__func__, path, None, depth)
        elif isinstance(value, partial):
            for name in ("func", "args", "keywords"):
                self._visit(f"{path}.{name}", getattr(value, name), path, None, depth)
        elif isinstance(value, type):
            self._visit_class(value)
        elif has_state(value):
            self._visit_object(path, value, DEPTH if isinstance(value, nn.Module) else depth)
        else:
            enter(id(value))

    def _visit_container(self, path: str, container: Any, depth: int) -> Any:
        """Record a container's items, and return its mark."""
        if len(container) > MAX_VISITED_ITEMS:
            undo = partial(refill, container, container.copy()) if _is_copied(container) else None
            return self._watch(lambda: (len(container), list(map(_sketch, _sample(container)))), undo)
        self._watch_items(container)
        if isinstance(container, set | frozenset):
            return sorted(map(repr, container))
        is_mapping = isinstance(container, dict)
        for key, item in list(container.items() if is_mapping else enumerate(container)):
            shown = repr(key) if isinstance(key, PLAIN) else f"<{type(key).__name__} {id(key)}>"
            slot = None if isinstance(container, tuple) else Slot(container, key)
            self._visit(f"{path}[{shown}]", item, path, slot, depth - 1)
        return frozenset(map(_sketch, container)) if is_mapping else len(container)

    def _visit_object(self, path: str, value: Any, depth: int) -> None:
        attributes, skipped = vars(value), self._skips(value)
        kept = {name: item for name, item in attributes.items() if name not in skipped}

        def undo() -> None:
            for name in [name for name in attributes if name not in skipped and name not in kept]:
                del attributes[name]
            attributes.update(kept)

        # Attributes beside an open file may mirror its position, which would not be put back with them.
        has_handle = any(isinstance(item, io.IOBase | socket.socket) for item in kept.values())
        if skipped:
            self._watch(
                lambda: [id(item) for name, item in attributes.items() if name not in skipped],
                None if has_handle else undo,
            )
        else:
            self._watch(lambda: list(map(id, attributes.values())), None if has_handle else undo)
        is_module = isinstance(value, nn.Module)
        for name, item in kept.items():
            if is_module and name in MODULE_HOOKS and not item and id(item) not in _used_hooks:
                self._empty.append(item)  # They would be most of a model's entries.
            elif is_module and name in MODULE_PARTS:
                are_buffers = item is own_buffers(value)
                self._watch_items(item, partial(_put_caches_back, item, dict(item)) if are_buffers else None)
                for key, part in item.items():
                    self._visit(f"{path}.{key}", part, path, None, depth)
            else:
                if is_module and name in MODULE_HOOKS:
                    _used_hooks[id(item)] = item
                self._visit(f"{path}.{name}", item, path, Slot(attributes, name), depth - 1)
        if id(type(value)) not in self._seen:
            self._seen.add(id(type(value)))
            self._visit_class(type(value))

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if is_users(base.__module__):
                for name, item in list(vars(base).items()):
                    code = getattr(item, "fget", None) or getattr(item, "__func__", item)
                    if isinstance(code, FunctionType):
                        self._visit_function(f"{base.__name__}.{name}", code, DEPTH)
                    elif not name.startswith(("__", "_abc_")):
                        self._visit_slot(f"{base.__name__}.{name}", Slot(base, name))

    def _visit_function(self, path: str, function: FunctionType, depth: int) -> None:
        if is_users(function.__module__):
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                self._visit_slot(f"{path}.{name}", Slot(cell, None), depth - 1)
            self._visit(f"{path}.__defaults__", function.__defaults__, "", None, depth - 1)
            self._visit_globals(function.__globals__, names_used(function.__code__))

    def _visit_globals(self, variables: dict[str, Any], names: Collection[str]) -> None:
        for name in names:
            if name in variables:
                is_new = self._visit_slot(f"{variables['__name__']}.{name}", Slot(variables, name))
                value = variables[name]
                if isinstance(value, ModuleType) and is_users(value.__name__):
                    inner = [one for one in names if is_new or not isinstance(vars(value).get(one), ModuleType)]
                    self._visit_globals(vars(value), inner)

    def _visit_slot(self, path: str, slot: Slot, depth: int = DEPTH) -> bool:
        """Record a slot's value, and return whether it was not recorded yet."""
        if is_new := path not in self.entries:
            value = slot.get()
            self._watch(lambda: id(slot.get()), partial(slot.set, value))
            self._visit(path, value, "", slot, depth)
        return is_new

    def _watch_items(self, container: Any, undo: Callable[[], Any] | None = None) -> None:
        if isinstance(container, tuple | frozenset):
            return
        if not container:
            return self._empty.append(container)
        items = container.values() if isinstance(container, dict) else container
        copy = dict(container) if isinstance(container, dict) else list(container)
        self._watch(lambda: list(map(id, items)), undo or partial(refill, container, copy))

    def _watch(self, read: Callable[[], Any], undo: Callable[[], Any] | None, before: Any = None) -> Any:
        self._watches.append(Watch(read, before := before or read(), undo))
        return before


def refill(container: Any, items: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in items.items():  # A Counter's update would add.
            container[key] = item
    else:
        container.update(items) if isinstance(container, set) else container.extend(items)


def can_be_put_back(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return _copy_back(value) is not None
    return not isinstance(value, CONTAINERS) or len(value) <= MAX_COPIED


def _is_copied(container: Any) -> bool:
    return len(container) <= MAX_COPIED and not isinstance(container, tuple | frozenset)


def has_state(value: Any) -> bool:
    """Whether to look inside an object. Standard library objects, such as queues and loggers, are skipped."""
    module = type(value).__module__
    is_standard = module.partition(".")[0] in sys.stdlib_module_names and not is_users(module)
    is_hidden = is_standard and not isinstance(value, SimpleNamespace | Namespace)
    return not is_hidden and isinstance(getattr(value, "__dict__", None), dict)


def _sample(container: Any) -> Iterator[Any]:
    if isinstance(container, list | tuple):
        return iter(container[:: len(container) // SAMPLED_ITEMS + 1])
    return islice(container.values() if isinstance(container, dict) else container, SAMPLED_ITEMS)


def _sketch(item: Any) -> Any:
    return repr(item) if isinstance(item, PLAIN) else id(item)


def _copy_back(value: Tensor | np.ndarray) -> Callable[[], Any] | None:
    if isinstance(value, np.ndarray):
        return partial(np.copyto, value, value.copy()) if value.size <= MAX_COPIED and value.flags.writeable else None
    if value.numel() > MAX_COPIED or value.layout != torch.strided or not value.is_contiguous():
        return None
    return partial(value.detach().copy_, value.detach().clone())


def _put_caches_back(buffers: dict[str, Any], before: Mapping[str, Any]) -> None:
    """Restore the buffers whose shape has changed, which are caches. Others are saved with the weights."""
    for name, buffer in before.items():
        if getattr(buffer, "shape", None) != getattr(buffers.get(name), "shape", None):
            buffers[name] = buffer
