"""A module's list attributes. What a step appends to one reaches every process that runs a Trainer."""

import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from pytorch_lightning import LightningModule
from torch import nn
from torchmetrics import Metric

from runner.comm.wire import as_received
from runner.engine.device.transfer import map_tensors, move_all, to_host
from runner.engine.lightning.replacements import REPLACED
from runner.engine.state.code import comes_from
from runner.errors import InputError
from runner.internals.lightning import HPARAMS

# Only a list's last items are checked for changes, so that one that grows all epoch does not slow its steps.
WATCHED_ITEMS = 256
MACHINERY = (
    "runner.engine",
    "runner.plugins.data",
    "runner.plugins.strategies",
    "pytorch_lightning",
    "torch.distributed",
)


class Attributes:
    def __init__(self, module: LightningModule, on_stray_change: Callable[[str], None]) -> None:
        self._module, self._on_stray_change = module, on_stray_change
        self._lightnings_own = {*_lightnings_own(), *vars(nn.Module()), HPARAMS}
        self.appended_to: set[str] = set()

    @contextmanager
    def of_slice(self) -> Iterator[dict[str, list[Any]]]:
        """Move what the block appends to the module's lists into the yielded mapping, when the block ends."""
        before = self._users_own()
        lengths = {name: len(value) for name, value in before.items() if type(value) is list}
        tails = {name: before[name][-WATCHED_ITEMS:] for name in lengths}
        appended: dict[str, list[Any]] = {}
        try:
            yield appended
        finally:  # A slice that raises may be computed again.
            added = {name: before[name][length:] for name, length in lengths.items()}
            for name, length in lengths.items():
                del before[name][length:]
        appended |= {name: _as_sent(name, items) for name, items in added.items() if items}
        for name in self.appended_to | appended.keys():
            now = getattr(self._module, name, None)
            if name in tails and (now is not before[name] or not _is_same(now[-WATCHED_ITEMS:], tails[name])):
                self._on_stray_change(name)

    def gather(self, appended: Mapping[str, list[Any]]) -> None:
        """Add one slice's items to the module's lists."""
        for name, items in appended.items():
            self.appended_to.add(name)
            getattr(self._module, name).extend(self._on_device(items))

    def state(self) -> dict[str, list[Any]]:
        return {name: getattr(self._module, name) for name in self.appended_to}

    def restore(self, lists: Mapping[str, list[Any]]) -> None:
        self.appended_to = set(lists)
        vars(self._module).update(self._on_device(lists))

    def _on_device(self, items: Any) -> Any:
        device = self._module.device
        return map_tensors(torch.clone, items) if device.type == "cpu" else move_all(to_host(items), device)

    def _users_own(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self._module).items() if name not in self._lightnings_own}


def _is_same(items: list[Any], others: list[Any]) -> bool:
    return len(items) == len(others) and all(map(operator.is_, items, others))


def _as_sent(name: str, items: list[Any]) -> list[Any]:
    """Convert items as sending them to another process would, so that they are the same on every layout."""
    try:
        return as_received(apply_to_collection(items, np.ndarray, torch.as_tensor))
    except TypeError as error:
        raise InputError(f"A step appends to self.{name}. {error} Append tensors, numbers or text.") from error


def engine_attributes(owner: Any) -> Collection[str]:
    """The attributes that are Lightning's, torchmetrics' or ours."""
    if isinstance(owner, LightningModule):
        return _lightnings_own()
    is_machinery = comes_from(type(owner), *MACHINERY) and not hasattr(type(owner), "holds_the_users_state")
    return vars(owner).keys() if is_machinery or isinstance(owner, Metric) else ()


@cache
def _lightnings_own() -> frozenset[str]:
    return frozenset({*vars(LightningModule()), *REPLACED} - vars(nn.Module()).keys())
