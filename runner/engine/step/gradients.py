"""The summed gradient, between the sum and the optimizer's step."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.engine.device.transfer import Readback, aligned, copy_all, for_each_dtype, move_all, to_device, to_host
from runner.engine.state.optimizers import parameters_of
from runner.internals.torch import add_each, multiply_each, norm_each, own_part


class Gradients:
    """The gradients of the parameters that this process updates. A sharding strategy extends this."""

    def __init__(self, parameters: Mapping[str, nn.Parameter]) -> None:
        self.parameters = parameters

    def assign(self, tensors: Mapping[str, Tensor]) -> None:
        """Set each parameter's `grad`. One that no slice used keeps None, so that weight decay leaves it alone."""
        if self._device().type != "cpu":
            tensors = move_all(dict(tensors), self._device())
        for name, parameter in self.parameters.items():
            parameter.grad = _laid_out(tensors[name], parameter) if name in tensors else None

    def drop(self) -> None:
        self.assign({})

    def copies(self) -> dict[str, Tensor]:
        """Copy the gradients, since a strategy may reuse their memory for its next sum."""
        held = self._held()
        copies = {name: torch.empty_like(gradient) for name, gradient in held.items()}
        copy_all(list(map(own_part, copies.values())), list(map(own_part, held.values())))
        return copies

    def add(self, earlier: Mapping[str, Tensor]) -> None:
        held = self._held() if earlier else {}
        for name in earlier.keys() - held.keys():
            self.parameters[name].grad = _laid_out(earlier[name].clone(), self.parameters[name])
        both = [name for name in earlier if name in held]
        for_each_dtype(add_each, [own_part(held[name]) for name in both], [own_part(earlier[name]) for name in both])

    def multiply(self, factor: float | Tensor) -> None:
        """Scale the gradients. A tensor factor is first rounded to each gradient's dtype."""
        if isinstance(factor, Tensor):
            for group in _grouped(self._held()):
                tensors = list(map(own_part, group.values()))
                multiply_each(tensors, to_device(factor, tensors[0].device, tensors[0].dtype))
        elif factor != 1 and (held := list(self._held().values())):
            multiply_each(list(map(own_part, held)), factor)

    def norms(self) -> dict[str, float]:
        """Each tensor's norm, which is finite exactly when the tensor is."""
        return norms(self._held())

    def start_reading_norms(self) -> Readback[Any]:
        """Start copying the same norms to the host, for logging."""
        return Readback(device_norms(self._held()) if self._holds_all() else list(self.norms().values()))

    def _holds_all(self) -> bool:
        return type(self).norms is Gradients.norms

    def clip(
        self, max_norm: float, known: Mapping[str, float] | None = None, only: Collection[str] | None = None
    ) -> None:
        """As torch's clip_grad_norm_, with a result that does not depend on where each gradient is held.

        `known` has the norms, if they have been read. With `only`, just those gradients count for the total.
        """
        device, counted = self._device(), [name for name in self.parameters if only is None or name in only]
        if known is None and (device.type == "cpu" or not self._holds_all()):
            known = self.norms()
        if known is None:  # All are here, so the GPU need not be waited for.
            held = self._held()
            each = device_norms({name: held[name] for name in counted if name in held}).to(device, torch.float64)
        elif device.type != "cpu":
            values = [known[name] for name in counted if name in known]
            each = to_device(torch.tensor(values, dtype=torch.float64), device)
        else:
            norm = math.sqrt(math.fsum(known[name] * known[name] for name in counted if name in known))
            return self.multiply(min(1.0, max_norm / (norm + 1e-6)))
        self.multiply((max_norm / (torch.linalg.vector_norm(each) + 1e-6)).clamp_(max=1))

    def _device(self) -> torch.device:
        return next((weight.device for weight in self.parameters.values()), torch.device("cpu"))

    def _held(self) -> dict[str, Tensor]:
        return {name: parameter.grad for name, parameter in self.parameters.items() if parameter.grad is not None}


def device_norms(tensors: Mapping[str, Tensor]) -> Tensor:
    """Their norms in order, on the first one's device. A norm overflows if the sum of the squares does."""
    found: dict[str, Tensor] = {}
    for group in _grouped(tensors):
        found |= zip(group, norm_each([aligned(one.contiguous()) for one in group.values()]), strict=True)
    each = [found[name] for name in tensors]
    return torch.stack([one.to(each[0].device) for one in each]) if each else torch.zeros(0)


def norms(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    found = dict(zip(tensors, to_host(device_norms(tensors)).tolist(), strict=True))
    for name in not_finite(found):  # The squares may have overflowed where the values did not.
        found[name] = torch.linalg.vector_norm(tensors[name].abs().double()).item()
    return found


def not_finite(values: Mapping[str, float]) -> Iterable[str]:
    return [name for name, value in values.items() if not math.isfinite(value)]


def dense(gradient: Tensor) -> Tensor:
    """A contiguous dense gradient. Missing sparse rows hold -0.0, which survives a sum only if no slice had them."""
    if not gradient.is_sparse:
        return gradient.contiguous()
    gradient = gradient.coalesce()
    unused = gradient.values().new_full(gradient.shape, -0.0)
    return unused.index_put_(tuple(gradient.indices()), gradient.values() + 0.0)


def give_sparse_gradients(optimizer: Optimizer, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """A hook for SparseAdam's step, which undoes `dense` once the closure has run."""
    closure = named.pop("closure", None) or next(iter(arguments[1:]), None)

    def then_convert() -> Any:
        loss = closure() if closure else None
        for weight in parameters_of(optimizer):
            if (gradient := weight.grad) is not None and not gradient.is_sparse:
                used = (~(gradient.signbit() & (gradient == 0))).reshape(len(gradient), -1).any(1).nonzero().T
                weight.grad = torch.sparse_coo_tensor(used, gradient[used[0]], gradient.shape, check_invariants=False)
        return loss

    return arguments[:1], {**named, "closure": then_convert}


def _laid_out(gradient: Tensor, parameter: Tensor) -> Tensor:
    """Give the gradient its parameter's strides, as autograd does. Fused optimizers read both in memory order."""
    if parameter.is_contiguous():
        return aligned(gradient.to(parameter.device))
    return torch.empty_like(parameter).copy_(gradient)


def _grouped(tensors: Mapping[str, Tensor]) -> Iterable[dict[str, Tensor]]:
    """Group by device and dtype. On a mixed list, foreach operations use kernels that sum in a different order."""
    groups: dict[tuple[torch.device, torch.dtype], dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        groups.setdefault((tensor.device, tensor.dtype), {})[name] = tensor
    return groups.values()
