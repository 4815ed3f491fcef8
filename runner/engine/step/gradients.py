"""The summed gradient, between the sum and the optimizer's step."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from runner.internals.torch import multiply_each, norm_each, own_part


class Gradients:
    """The tensors that this process updates. A strategy that spreads them over processes extends this."""

    def __init__(self, parameters: Mapping[str, nn.Parameter]) -> None:
        self.parameters = parameters

    def assign(self, tensors: Mapping[str, Tensor]) -> None:
        """A parameter that no slice used keeps None, so that weight decay leaves it alone."""
        for name, parameter in self.parameters.items():
            parameter.grad = tensors[name].to(parameter.device) if name in tensors else None

    def drop(self) -> None:
        self.assign({})

    def copies(self) -> dict[str, Tensor]:
        """A strategy may use the tensors themselves again, for its next sum."""
        return {name: gradient.clone() for name, gradient in self._held().items()}

    def add(self, earlier: Mapping[str, Tensor]) -> None:
        for name, gradient in earlier.items():
            parameter = self.parameters[name]
            parameter.grad = gradient.clone() if parameter.grad is None else parameter.grad.add_(gradient)

    def multiply(self, factor: float) -> None:
        if factor != 1 and (held := list(self._held().values())):
            multiply_each(list(map(own_part, held)), factor)

    def norms(self) -> dict[str, float]:
        """Each tensor's norm, which is finite exactly when the tensor is."""
        return norms(self._held())

    def clip(self, largest: float, known_norms: Mapping[str, float] | None = None) -> None:
        """As torch's clip_grad_norm_, but the norms are combined exactly, so their order and place do not matter."""
        each = self.norms() if known_norms is None else known_norms
        norm = math.sqrt(math.fsum(value * value for value in each.values()))
        self.multiply(min(1.0, largest / (norm + 1e-6)))

    def _held(self) -> dict[str, Tensor]:
        return {name: parameter.grad for name, parameter in self.parameters.items() if parameter.grad is not None}


def norms(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    if not tensors:
        return {}
    found = dict(zip(tensors, torch.stack(norm_each(list(tensors.values()))).tolist(), strict=True))
    for name in not_finite(found):  # The squares may have overflowed where the values did not.
        found[name] = torch.linalg.vector_norm(tensors[name].abs().double()).item()
    return found


def not_finite(values: Mapping[str, float]) -> Iterable[str]:
    return [name for name, value in values.items() if not math.isfinite(value)]
