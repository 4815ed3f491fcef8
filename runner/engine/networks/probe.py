"""Testing whether a network treats rows independently, so that its calls can be computed in slices.

A slice must give the same output alone, within the whole batch, and among rows of NaN, which reveal a coupling even
behind a weight of zero. The probe leaves the model, the arguments and the generators unchanged.
"""

import sys
from collections.abc import Callable, Collection, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from runner.engine.device.capture import Capture
from runner.engine.device.digests import digest
from runner.engine.device.randomness import generator_states, own_randomness
from runner.engine.device.transfer import tensors_in
from runner.engine.lightning.effects.attributes import engine_attributes
from runner.engine.networks.network import Call, Swaps, swapped
from runner.engine.state.calls import outline, replace_tensors
from runner.engine.state.snapshot import PLAIN, Snapshot
from runner.engine.step.logger_calls import SliceCalls
from runner.engine.step.mutations import WriteSpy, storage_of
from runner.errors import first_line
from runner.internals.torch import Dropout, NormBase, custom_function, has_global_hooks, has_hooks, own_buffers, version

TRUSTED = ("torch.", "transformers.", "peft.", "runner.")
TORCH_DISPATCHERS = ("torch.overrides", "torch._tensor", "torch.functional", "torch._jit_internal")
# The last ones give results whose shapes depend on the values.
HOST_READS = {
    *("__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__", "item", "tolist", "numpy"),
    *("equal", "allclose", "is_nonzero", "nonzero", "argwhere", "masked_select", "unique", "unique_consecutive"),
}
# A hook would see one slice's gradient, and on a GPU the loss ends the process if it is given a NaN.
REFUSED = {"register_hook", "retain_grad", "backward", "grad", "binary_cross_entropy"}
DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"}
NOISE = {"rand", "rand_like", "randn", "randn_like", "normal_", "uniform_", "bernoulli_"}
# On a GPU, an index beyond a slice's rows ends the process.
INDEXING = ("__getitem__", "__setitem__", "index_", "gather", "scatter", "take", "embedding")
SHARED_NOISE = "draws random numbers that are not each row's own"
HOOKS, NAN = "has hooks", "returns NaN"
# Joined outputs do not lead to each other, which a hook on a gradient and autograd.grad in the step would rely on.
CHAINED = "returns a tensor together with one that is computed from it"
# These draw random numbers or use the batch's statistics only in training mode. With the attribute that has the rate.
SWITCHED_OFF = {Dropout: "p", nn.MultiheadAttention: "dropout", nn.RNNBase: "dropout", nn.RReLU: "upper", NormBase: ""}
# Shares of an output's largest value. Kernels round differently for another number of rows.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-2}
HALF_PRECISION_TOLERANCE = 1e-1
NEARLY_ZERO = 1e-3


class Verdict(NamedTuple):
    obstacle: str | None
    """Why the call cannot be sliced, as the end of the sentence "It is computed whole, because it …"."""
    dimensions: Sequence[int] = ()
    """For each output, the dimension that holds the rows."""
    draws: bool = False
    """Whether it draws random numbers."""


class Unsliceable(Exception):
    pass


def probe(call: Call, slices: Sequence[range], watched: Any = None) -> Verdict:
    """Decide whether the call can be sliced. `watched` is other state that the call must not change."""
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in call.layers):
        return Verdict("holds TorchScript")
    if any(has_hooks(layer) for layer in call.layers[1:]) or (call.layers[1:] and has_global_hooks()):
        return Verdict(HOOKS)
    try:
        with own_randomness(), SliceCalls(counts=False), torch.compiler.set_stance("force_eager"):
            return Probe(call, watched).verdict(slices)
    except torch.OutOfMemoryError:  # That depends on the device, and a verdict must not.
        raise
    except Exception as error:  # The whole call raises it again if it is a fault in the user's code.
        return Verdict(str(error) if isinstance(error, Unsliceable) else f"raises on a slice: {first_line(error)}")


class Probe:
    def __init__(self, call: Call, watched: Any) -> None:
        self._call, self._state = call, Snapshot({"self": call.network, "watched": watched}, _mark, _skipped)
        self._storages = _storages(self._state, call.rows)
        self._modes: Swaps = []
        self._draws = self._is_chained = False
        for layer in call.layers:
            for kind, rate in SWITCHED_OFF.items():
                if isinstance(layer, kind) and layer.training:
                    self._draws |= bool(getattr(layer, rate, 0))
                    if kind is NormBase or type(layer).forward.__module__.startswith(TRUSTED):
                        self._modes.append((vars(layer), "training", False))
        self._varied = {
            tensor: varied
            for number, tensor in enumerate([*call.weights, *(tensor for *_, tensor in self._buffers())])
            if (varied := _varied(tensor, number)) is not None
        }

    def _buffers(self) -> Swaps:
        holders = map(own_buffers, self._call.layers)
        return [(held, key, one) for held in holders for key, one in held.items() if one is not None]

    def _as_varied(self, tensor: Tensor) -> Tensor:
        return self._varied.get(tensor, tensor)

    def verdict(self, slices: Sequence[range]) -> Verdict:
        everything = range(self._call.rows)
        # The last slice starts at an odd row, which reveals any use of a row's position.
        parts = [slices[0], slices[-1], everything[1 : 1 + (len(slices[0]) | 1)]]
        alone = [self._run(part) for part in parts]
        form, whole = self._run(everything)
        if any(output.isnan().any() for output in whole):
            raise Unsliceable(NAN)
        if any(its_form != form for its_form, _ in alone):
            raise Unsliceable("returns something that depends on the number of rows")
        dimensions = [_row_dimension(*pair, len(parts[0])) for pair in zip(alone[0][1], whole, strict=True)]
        if any(len(everything) != one.size(dimension) for one, dimension in zip(whole, dimensions, strict=True)):
            raise Unsliceable("returns a different number of rows than it is given")
        for number, (part, (_, outputs)) in enumerate(zip(parts, alone, strict=True)):
            self._compare(outputs, whole, dimensions, part)
            if number < 2:
                self._compare(outputs, self._run(everything, kept=part)[1], dimensions, part)
        return Verdict(CHAINED) if self._is_chained else Verdict(None, dimensions, self._draws)

    def _compare(self, alone: list[Tensor], whole: list[Tensor], dimensions: list[int], part: range) -> None:
        for ours, theirs, dimension in zip(alone, whole, dimensions, strict=True):
            theirs = theirs.narrow(dimension, part.start, len(part))
            tolerance = TOLERANCES.get(ours.dtype, HALF_PRECISION_TOLERANCE) if ours.is_floating_point() else 0
            if tolerance and torch.is_autocast_enabled(ours.device.type):
                tolerance = HALF_PRECISION_TOLERANCE
            scale = float(ours.nan_to_num(0, 0, 0).abs().max()) if tolerance and ours.numel() else 0
            if ours.shape != theirs.shape or not torch.allclose(ours, theirs, 0, tolerance * scale):
                raise Unsliceable("mixes rows")

    def _run(self, rows: range, kept: range | None = None) -> tuple[Any, list[Tensor]]:
        """The form of the result, and its tensors. With `kept`, all other rows are NaN."""
        call = self._call
        inputs, aliases = call.leaves(rows), call.aliases()
        for alias, weight in zip(aliases, call.weights, strict=True):
            alias.data = self._varied.get(weight, alias.data)
        copies: Swaps = [(held, key, self._as_varied(one).clone()) for held, key, one in self._buffers()]
        spy = Spy(rows, call.rows, kept)
        inputs = [spy.spoil(one) if has_rows else one for one, has_rows in zip(inputs, call.has_rows, strict=True)]
        arguments, generators = call.arguments_with(inputs), digest(generator_states())
        needs_graph = torch.is_grad_enabled() and len(rows) < call.rows
        given, swaps = Snapshot({"arguments": arguments}, _mark, _skipped), call.weight_swaps(aliases)
        stand_ins = (*self._varied.values(), *(copy for *_, copy in copies))
        spy.protected = {*self._storages, *_storages(given, call.rows), *map(storage_of, stand_ins)}
        try:
            with swapped(swaps := [*swaps, *copies, *self._modes]), torch.set_grad_enabled(needs_graph):
                with Capture([]).active(), spy:  # As under a CUDA graph, reading the Trainer is an error.
                    result, outputs = call.run(arguments)
                changed = [key for held, key, value in swaps if held.get(key) is not value]
            changed += [*self._state.changes(), *given.changes()]
        finally:
            self._state.restore()
            given.restore()
        changed += [key for held, key, copy in copies if not torch.equal(copy, self._as_varied(held[key]))]
        if changed:
            raise Unsliceable(f"changes {changed[0]}")
        if generators != digest(generator_states()):
            raise Unsliceable(SHARED_NOISE)
        self._is_chained |= _check_graph(outputs, {*inputs, *aliases})
        self._draws |= bool(spy.draws)
        return outline(result, _form), [output.detach() for output in outputs]


class Spy(WriteSpy):
    """Switches off the noise in a forward pass, and raises at anything that a slice must not do."""

    def __init__(self, part: range, total: int, kept: range | None) -> None:
        """The pass computes the rows `part`, out of `total`."""
        super().__init__(self._refuse_write)
        self._part, self._rows, self._total, self._kept = part, len(part), total, kept
        self._from_rows: set[Tensor] = set()
        """The integer tensors that are computed from the rows."""
        self.protected: Collection[int | None] = ()
        self.draws = 0

    def spoil(self, tensor: Tensor) -> Tensor:
        """Fill the rows that are not kept with NaN. For integers, the first float computed from them is filled."""
        if self._kept is None:
            return tensor
        if not tensor.is_floating_point():
            self._from_rows.add(tensor)
        elif tensor.shape[:1] == (self._rows,):
            tensor = tensor.detach().clone()
            tensor[: self._kept.start] = tensor[self._kept.stop :] = torch.nan
        return tensor

    def __torch_function__(self, function: Any, types: Any, arguments: Sequence[Any] = (), named: Any = None) -> Any:
        name, named = getattr(function, "__name__", ""), named or {}
        tensors = tensors_in([arguments, named])
        selects = name == "__getitem__" and any(one.dtype == torch.bool for one in tensors_in(arguments[1]))
        reads = name in HOST_READS or selects or (name == "where" and len(tensors) == len(arguments) == 1)
        if reads and not _is_called_by_a_library():
            raise Unsliceable("reads a tensor's values on the host")
        if name in REFUSED or named.get("generator") is not None:
            raise Unsliceable(f"calls {name}")
        if named.get("scale_grad_by_freq"):
            raise Unsliceable("scales its gradients by counts over all rows")
        if name in DROPOUTS and "p" in named:
            if named["p"] and not self._has_rows(arguments[0]):
                raise Unsliceable(SHARED_NOISE)
            self.draws += bool(named["p"] and named["training"])
            return arguments[0]
        if name == "scaled_dot_product_attention" and named.get("dropout_p"):
            self.draws, named = self.draws + 1, named | {"dropout_p": 0.0}
        compute = super().__torch_function__
        if named.get("inplace"):
            self._refuse_write(tensors[0])
        if name.startswith(INDEXING) and self._rows < self._total and not all(one.is_cpu for one in tensors):
            on_host = replace_tensors((arguments, named), _stand_in_on_the_host)
            function(*on_host[0], **on_host[1])
        if name in NOISE and len(tensors) <= 1:
            return self._without_noise(lambda: compute(function, types, arguments, named))
        result = compute(function, types, arguments, named)
        if self._kept is None or not tensors or name.startswith("new_"):
            return result
        is_reduced = tensors[0] in self._from_rows and not all(map(self._has_rows, tensors_in([result])))
        if is_reduced and not _is_called_by_a_library():  # No NaN would show this, as in the longest row's length.
            raise Unsliceable("mixes rows")
        if not isinstance(result, Tensor):
            return result
        if name in ("where", "masked_fill") and result.is_floating_point():  # Another batch may choose otherwise.
            for tensor in tensors:
                result = result.masked_fill(tensor.isnan(), torch.nan)
        if name in ("long", "int", "to", "type") and tensors[0].is_floating_point() and not result.is_floating_point():
            return self.spoil(result.masked_fill(tensors[0].isnan(), 0))  # The value may be used as an index.
        loses_nan = not result.is_floating_point() and tensors[0].isnan().any()
        return self.spoil(result) if loses_nan or not self._from_rows.isdisjoint(tensors) else result

    def _has_rows(self, tensor: Tensor) -> bool:
        return any(size % self._rows == 0 for size in tensor.shape)

    def _without_noise(self, draw: Callable[[], Tensor]) -> Tensor:
        """Replace random numbers with fixed ones, so that each row gets the same in every pass."""
        with own_randomness():
            noise = draw()
        if noise.shape[:1] != (self._rows,) or noise.requires_grad:
            raise Unsliceable(SHARED_NOISE)
        self.draws += 1
        return noise.copy_(_uniform((self._total, *noise.shape[1:]), self.draws)[self._part.start : self._part.stop])

    def _refuse_write(self, tensor: Tensor) -> None:
        if tensor.numel() and storage_of(tensor) in self.protected:
            raise Unsliceable("writes to its own tensors or to its input")


def _storages(state: Snapshot, rows: int) -> set[int | None]:
    """The storages of the state's tensors. Raises `Unsliceable` for state that cannot be given to a slice."""
    for path, entry in state.entries.items():
        if hasattr(type(entry.value), "__next__"):
            raise Unsliceable(f"holds the iterator {path}")
        if path.startswith("arguments") and path.count("[") > 1 and _length(entry.value) == rows:
            raise Unsliceable("is given rows that are not in a tensor")
    return {storage_of(entry.value) for entry in state.entries.values() if isinstance(entry.value, Tensor)}


def _is_called_by_a_library() -> bool:
    frame: Any = sys._getframe(2)  # noqa: SLF001
    while frame.f_globals.get("__name__") in TORCH_DISPATCHERS:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith(TRUSTED)


def _varied(tensor: Tensor, seed: int) -> Tensor | None:
    """Varied values to replace a tensor of zeros or equal entries, which would hide a dependence on row position."""
    values, is_weight = tensor.detach(), isinstance(tensor, nn.Parameter)
    if not values.is_floating_point() or values.layout != torch.strided or values.numel() < (1 if is_weight else 2):
        return None
    if values.abs().max() < NEARLY_ZERO:
        noise = _uniform(values.shape, seed)
        return (((noise - 0.5).sign() if is_weight else noise) / values.shape[1:].numel() ** 0.5).to(values)
    is_even = values.numel() > 1 and values.min() == values.max()
    return values * (0.5 + _uniform(values.shape, seed) / 2).to(values) if is_even else None


def _uniform(shape: Sequence[int], seed: int) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed), device="cpu")


def _stand_in_on_the_host(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="cpu") if tensor.is_floating_point() else tensor.to("cpu", copy=True)


def _length(value: Any) -> int | None:
    """The length of an array, or of a list of numbers or strings."""
    if isinstance(value, np.ndarray):
        return len(value) if value.ndim else None
    return len(value) if isinstance(value, list | tuple) and all(isinstance(one, PLAIN) for one in value) else None


def _form(leaf: Any) -> Any:
    if not isinstance(leaf, (*PLAIN, Tensor, Enum, type)):  # It may hold one slice's tensors.
        raise Unsliceable(f"returns a {type(leaf).__name__}")
    return leaf.dtype if isinstance(leaf, Tensor) else repr(leaf)


def _mark(value: Any) -> Any:
    return (id(value), version(value)) if isinstance(value, Tensor) else id(value)


def _skipped(owner: Any) -> Collection[str]:
    is_machinery = isinstance(owner, LightningModule) or type(owner).__module__.startswith("runner.engine")
    return engine_attributes(owner) if is_machinery else ()


def _row_dimension(alone: Tensor, whole: Tensor, rows: int) -> int:
    differing = [number for number, pair in enumerate(zip(alone.shape, whole.shape, strict=False)) if len({*pair}) > 1]
    if len(differing) != 1 or alone.size(differing[0]) != rows or alone.layout != torch.strided:
        raise Unsliceable("returns a tensor that has no entry for each row")
    return differing[0]


def _check_graph(outputs: Sequence[Tensor], leaves: set[Tensor]) -> bool:
    """Check that the backward pass reaches only the slice's own leaves, and runs none of the user's code.

    Returns whether one output is computed from another.
    """
    pending: list[Any] = [output.grad_fn for output in outputs]
    returned = {get_gradient_edge(output)[:2] for output in outputs if output.requires_grad}
    seen, is_chained = set(), False
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable") and node.variable not in leaves:
            raise Unsliceable("uses a trained tensor that is not one of its parameters")
        if (kind := custom_function(node)) and not kind.__module__.startswith(TRUSTED):
            raise Unsliceable(f"has a backward pass of its own, in {kind.__name__}")
        is_chained |= not returned.isdisjoint(node.next_functions)
        pending += [earlier for earlier, _ in node.next_functions]
    return is_chained
