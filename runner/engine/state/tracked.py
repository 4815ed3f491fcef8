"""Tracking whether hooks or steps changed the state. Changes by hooks are sent to checkpoints and workers."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.engine.device.digests import digest
from runner.engine.state.plain import NotPlain, freeze, thaw
from runner.engine.state.snapshot import MAX_COPIED, MAX_VISITED_ITEMS, PLAIN, Slot, Snapshot
from runner.internals.torch import own_part, version
from runner.migrations.module_attributes import restore_format_1

SAMPLED_VALUES = 256

Skips = Callable[[Any], Collection[str]]


class TrackedState:
    """The Python state reachable from `roots`. The values of `module`'s weights are not part of it."""

    def __init__(self, roots: Mapping[str, Any], skips: Skips, module: nn.Module, device: torch.device) -> None:
        self._roots, self._skips, self._module, self._device = roots, skips, module, device
        self.begin()

    def begin(self) -> None:
        """Take the current state as the baseline: that of a process which has just loaded the experiment."""
        self.initial = self._latest = self._new_snapshot()
        self.by_hooks: dict[str, None] = {}
        self.by_steps: dict[str, None] = {}
        self._news: list[str] = []

    def without(self, roots: Collection[str]) -> "TrackedState":
        """A new tracker for the other roots, starting from their current state. `follow` brings it up to date."""
        kept = {name: root for name, root in self._roots.items() if name not in roots}
        return TrackedState(kept, self._skips, self._module, self._device)

    def follow(self, whole: "TrackedState") -> None:
        self._advance()
        self.by_hooks, self.by_steps = (
            {path: None for path in paths if path in self._latest.entries} for paths in (whole.by_hooks, whole.by_steps)
        )

    def snapshot(self) -> Snapshot:
        return self._latest if self._latest.is_current() else self._new_snapshot()

    def _new_snapshot(self) -> Snapshot:
        weights = {_storage(tensor) for tensor in (*self._module.parameters(), *self._module.buffers())}

        def mark(value: Any) -> Any:
            return None if isinstance(value, Tensor) and _storage(value) in weights else self.mark(value)

        return Snapshot(self._roots, mark, self._skips)

    def restore_initial(self) -> None:
        """Restore the baseline, except for the lists that steps append to, which no later snapshot could restore."""
        attributes, skipped = vars(self._module), self._skips(self._module)
        lists = [(name, one, one[:]) for name, one in attributes.items() if type(one) is list and name in skipped]
        try:
            self.initial.restore()
        finally:
            for name, one, items in lists:
                attributes[name], one[:] = one, items

    def mark(self, value: Tensor | np.ndarray) -> Any:
        """A value that changes when the tensor or array does, and is cheap enough to compute at every step."""
        if isinstance(value, np.ndarray):
            return digest(value if value.size <= MAX_COPIED else value.flat[:: value.size // SAMPLED_VALUES])
        if value.is_cpu and value.layout == torch.strided and value.numel() <= MAX_COPIED:
            return digest(value)
        return id(value), version(value)

    def note_hooks(self) -> None:
        """Attribute the changes since the last note to hooks."""
        changed = self._advance()
        self._news += changed
        self.by_hooks |= dict.fromkeys(changed)

    def note_steps(self) -> list[str]:
        """Attribute the changes since the last note to slices. Returns the paths that no slice had changed before."""
        new = [path for path in self._advance() if path not in self.by_steps]
        self.by_steps |= dict.fromkeys(new)
        return new

    def note_whole_steps(self) -> None:
        """Note changes in a run without hooks. A whole step's changes are saved, except for those in the data."""
        for path in self._advance():
            (self.by_steps if path.startswith("data") else self.by_hooks)[path] = None

    def uncarried(self, captured: Mapping[str, Any], since: Snapshot) -> list[str]:
        """The paths that checkpoints cannot carry: changed values that are not plain data, and any iterators."""
        entries = self._latest.entries
        changed = [path for path in since.changes(self._latest) if path in self.by_hooks and path not in self.by_steps]
        lost = [path for path in changed if self._latest.settable(path) not in captured["values"]]
        return lost + [path for path, entry in entries.items() if isinstance(entry.value, Iterator)]

    def digests_of_sampled(self, names: Collection[str]) -> set[tuple[str, str]]:
        """Full hashes of the large values in the named layer attributes, whose sampled marks may miss a change."""
        entries, found = self.snapshot().entries, set()
        for path, entry in entries.items():
            if entry.mark and _is_sampled(entry.value):
                attribute = path
                while (owner := entries.get(entries[attribute].parent)) and not isinstance(owner.value, nn.Module):
                    attribute = entries[attribute].parent
                if owner and attribute.rpartition(".")[2] in names:
                    found.add((path, digest(entry.value)))
        return found

    def shared_with_data(self) -> list[str]:
        """Other paths to what has changed in the training data, such as a replay buffer that the module holds too."""
        entries, changed = self._latest.entries, set()
        for path in (*self.by_hooks, *self.by_steps):
            while path in entries and path.startswith("data.train"):
                if not isinstance(entries[path].value, PLAIN):
                    changed.add(id(entries[path].value))
                path = entries[path].parent
        return [path for path, entry in entries.items() if id(entry.value) in changed]

    def take_news(self) -> list[str]:
        """What hooks have changed since this was last called."""
        news, self._news = self._news, []
        return news

    def _advance(self) -> list[str]:
        if self._latest.is_current():
            return []
        earlier, self._latest = self._latest, self._new_snapshot()
        return earlier.changes(self._latest)

    def capture(self, without: Collection[str] = ()) -> dict[str, Any]:
        """What hooks have changed, as far as it is plain data."""
        self.note_hooks()
        values = {}
        for path in filter(None, map(self._latest.settable, (path for path in self.by_hooks if path not in without))):
            entry = self._latest.entries[path]
            with suppress(NotPlain):
                assert entry.slot
                values[path] = [entry.parent, freeze(entry.slot.key), freeze(entry.value)]
        return {
            "frozen": [name for name, weight in self._module.named_parameters() if not weight.requires_grad],
            "values": values,
            "lists": [name for name, value in vars(self._module).items() if type(value) is list],
        }

    def apply(self, captured: Mapping[str, Any]) -> None:
        frozen = set(captured["frozen"])
        for name, weight in self._module.named_parameters():
            weight.requires_grad_(name not in frozen)
        entries = self._latest.again().entries if captured.get("values") else {}
        for path, (parent, key, value) in captured.get("values", {}).items():
            slot = entries[path].slot if path in entries else None
            if slot is None and parent in entries and parent not in captured["values"]:
                owner = entries[parent].value
                slot = Slot(owner if isinstance(owner, dict) else vars(owner), thaw(key, self._device))
            if slot:
                with suppress(NotPlain):
                    slot.set(thaw(value, self._device, slot.get()))
        restore_format_1(self._module, captured, self._device)
        for name in captured.get("lists", ()):  # A step may append to one that a hook has made.
            vars(self._module).setdefault(name, [])


class CallbackState(TrackedState):
    """The state of callbacks and optimizers. It is read only for checkpoints, so every value is hashed in full."""

    def mark(self, value: Tensor | np.ndarray) -> Any:
        return digest(value)

    def unsaved_tensors(self, captured: Mapping[str, Any]) -> list[str]:
        """The changed paths that hold tensors but are not plain data, such as a copy of the model."""
        entries = self._latest.entries
        lost = [
            path for path in self.by_hooks if path in entries and self._latest.settable(path) not in captured["values"]
        ]
        holders = [path for path, entry in entries.items() if isinstance(entry.value, Tensor) and entry.mark]
        return [path for path in lost if any(inner.startswith(path) for inner in holders)]


def _is_sampled(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.layout == torch.strided and (value.numel() > MAX_COPIED or not value.is_cpu)
    if isinstance(value, np.ndarray):
        return value.size > MAX_COPIED and value.flags.writeable
    return isinstance(value, list | dict) and len(value) > MAX_VISITED_ITEMS


def _storage(tensor: Tensor) -> int:
    return own_part(tensor).untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)
