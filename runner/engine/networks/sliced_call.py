"""A network's call as one autograd node. Inside it, each replica computes its own slices, each with its own graph."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor

from runner import tree
from runner.engine.data.loader import Work
from runner.engine.device.randomness import own_randomness, seed_all
from runner.engine.device.transfer import move_all, to_device
from runner.engine.networks.network import Call, RunningStatistics, Swaps, swapped
from runner.engine.networks.probe import Unsliceable, Verdict
from runner.engine.state.calls import replace_tensors
from runner.engine.step.slice_runner import Tensors, add_tensors, take_gradients
from runner.errors import RunError, first_line
from runner.internals.torch import keeps_graph
from runner.seeds import derive

T = TypeVar("T")


class Replicas(Protocol):
    """What a sliced call needs from the strategy. `SlicedStrategy` documents each method."""

    def held(self, count: int) -> range: ...

    def exchange(self, value: Any) -> list[Any]: ...

    def sum_gradients(self, work: Work, ours: Mapping[tree.Span, Tensors], names: Sequence[str]) -> Tensors: ...

    def repeatable(self, part: Callable[[], T]) -> T: ...


def exchange(replicas: Replicas, topic: str, value: Any) -> list[Any]:
    """Gather a value from every replica, checking that all have reached the point of the step that `topic` names."""
    messages = replicas.exchange([topic, value])
    for rank, (theirs, _) in enumerate(messages):
        if theirs != messages[0][0]:
            raise RunError(
                f"The replicas took different paths through the step: replica 0 came to {messages[0][0]}, and replica "
                f"{rank} to {theirs}.\nLook for a branch on the time, the rank or a generator that has no seed."
            )
    return [value for _, value in messages]


class Slice(NamedTuple):
    """One slice after its forward pass."""

    result: Any
    outputs: list[Tensor]
    statistics: list[Tensor]
    backward: Callable[[Sequence[Tensor | None]], tuple[list[Tensor | None], Tensors]]
    """From the outputs' gradients, it gives those of the inputs, and by name those of the weights."""


class SlicedCall:
    is_active = False
    """Whether a slice is being computed. The calls of its layers are then not sliced again."""

    def __init__(
        self,
        name: str,
        call: Call,
        verdict: Verdict,
        slices: Sequence[range],
        names: Sequence[str],
        work: Work,
        replicas: Replicas,
    ) -> None:
        """`names` are those of the call's weights."""
        self.name, self.call, self.slices, self.names = name, call, slices, names
        self._dimensions, self._replicas = verdict.dimensions, replicas
        self.work = replace(work, slices=work.slices[: len(slices)])
        self.device = device = call.weights[0].device
        # From the global generator, so that each call has other noise, and a step that restores that gets the same.
        self.seed = int(torch.randint(2**62, (), device="cpu")) if verdict.draws else None
        self.needs_graph = torch.is_grad_enabled() and any(one.requires_grad for one in (*call.inputs, *call.weights))
        self.autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        self._dtype = torch.get_default_dtype()
        self._modes: Swaps = [(vars(layer), "training", layer.training) for layer in call.layers]
        self.statistics = RunningStatistics(call.layers)
        self._computed: dict[int, Slice] = {}
        self._result: Any = None
        self._aliases: tuple[list[Tensor], Swaps] | None = None

    @property
    def held(self) -> range:
        """This replica's slices."""
        return self._replicas.held(len(self.slices))

    def on(self, inputs: Sequence[Tensor]) -> Self:
        """The same call on other tensors, with nothing computed yet."""
        other = copy.copy(self)
        other.call = copy.copy(self.call)
        other.call.inputs, other.call.arguments = list(inputs), self.call.arguments_with(inputs)
        vars(other).update(_computed={}, _aliases=None)
        return other

    def rows_of(self, index: int, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """A slice's part of each output's gradient."""
        rows = self.slices[index]
        return [
            None if gradient is None else gradient.narrow(dimension, rows.start, len(rows))
            for gradient, dimension in zip(gradients, self._dimensions, strict=True)
        ]

    def __call__(self) -> Any:
        """Raises `Unsliceable` on every replica if any slice fails."""
        outputs = iter(Node.apply(self, *self.call.inputs, *self.call.weights))
        result, self._result = self._result, None
        return replace_tensors(result, lambda _: next(outputs))

    def forward(self) -> tuple[list[Tensor], list[bool]]:
        """The joined outputs, and for each whether it takes a gradient."""
        messages = self._replicas.repeatable(self._exchange_outputs)
        if faults := [message for message in messages if isinstance(message, str)]:
            raise Unsliceable(faults[0])
        outputs, statistics = zip(*move_all([one for some in messages for one in some], self.device), strict=True)
        example = next(iter(self._computed.values()))
        self._result = example.result
        joined = []
        for parts, dimension, own in zip(zip(*outputs, strict=True), self._dimensions, example.outputs, strict=True):
            if [part.shape[dimension : dimension + 1] for part in parts] != [(len(rows),) for rows in self.slices]:
                raise Unsliceable("returns a different number of rows than it is given")
            if len({(part.shape[:dimension], part.shape[dimension + 1 :]) for part in parts}) > 1:
                raise Unsliceable("returns tensors whose shapes depend on the rows")
            joined.append(_joined(parts, dimension).to(own.device))
        shares = [len(rows) / self.call.rows for rows in self.slices]
        self.statistics.commit(statistics, lambda: to_device(torch.tensor(shares, dtype=torch.float64), self.device))
        self.takes_gradients = [output.requires_grad for output in example.outputs]
        return joined, self.takes_gradients

    def _exchange_outputs(self) -> list[Any]:
        held, ours = self.held, None
        try:
            for index in held or [0]:  # A replica without a slice needs one for the form of the result.
                if index not in self._computed:
                    self._computed[index] = self.compute(index)
            if any(len(one.outputs) != len(self._dimensions) for one in self._computed.values()):
                ours = "returns different tensors than it did before"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            ours = f"raises on a slice: {first_line(error)}"
        found = (self._computed[index] for index in held)
        message = ours or [([output.detach() for output in one.outputs], one.statistics) for one in found]
        return exchange(self._replicas, f"the call of {self.name}", message)

    def compute(self, index: int) -> Slice:
        call, names = self.call, self.names  # If `backward` held the call, only the collector would free the slices.
        if self._aliases is None or self.autocast:  # Slices would share autocast's nodes, whose order of sums differs.
            self._aliases = (aliases := call.aliases()), call.weight_swaps(aliases)
        (aliases, swaps), inputs, statistics = self._aliases, call.leaves(self.slices[index]), self.statistics.packed()
        swaps = [*swaps, *self.statistics.swaps(statistics)]
        with self._inside(swaps, index), torch.set_grad_enabled(self.needs_graph):
            result, outputs = call.run(call.arguments_with(inputs))

        def backward(gradients: Sequence[Tensor | None]) -> tuple[list[Tensor | None], Tensors]:
            is_kept = _is_needed_again([output.requires_grad for output in outputs], gradients)
            pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[1] is not None]
            if pairs := [pair for pair in pairs if pair[0].requires_grad]:
                with _active(swaps):  # Activation checkpointing calls the layers again.
                    roots, given = zip(*pairs, strict=True)
                    torch.autograd.backward(roots, given, retain_graph=is_kept)
            of_inputs = [leaf.grad for leaf in inputs]
            for leaf in inputs:
                leaf.grad = None
            return of_inputs, take_gradients(dict(zip(names, aliases, strict=True)), [*gradients, *of_inputs])

        return Slice(result, outputs, statistics, backward)

    def backward(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradients of the inputs, followed by those of the weights."""
        slices, sums = self._replicas.repeatable(lambda: self._exchange_gradients(gradients))
        found: list[Tensor | None] = []
        by_input = zip(*slices, strict=True)
        for parts, tensor, has_rows in zip(by_input, self.call.inputs, self.call.has_rows, strict=True):
            if all(part is None for part in parts):
                found.append(None)
                continue
            like = [tensor[rows.start : rows.stop] if has_rows else tensor for rows in self.slices]
            filled = [
                torch.zeros_like(b) if a is None else to_device(a, b.device) for a, b in zip(parts, like, strict=True)
            ]
            whole = _joined(filled, 0) if has_rows else tree.fold((0, len(filled)), filled.__getitem__, torch.add)
            found.append(whole.contiguous())
        return found + [sums.get(name) for name in self.names]

    def _exchange_gradients(self, gradients: Sequence[Tensor | None]) -> tuple[list[Any], Tensors]:
        of_inputs, is_kept = [], _is_needed_again(self.takes_gradients, gradients)

        def of_weights(index: int) -> Tensors:
            if index not in self._computed:  # A replica that computed it has left an elastic run.
                with self.as_called():
                    self._computed[index] = self.compute(index)
            computed = self._computed[index] if is_kept else self._computed.pop(index)
            inputs, weights = computed.backward(self.rows_of(index, gradients))
            of_inputs.append(inputs)
            return weights

        count = len(self.slices)
        ours = {span: tree.fold(span, of_weights, add_tensors) for span in tree.subtrees(self.held, count)}
        used = sorted({name for sums in ours.values() for name in sums})
        messages = exchange(self._replicas, f"the backward pass of {self.name}", [of_inputs, used])
        used_by_any = {name for _, theirs in messages for name in theirs}
        names = [name for name in self.names if name in used_by_any]
        sums = self._replicas.sum_gradients(self.work, ours, names) if names else {}
        return [one for some, _ in messages for one in some], move_all(sums, self.device)

    def differentiable_backward(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """A backward pass with `create_graph`, as for a gradient penalty. Every replica recomputes all slices."""
        call, slices = self.call, []
        # Views, so that each gets only this call's gradient, even where one is computed from another.
        inputs, weights = ([one.view_as(one) for one in tensors] for tensors in (call.inputs, call.weights))
        with self.as_called():
            for index, rows in enumerate(self.slices):
                swaps = [*call.weight_swaps(weights), *self.statistics.swaps(self.statistics.packed())]
                with self._inside(swaps, index):
                    slices.append(call.run(call.arguments_with(call.cut(rows, inputs)))[1])
        outputs = map(torch.cat, zip(*slices, strict=True), self._dimensions)
        pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[1] is not None and pair[0].requires_grad]
        leaves = [*inputs, *weights]
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        roots, given = [output for output, _ in pairs], [gradient for _, gradient in pairs]
        with _active([]):
            found = iter(torch.autograd.grad(roots, wanted, given, create_graph=True, allow_unused=True))
        return [next(found) if leaf.requires_grad else None for leaf in leaves]

    @contextmanager
    def _inside(self, swaps: Swaps, index: int) -> Iterator[None]:
        """Run the block with the slice's own tensors and random seed."""
        with _active(swaps), nullcontext() if self.seed is None else own_randomness():
            if self.seed is not None:
                seed_all(derive(self.seed, index), self.device)
            yield

    @contextmanager
    def as_called(self) -> Iterator[None]:
        """Restore the original call's modes, autocast and dtype, for a forward pass that is computed later."""
        with ExitStack() as stack:
            stack.enter_context(swapped(self._modes))
            stack.enter_context(torch.autocast(self.device.type, self.autocast, enabled=bool(self.autocast)))
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self._dtype)
            yield


@contextmanager
def _active(swaps: Swaps) -> Iterator[None]:
    was_active, SlicedCall.is_active = SlicedCall.is_active, True
    try:
        with swapped(swaps):
            yield
    finally:
        SlicedCall.is_active = was_active


class Node(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: SlicedCall, *_: Tensor) -> tuple[Tensor, ...]:
        outputs, differentiable = call.forward()
        context.call = call
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*(one for one, takes in zip(outputs, differentiable, strict=True) if not takes))
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if (call := context.call) is None:
            raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True.")
        if not _is_needed_again(call.takes_gradients, gradients):
            context.call = None
        return None, *(call.differentiable_backward if torch.is_grad_enabled() else call.backward)(gradients)


def _is_needed_again(takes_gradients: Sequence[bool], gradients: Sequence[Tensor | None]) -> bool:
    """Whether a graph must outlive this backward pass. An output that it leaves out may get a pass of its own."""
    return keeps_graph() or any(takes and one is None for takes, one in zip(takes_gradients, gradients, strict=True))


def _joined(parts: Sequence[Tensor], dimension: int) -> Tensor:
    """Concatenate into a contiguous tensor. Plain `cat` follows its parts' strides, which change in transit."""
    shape = list(parts[0].shape)
    shape[dimension] = sum(part.size(dimension) for part in parts)
    return torch.cat(list(parts), dimension, out=parts[0].new_empty(shape))
