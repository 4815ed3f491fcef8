"""One call of a network, and how a slice of its rows is computed on tensors of its own."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from runner.engine.state.calls import replace_tensors
from runner.internals.torch import NormBase, copy_each, flat_weights, own_buffers, own_parameters

Swaps = list[tuple[dict[str, Any], str, Any]]
"""Each is a dict of a layer, a key, and the value to put there."""


class Call:
    """A network's call. `inputs` are its tensor arguments, and those as long as the first are taken to hold rows."""

    def __init__(
        self, network: nn.Module, forward: Callable[..., Any], arguments: Sequence[Any], named: Mapping[str, Any]
    ) -> None:
        self.network, self._forward = network, forward
        self.layers = list(network.modules())
        self.inputs: list[Tensor] = []
        self.arguments = replace_tensors((arguments, named), self._note_input)
        self.rows = next((len(tensor) for tensor in self.inputs if tensor.ndim), 0)
        self.has_rows = [tensor.shape[:1] == (self.rows,) for tensor in self.inputs]
        holders = map(own_parameters, self.layers)
        self._places = [(held, key, weight) for held in holders for key, weight in held.items() if weight is not None]
        self.weights = list(dict.fromkeys(weight for *_, weight in self._places))
        self.trained = [weight.requires_grad for weight in self.weights]

    def cut(self, rows: range, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [
            tensor[rows.start : rows.stop] if has_rows else tensor
            for tensor, has_rows in zip(inputs, self.has_rows, strict=True)
        ]

    def leaves(self, rows: range) -> list[Tensor]:
        """A slice's inputs, as the leaves of a new autograd graph."""
        parts = self.cut(rows, [tensor.detach() for tensor in self.inputs])
        return [part.requires_grad_(tensor.requires_grad) for part, tensor in zip(parts, self.inputs, strict=True)]

    def aliases(self) -> list[Tensor]:
        """New leaves that share the weights' memory. A slice's gradients go there, so no hook on a weight sees them."""
        return [nn.Parameter(one.detach(), flag) for one, flag in zip(self.weights, self.trained, strict=True)]

    def weight_swaps(self, aliases: Sequence[Tensor]) -> Swaps:
        alias_of = dict(zip(self.weights, aliases, strict=True))
        swaps: Swaps = [(held, key, alias_of[weight]) for held, key, weight in self._places]
        for layer in self.layers:
            if isinstance(layer, nn.RNNBase):
                swaps += [(vars(layer), key, value) for key, value in flat_weights(layer, alias_of).items()]
        return swaps

    def arguments_with(self, inputs: Sequence[Tensor]) -> Any:
        remaining = iter(inputs)
        return replace_tensors(self.arguments, lambda _: next(remaining))

    def run(self, arguments: Any) -> tuple[Any, list[Tensor]]:
        """Call the network. Returns its result, and a list of the tensors in it."""
        outputs: list[Tensor] = []
        result = self._forward(*arguments[0], **arguments[1])
        replace_tensors(result, lambda tensor: outputs.append(tensor) or tensor)  # type: ignore[func-returns-value]
        return result, outputs

    def _note_input(self, tensor: Tensor) -> Tensor:
        self.inputs.append(tensor)
        return tensor


class RunningStatistics:
    """A network's BatchNorm statistics. Each slice updates a copy, and the layers then get the copies' mean."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self._groups: dict[torch.dtype, Swaps] = defaultdict(list)
        for layer in layers:
            if isinstance(layer, NormBase) and layer.training and layer.track_running_stats:
                held = own_buffers(layer)
                for key in ("running_mean", "running_var", "num_batches_tracked"):
                    if (buffer := held.get(key)) is not None:
                        self._groups[buffer.dtype].append((held, key, buffer))

    def packed(self) -> list[Tensor]:
        """A copy of them all, as one tensor for each dtype."""
        return [torch.cat([buffer.view(-1) for *_, buffer in group]) for group in self._groups.values()]

    def swaps(self, packed: Sequence[Tensor]) -> Swaps:
        return [
            (held, key, part if buffer.ndim else part[0])
            for group, flat in zip(self._groups.values(), packed, strict=True)
            for (held, key, buffer), part in zip(group, flat.split([one.numel() for *_, one in group]), strict=True)
        ]

    def commit(self, slices: Sequence[Sequence[Tensor]], shares: Callable[[], Tensor]) -> None:
        """Set the statistics to the slices' mean, weighted by `shares`. A counter takes the first slice's value."""
        for group, flats in zip(self._groups.values(), zip(*slices, strict=True), strict=True):
            mean = flats[0]
            if mean.is_floating_point():  # Around the first, so that slices which agree give exactly their value.
                mean = (mean + ((torch.stack(flats) - mean) * shares()[:, None]).sum(0)).to(mean.dtype)
            # Through .data, as BatchNorm's kernel leaves the version alone too, for an earlier call's backward pass.
            targets = [buffer.data.view(-1) for *_, buffer in group]
            copy_each(targets, list(mean.split(list(map(len, targets)))))


@contextmanager
def swapped(swaps: Swaps) -> Iterator[None]:
    before = [(held, key, held[key]) for held, key, _ in swaps]
    for held, key, value in swaps:
        held[key] = value
    try:
        yield
    finally:
        for held, key, value in before:
            held[key] = value
