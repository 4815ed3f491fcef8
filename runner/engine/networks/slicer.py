"""Choosing the calls of a step to slice: those of the outermost networks that treat rows independently."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.engine.data.loader import Work
from runner.engine.device.digests import digest
from runner.engine.lightning.hooks import names_in
from runner.engine.networks.network import Call
from runner.engine.networks.probe import Unsliceable, Verdict, probe
from runner.engine.networks.sliced_call import Replicas, SlicedCall
from runner.engine.state.calls import outline
from runner.engine.state.code import branches, is_users
from runner.internals.torch import BatchNorm, entry_point, has_global_hooks, has_hooks, is_plain_autograd
from runner.shares import even_ranges

# Slicing a smaller part of the model would save less than joining its outputs costs.
MIN_PARAMETER_SHARE = 0.01
# Beyond this many calls in a step, as of a recurrent cell, or this many kinds of arguments, a network runs whole.
MAX_CALLS, MAX_SIGNATURES = 16, 64
# What lies deeper in an attribute, or in a longer container, is taken for data and not for a setting.
SETTINGS_DEPTH, MAX_SETTINGS = 3, 128


class Slicer:
    """Intercepts network calls during a step. All replicas see the same values, and so reach the same verdicts."""

    def __init__(
        self, module: nn.Module, parameters: Mapping[str, nn.Parameter], replicas: Replicas, batch_norm_rows: int | None
    ) -> None:
        """`batch_norm_rows` is the fewest that BatchNorm may normalise together, or None for all of a call's."""
        self._module, self._replicas, self._batch_norm_rows = module, replicas, batch_norm_rows
        self._names: dict[Tensor, str] = {weight: name for name, weight in parameters.items()}
        self._layers: list[nn.Module] = []
        self._networks: dict[str, nn.Module] = {}
        self.verdicts: dict[str, dict[str, Any]] = {}
        """By network and signature. Checkpoints hold them, since a probe on a later batch might decide otherwise."""
        self.unsliced: list[str] = []
        """The networks that are never tried again."""
        self.sliced: set[Tensor] = set()
        """The weights of the calls that the last step sliced."""
        self.obstacles: dict[str, str] = {}
        """By network, why the last step computed a call of it whole."""
        self.make_call: Callable[..., SlicedCall] = SlicedCall

    def state(self) -> dict[str, Any]:
        return {"verdicts": self.verdicts, "unsliced": self.unsliced}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.verdicts, self.unsliced = state["verdicts"], state["unsliced"]

    @contextmanager
    def slicing(self, work: Work, probes_again: bool) -> Iterator[None]:
        """Slice the network calls made inside the block, which is one step."""
        self._work, self._count = work, sum(len(rows) > 0 for rows in work.slices)
        self._probed: set[tuple[str, str]] | None = set() if probes_again else None
        self._calls: Counter[str] = Counter()
        self.sliced, self.obstacles = set(), {}
        networks = self._find_networks() if self._count > 1 else {}
        interceptors = [Interceptor(network, partial(self._call, name, network)) for name, network in networks.items()]
        try:
            yield
        finally:
            for interceptor in interceptors:
                interceptor.remove()

    def _find_networks(self) -> dict[str, nn.Module]:
        if (layers := list(self._module.modules())) != self._layers:
            self._layers, self._networks = layers, {}
            least, closed = max(1, MIN_PARAMETER_SHARE * _size(self._module)), set()
            for name, layer in self._module.named_modules():
                if layer in closed or isinstance(layer, torch.jit.ScriptModule) or _size(layer) < least:
                    continue
                self._networks[name or type(layer).__name__] = layer
                if entry_point(layer) != "forward" or hasattr(layer, "_orig_mod"):  # Compiled code is not entered.
                    closed.update(layer.modules())
        return self._networks

    def _call(self, name: str, network: nn.Module, forward: Callable[..., Any], arguments: Any, named: Any) -> Any:
        if is_plain_autograd() and (sliced := self._plan(name, Call(network, forward, arguments, named))):
            signature, call = sliced
            try:
                result = call()
                self.sliced.update(call.call.weights)
                return result
            except Unsliceable as obstacle:
                self.verdicts[name][signature], self.obstacles[name] = [str(obstacle)], str(obstacle)
        # Inside activation checkpointing its parts could not be sliced, and that setting must change no bit.
        return getattr(forward, "without_checkpointing", forward)(*arguments, **named)

    def _plan(self, name: str, call: Call) -> tuple[str, SlicedCall] | None:
        count = min(self._count, self._count * call.rows // self._work.rows)
        if self._batch_norm_rows and any(isinstance(layer, BatchNorm) and layer.training for layer in call.layers):
            count = min(count, max(1, call.rows // self._batch_norm_rows))
        names = [self._names.get(weight, "") for weight in call.weights]
        is_dense = all(type(one) in (Tensor, nn.Parameter) and one.layout == torch.strided for one in call.inputs)
        if count < 2 or not all(names) or not is_dense:
            return None
        verdicts = self.verdicts.setdefault(name, {})
        self._calls[name] += 1
        if name not in self.unsliced and (self._calls[name] > MAX_CALLS or len(verdicts) >= MAX_SIGNATURES):
            self.unsliced.append(name)
        if name in self.unsliced or self._normalises_all_rows(call):
            often = "is called too often, or with too many kinds of arguments"
            self.obstacles[name] = often if name in self.unsliced else "normalises over the whole batch"
            return None
        slices = even_ranges(call.rows, count)
        signature = self._signature(call, len(slices[-1]))
        verdict = Verdict(*verdicts[signature]) if signature in verdicts else None
        is_due = self._probed is not None and (name, signature) not in self._probed
        if verdict is None or (is_due and not verdict.obstacle):
            SlicedCall.is_active = True
            try:
                log = vars(self._module).get("log")
                verdict = probe(call, slices, [getattr(log, part, None) for part in ("how", "values")])
            finally:
                SlicedCall.is_active = False
            verdicts[signature] = list(verdict)
            if self._probed is not None:
                self._probed.add((name, signature))
        if verdict.obstacle:
            self.obstacles[name] = verdict.obstacle
            return None
        return signature, self.make_call(name, call, verdict, slices, names, self._work, self._replicas)

    def _normalises_all_rows(self, call: Call) -> bool:
        """Whether BatchNorm must see the whole call: it is synchronised, or the call stacks batches, as a GAN's may."""
        kind = nn.SyncBatchNorm if self._batch_norm_rows and call.rows <= self._work.rows else BatchNorm
        return any(isinstance(layer, kind) and layer.training for layer in call.layers)

    def _signature(self, call: Call, fewest_rows: int) -> str:
        """Calls with the same signature share a verdict. Sizes are left out.

        Numbers count only by their magnitude, unless the user's code could take another path for another number.
        """
        kinds: list[Any] = [type(layer) for layer in call.layers]
        codes = list(map(_code_of, kinds))
        may_branch = any(code.branches for code in codes)

        def kind(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.dtype, value.requires_grad, [size == call.rows for size in value.shape]
            if type(value) in (int, float) and not may_branch:
                return value.bit_length() if type(value) is int else value == 0
            return value if isinstance(value, int | float | str) else type(value).__name__

        # One of the user's layers may read another's attributes.
        users_names = sorted({name for code in codes if code.scopes for name in code.names})
        settings: list[Any] = [one.__name__ for one in kinds]
        for layer, code in zip(call.layers, codes, strict=True):
            own = vars(layer)
            if code.scopes:
                values = [own[key] for key in users_names if key in own]
                values += [scope[key] for scope in code.scopes for key in code.names if key in scope]
                values.append("hparams" in code.names and getattr(layer, "hparams", None))
                settings += [outline(value, kind, SETTINGS_DEPTH, MAX_SETTINGS) for value in values]
            else:
                settings += [kind(own[key]) for key in code.names if type(own.get(key)) in (bool, int, float, str)]
        hooked = [has_global_hooks() or has_hooks(layer) for layer in call.layers]
        modes = [hooked, call.trained, fewest_rows == 1, torch.is_grad_enabled()]
        return digest(repr([outline(call.arguments, kind), settings, modes]))


class Code(NamedTuple):
    names: list[str]
    """The attributes that a layer's forward may read."""
    scopes: list[Mapping[str, Any]]
    """The attributes of the user's classes, and the globals of their code. A library's layer has none."""
    branches: bool


@cache
def _code_of(kind: Any) -> Code:
    owners, users = [kind.__new__(kind)], [base for base in kind.__mro__ if is_users(base.__module__)]
    scopes = [vars(holder) for base in users for holder in (base, sys.modules[base.__module__])]
    names = sorted({"training", "p", "dropout", *names_in(owners, ["forward"])})
    return Code(names, [*scopes], bool(users and names_in(owners, ["forward"], branches)))


class Interceptor:
    """Replaces a network's `forward` until it is removed. A copy or pickle of the network gets the original."""

    def __init__(self, network: nn.Module, take: Callable[..., Any]) -> None:
        self._attributes, self._key, self._take = vars(network), entry_point(network), take
        self._own = self._attributes.get(self._key)
        self.__wrapped__ = getattr(network, self._key)
        self._attributes[self._key] = self

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if SlicedCall.is_active or torch.compiler.is_compiling():
            return self.__wrapped__(*arguments, **named)
        return self._take(self.__wrapped__, arguments, named)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.__wrapped__,)

    def remove(self) -> None:
        if self._attributes.get(self._key) is self and self._own is None:
            del self._attributes[self._key]
        elif self._attributes.get(self._key) is self:
            self._attributes[self._key] = self._own


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
