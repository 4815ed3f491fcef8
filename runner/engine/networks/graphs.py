"""Replaying a network's slices from CUDA graphs, one per pass. A call with no matching graph runs eagerly.

The bits are the same either way. The rest of the step is never captured, so it may do anything.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn

from runner.contracts import Config
from runner.engine.device.capture import Capture, Uncapturable
from runner.engine.device.determinism import is_repeatable
from runner.engine.device.digests import first_difference
from runner.engine.device.randomness import drawn_on_the_host, own_randomness
from runner.engine.device.transfer import clones
from runner.engine.graphs import cuda, policy
from runner.engine.graphs.static import Layout, StaticTensors, graph_mark, layout_of
from runner.engine.lightning.effects.attributes import engine_attributes
from runner.engine.lightning.hooks import names_in
from runner.engine.networks.sliced_call import Slice, SlicedCall
from runner.engine.state.calls import outline
from runner.engine.state.snapshot import PLAIN, Snapshot
from runner.engine.step.slice_runner import Executor, Tensors
from runner.errors import Restart
from runner.internals.cuda import on_freeing_cublas_workspaces
from runner.internals.torch import entry_point, has_global_hooks, version
from runner.runtime.process import Process
from runner.seeds import derive


class Backward(NamedTuple):
    """A kind of backward pass. Each needs a graph of its own."""

    gradients: tuple[Layout | None, ...]
    autocast: torch.dtype | None
    follows_a_write: bool
    """To a weight or an input. Only autograd can tell whether that is an error."""


class GraphedCall(SlicedCall):
    graphs: "CallGraphs | None" = None
    backwards: set[Backward]
    """Those that calls like this one have had."""

    def key(self) -> Hashable:
        """The cache key for this call's graphs: all that a graph fixes, apart from the network's attributes."""
        call, positions = self.call, {id(tensor): number for number, tensor in enumerate(self.call.inputs)}

        def leaf(value: Any) -> Any:
            if isinstance(value, Tensor) and value.device == self.device:
                return positions.get(id(value)), layout_of(value), value.requires_grad
            if not isinstance(value, PLAIN):
                raise Uncapturable(f"the step gets a {type(value).__name__}, and a graph reads only the GPU's tensors")
            return value

        entries = (vars(layer).get(entry_point(layer)) for layer in call.layers)
        code = tuple(getattr(entry, "__wrapped__", entry) for entry in entries)
        modes = *call.trained, *(layer.training for layer in call.layers), self.needs_graph, self.seed is None
        arguments = repr(outline(call.arguments, leaf))
        return self.name, arguments, code, modes, self.autocast, self._dtype, len(self.slices), self.held

    def forward(self) -> tuple[list[Tensor], list[bool]]:
        self._versions = self._current_versions()
        if self.graphs:
            self._computed = self.graphs.forward(self.seed, self.graphs.slices)
        return super().forward()

    def backward(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        found, inputs = super().backward(gradients), len(self.call.inputs)
        if not self.graphs:
            return found
        copies = iter(clones([one for one in found[inputs:] if one is not None]))  # The next replay overwrites them.
        return found[:inputs] + [None if one is None else next(copies) for one in found[inputs:]]

    def _current_versions(self) -> list[int]:
        return [version(one) for one in (*self.call.inputs, *self.call.weights) if not one.is_inference()]

    def _exchange_gradients(self, gradients: Sequence[Tensor | None]) -> tuple[list[Any], Tensors]:
        kind = Backward(
            tuple(None if one is None else layout_of(one) for one in gradients),
            torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None,
            self._versions != self._current_versions(),
        )
        self.backwards.add(kind)
        if (graphs := self.graphs) and kind in graphs.gradients:
            graphs.gradients[kind].load(gradients)
            for index, found in graphs.backward(kind, graphs.slices).items():
                self._computed[index] = graphs.slices[index].result._replace(backward=lambda _, one=found: one)  # type: ignore[misc]
        elif graphs:
            graphs.is_stale, self.graphs = True, None
            with self.as_called():
                self._computed = {index: self.compute(index) for index in graphs.slices}
            pairs = ((one.outputs, graphs.slices[index].result.outputs) for index, one in self._computed.items())
            if kind.follows_a_write or any(first_difference(*pair) for pair in pairs):
                raise Restart(f"{self.name} was changed between its replay and its backward pass.", cuda.NO_GRAPHS)
        return super()._exchange_gradients(gradients)


class SliceGraphs(NamedTuple):
    """One slice's graphs. They have their own memory pool, since other graphs run between the two passes."""

    stream: cuda.Stream
    forward: Any
    result: Slice
    backwards: dict[Backward, tuple[Any, Any]]
    """Each graph, with the gradients that it writes."""


class CallGraphs:
    """The graphs of this replica's slices, for all calls with the same key."""

    def __init__(self, call: GraphedCall) -> None:
        self.name, self.slices = call.name, dict[int, SliceGraphs]()
        self.inputs = StaticTensors(list(map(layout_of, call.call.inputs)), call.device)
        self.inputs.load(call.call.inputs)
        self.gradients = {kind: StaticTensors(kind.gradients, call.device) for kind in call.backwards}
        for static in self.gradients.values():
            static.randomize()  # For the first audit.
        pairs = zip(self.inputs.tensors, call.call.inputs, strict=True)
        self._call = call.on([static.detach().requires_grad_(given.requires_grad) for static, given in pairs])
        skipped = partial(_skipped, names_in(call.call.layers, ["forward"]))
        self._state = Snapshot({call.name: call.call.network}, partial(graph_mark, call.device), skipped)
        self.replays, self.is_audited, self.is_stale = 0, True, False
        self.user: Any = lambda: None
        """A weak reference to the last call. While that lives, a backward pass may need what its replay has left."""

    def changes(self) -> list[str]:
        later = self._state.again()
        if not (changed := self._state.changes(later)):
            self._state = later
        return changed

    def dry_run(self, index: int, stream: cuda.Stream, watches_copies: bool = False) -> None:
        def compute() -> None:
            with Capture([]).active():
                self._eagerly(index)

        stream.dry_run(compute, watches_copies)
        if source := drawn_on_the_host(0, self._call.device):
            raise Uncapturable(f"the step draws from {source}")
        if changed := self.changes():
            self._state.restore()
            raise Uncapturable(f"the step changes {changed[0]}")

    def capture(self, index: int, stream: cuda.Stream) -> None:
        """Capture a slice's passes. Backward passes retain the autograd graph, so they can be replayed repeatedly."""
        pool = torch.cuda.graph_pool_handle()
        graph, result = stream.capture(partial(self._forward, index), pool)
        backwards = {
            kind: stream.capture(partial(self._backward, index, result, kind), pool) for kind in self.gradients
        }
        self.slices[index] = SliceGraphs(stream, graph, result, backwards)

    def forward(self, seed: int | None, indices: Collection[int]) -> dict[int, Slice]:
        cuda.replay_all([(self.slices[i].stream, self.slices[i].forward, derive(seed or 0, i)) for i in indices])
        return {index: self.slices[index].result for index in indices}

    def backward(self, kind: Backward, indices: Collection[int]) -> dict[int, Any]:
        cuda.replay_all([(self.slices[i].stream, self.slices[i].backwards[kind][0], 0) for i in indices])
        found = {index: self.slices[index].backwards[kind][1] for index in indices}
        return {index: (inputs, dict(weights)) for index, (inputs, weights) in found.items()}

    def difference(self, index: int, seed: int) -> str | None:
        """Describe how a replay differs from an eager slice on the last inputs and gradients, if it does."""
        with own_randomness():
            eager, self.is_audited = self._eagerly(index, None if self._call.seed is None else seed), True
        result = self.forward(seed, [index])[index]
        gradients = [self.backward(kind, [index])[index] for kind in self.gradients]
        found = first_difference(self._named(result, gradients), eager)
        return found and f"a graph of {self.name} gave different bits than the eager slice, first in {found}"

    def _eagerly(self, index: int, seed: int | None = None) -> dict[str, Any]:
        result = self._forward(index, seed)
        return self._named(result, [self._backward(index, result, kind) for kind in self.gradients])

    def _named(self, result: Slice, gradients: list[Any]) -> dict[str, Any]:
        return {"outputs": result.outputs, "statistics": result.statistics, "gradients": gradients}

    def _forward(self, index: int, seed: int | None = None) -> Slice:
        call = self._call.on(self._call.call.inputs)  # With new aliases, since an autograd node belongs to one stream.
        call.seed = seed
        with call.as_called():
            return call.compute(index)

    def _backward(self, index: int, result: Slice, kind: Backward) -> Any:
        with torch.autocast("cuda", kind.autocast, enabled=bool(kind.autocast)):
            return result.backward(self._call.rows_of(index, self.gradients[kind].tensors))


class NetworkExecutor(Executor):
    """The executor for batch.slicing=networks. It decides which network calls are replayed from graphs."""

    def __init__(self, process: Process, device: torch.device, settings: Config, has_hooks: bool) -> None:
        self._process, self._device, self._settings, self._has_hooks = process, device, settings, has_hooks
        self._graphs: dict[Hashable, CallGraphs] = {}
        self._streams: list[cuda.Stream] = []
        self._shapes, self._recaptures = policy.Shapes(), defaultdict[str, policy.Recaptures](policy.Recaptures)
        self._backwards: dict[Hashable, set[Backward]] = defaultdict(set)
        self._eager: set[str] = set()
        """The networks that get no further graphs."""
        self._step, self._calls, self._has_replayed = -1, Counter[Hashable](), False
        on_freeing_cublas_workspaces(self._lose_workspaces)

    def make_call(self, *arguments: Any) -> SlicedCall:
        call = GraphedCall(*arguments)
        call.backwards = set()
        try:
            if call.held and call.device == self._device and (graphs := self._find(call)):
                graphs.inputs.load(call.call.inputs)
                graphs.replays += 1
                graphs.is_audited = False
                if policy.is_audit_due(graphs.replays, self._has_hooks, call.work.ends_epoch):
                    self._audit(graphs)
                call.graphs, graphs.user, self._has_replayed = graphs, weakref.ref(call), True
        except Uncapturable as obstacle:
            self._run_eagerly(call.name, str(obstacle).replace("the step", call.name))
        return call

    def audit(self) -> None:
        for graphs in self._graphs.values():
            if not (graphs.is_audited or graphs.is_stale or graphs.user() or graphs.changes()):
                self._audit(graphs)

    def give_up_memory(self) -> None:
        if self._graphs:
            raise Restart("The GPU ran out of memory while CUDA graphs held some of it.", cuda.NO_GRAPHS)

    def _find(self, call: GraphedCall) -> CallGraphs | None:
        if not is_repeatable(self._device):
            raise Uncapturable(cuda.NOT_DETERMINISTIC)
        if has_global_hooks():
            raise Uncapturable("a hook is registered for all modules")
        if call.work.number != self._step:
            self._step, self._calls = call.work.number, Counter()
        self._calls[key := call.key()] += 1
        key = key, self._calls[key]
        if len(self._backwards) > policy.MAX_REMEMBERED:
            self._backwards.clear()
        call.backwards = self._backwards[key]
        if key in self._graphs and not self._graphs[key].is_stale and (changed := self._graphs[key].changes()):
            self._graphs[key].is_stale = True
            if not self._recaptures[call.name].is_worthwhile(self._graphs[key].replays):
                self._drop_if_stale()
                raise Uncapturable(f"{changed[0]} keeps changing between steps")
        self._drop_if_stale()
        if graphs := self._graphs.get(key):
            return None if graphs.is_stale or graphs.user() else graphs
        if call.name in self._eager or not self._shapes.is_due(key, self._step, len(self._graphs)):
            return None
        if any(kind.follows_a_write for kind in call.backwards):
            raise Uncapturable("a weight or an input of the step is changed before its backward pass")
        with own_randomness():
            return self._capture(key, call)

    def _capture(self, key: Hashable, call: GraphedCall) -> CallGraphs:
        # From here on, the supervisor attributes a failure to CUDA graphs.
        self._process.emit("uses_graphs", value=True)
        self._process.at("preparing a graph")
        wanted, held = self._settings["concurrent_slices"], call.held
        count = min(len(held), policy.MAX_STREAMS if wanted == "auto" else wanted)
        self._streams += [cuda.Stream(self._device) for _ in range(count - len(self._streams))]
        streams = {index: self._streams[number % count] for number, index in enumerate(held)}
        with cuda.trying(self._device):
            graphs = CallGraphs(call)
            first_slice = partial(graphs.dry_run, held[0], streams[held[0]])
            first_slice(watches_copies=True)
            memory = cuda.measure_memory(self._process, self._device, first_slice)
            if self._settings["graphs"] is not True and not policy.all_fit(len(held), memory):
                raise Uncapturable(memory.shortage())
            for index in held[1:]:  # cuBLAS makes a workspace for each stream.
                graphs.dry_run(index, streams[index])
        self._graphs[key] = graphs
        for index in held:
            self._process.at("capturing a graph")
            graphs.capture(index, streams[index])
            if difference := graphs.difference(index, self._step):
                graphs.is_stale = True
                raise Uncapturable(difference)
        if self._process.member.rank == 0:
            self._process.emit("graphs", streams=len(self._streams))
        self._process.at("computing a step")
        return graphs

    def _audit(self, graphs: CallGraphs) -> None:
        if difference := graphs.difference(list(graphs.slices)[self._step % len(graphs.slices)], self._step):
            raise Restart(f"At step {self._process.step} {difference}.", cuda.NO_GRAPHS)

    def _lose_workspaces(self) -> None:
        for graphs in self._graphs.values():
            graphs.is_stale, graphs.gradients = True, {}

    def _drop_if_stale(self) -> None:
        """If any graph is stale, drop all graphs and streams, once no pending backward pass needs them."""
        if any(one.is_stale for one in self._graphs.values()) and not any(one.user() for one in self._graphs.values()):
            with cuda.dropping_graphs(self._device):
                self._graphs, self._streams = {}, []

    def _run_eagerly(self, name: str, reason: str) -> None:
        if name in self._eager:
            return
        self._eager.add(name)
        if all(graphs.is_stale for graphs in self._graphs.values()) or not is_repeatable(self._device):
            self._process.emit("graphs", streams=0, reason=reason)
            self._process.emit("uses_graphs", value=self._has_replayed)
        elif self._process.is_leader:
            self._process.emit("say", text=f"Some slices of {name} run eagerly, because {reason}.")


def _skipped(read: Collection[str], owner: Any) -> Collection[str]:
    """The attributes that cannot make a graph stale: those in a call's key, and lists that no forward pass reads."""
    if not isinstance(owner, nn.Module):
        return engine_attributes(owner)
    lists = [name for name, value in vars(owner).items() if type(value) is list and name not in read]
    unread = lists if isinstance(owner, LightningModule) else []
    return {"training", "forward", entry_point(owner), *engine_attributes(owner), *unread}
