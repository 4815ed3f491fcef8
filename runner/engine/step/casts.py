"""Autocast's copies of the weights on a GPU, made once for a step and shared by its slices.

Autocast's own cache cannot serve: its entries are autograd nodes, which belong to one stream, and whose age decides the
order in which a shared weight's gradients are added. Here only the values are reused, so no bit changes.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from runner.engine.device.capture import is_capturing
from runner.internals.cuda import autocast_depth, reusing_casts
from runner.internals.torch import copy_each, version

# A model that saves memory by computing its blocks again would otherwise pay for a second copy of all its weights.
MAX_MEMORY_SHARE = 1 / 8


class WeightCasts:
    def __init__(self, parameters: Mapping[str, nn.Parameter], dtype: torch.dtype, device: torch.device) -> None:
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in parameters.items()}
        self._dtype = dtype
        self._room = MAX_MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory
        self._casts: dict[Tensor, Tensor] = {}
        """They keep their addresses from step to step, since CUDA graphs read them."""
        self._marks: dict[Tensor, tuple[int, int]] = {}

    @torch.no_grad()
    def refresh(self) -> None:
        """Recompute the casts, at the start of a step."""
        self._casts = {
            weight: cast
            for weight, cast in self._casts.items()
            if (weight.shape, weight.stride(), weight.dtype) == (cast.shape, cast.stride(), torch.float32)
        }
        self._marks = {weight: _mark(weight) for weight in self._casts}
        if self._casts:
            copy_each(list(self._casts.values()), list(self._casts))

    @contextmanager
    def shared(self, rewritten: Collection[str]) -> Iterator[None]:
        """Reuse the casts in a forward pass, inside autocast. `rewritten` names the weights that the step mutates."""
        depth = autocast_depth()

        def cast_of(weight: Tensor, dtype: torch.dtype | None) -> Tensor | None:
            if dtype != self._dtype or weight not in self._names or self._names[weight] in rewritten:
                return None
            # Autocast is disabled while it casts. A cast that the user's code asks for may be written to.
            if torch.is_autocast_enabled("cuda") or autocast_depth() != depth:
                return None
            if weight not in self._casts and weight.nbytes <= 2 * self._room and not is_capturing():
                self._casts[weight] = torch.empty_like(weight, dtype=dtype).copy_(weight.detach())
                self._marks[weight], self._room = _mark(weight), self._room - self._casts[weight].nbytes
            return self._casts[weight].detach() if self._marks.get(weight) == _mark(weight) else None

        with reusing_casts(cast_of):
            yield


def _mark(weight: Tensor) -> tuple[int, int]:
    return weight.data_ptr(), version(weight)
