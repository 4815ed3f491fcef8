"""Telling whether tensors were written to, without a copy of them and without a wait for their device."""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor

from runner.internals.torch import own_part, version

SAMPLED_VALUES = 8


class Sampler:
    """Reads a few values of each parameter, through views that it keeps."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.parameters = parameters
        self._addresses: list[int] = []
        self._views: list[Tensor] = []
        self.sizes: list[int] = []

    def read(self) -> tuple[list[tuple[int, int]], Tensor]:
        """Each parameter's address and version, and all their samples."""
        marks = [(own_part(parameter).data_ptr(), version(parameter)) for parameter in self.parameters.values()]
        if (addresses := [address for address, _ in marks]) != self._addresses:
            views = [_sampled(own_part(parameter)) for parameter in self.parameters.values()]
            self._views = [view if view.device == views[0].device else views[0][:0] for view in views]
            self._addresses, self.sizes = addresses, list(map(len, self._views))
        return marks, torch.cat(self._views) if self._views else torch.empty(0)


class Watch:
    """Watches parameters and constant buffers from now until `stop`.

    A write through `.data` leaves no trace but the values, so it also takes `samples` at both moments.
    """

    def __init__(self, sampler: Sampler, constants: Mapping[str, Tensor]) -> None:
        self._sampler, self._constants = sampler, constants
        self._marks: list[list[object]] = []
        self.samples: list[tuple[Tensor, Tensor | None]] = []
        self.stop()

    def stop(self) -> Self:
        (marks, values), constants = self._sampler.read(), self._constants.values()
        self._marks.append([*marks, *((constant.data_ptr(), version(constant)) for constant in constants)])
        sums = torch.cat([part for constant in constants for part in _summary(constant)]) if constants else None
        self.samples.append((values, sums))
        return self

    def changed(self, before: tuple[Tensor, Tensor | None], after: tuple[Tensor, Tensor | None]) -> set[str]:
        """The names of those that were written to, given the `samples` on the host."""
        names = [*self._sampler.parameters, *self._constants]
        if self._marks[0] != self._marks[1]:
            return {name for name, old, new in zip(names, *self._marks, strict=True) if old != new}
        if same(before[0], after[0]) and same(before[1], after[1]):
            return set()
        parts = (
            [*values.split(self._sampler.sizes), *(() if sums is None else sums.chunk(len(self._constants)))]
            for values, sums in (before, after)
        )
        return {name for name, old, new in zip(names, *parts, strict=True) if not same(old, new)}


def same(left: Tensor | None, right: Tensor | None) -> bool:
    """Whether two tensors are equal, counting NaN as equal to NaN."""
    if left is right or left is None or right is None:
        return left is right
    return torch.equal(left, right) or bool(((left == right) | (left.isnan() & right.isnan())).all())


def _sampled(tensor: Tensor) -> Tensor:
    """A view of a few values, spread over its memory."""
    count = min(SAMPLED_VALUES, tensor.numel())
    return tensor.detach().as_strided((count,), (tensor.numel() // max(1, count),))


def _summary(buffer: Tensor) -> list[Tensor]:
    """A checksum of the buffer's memory, and a few samples to catch a rotation, which keeps the checksum."""
    storage = buffer.untyped_storage()
    words = torch.empty(0, dtype=torch.int64, device=buffer.device).set_(storage, 0, (storage.nbytes() // 8,), (1,))
    spread = words.as_strided((SAMPLED_VALUES,), (len(words) // SAMPLED_VALUES,)) if len(words) else None
    return [words.sum(0, keepdim=True), words.new_zeros(SAMPLED_VALUES) if spread is None else spread]
