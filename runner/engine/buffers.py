"""A model's buffers over a step: every slice starts from the same ones, and their mean becomes the next."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from runner.engine.digests import raw_bytes
from runner.errors import InputError


class Buffers:
    def __init__(self, module: nn.Module) -> None:
        self._places = {
            f"{prefix}.{name}".lstrip("."): (owner, name)
            for prefix, owner in module.named_modules()
            for name in owner._buffers
        }
        self._start: dict[str, tuple[Tensor, Tensor]] = {}

    def current(self) -> dict[str, Tensor]:
        found = {key: owner._buffers[name] for key, (owner, name) in self._places.items()}
        return {key: buffer for key, buffer in found.items() if buffer is not None}

    def begin_step(self) -> None:
        self._start = {key: (buffer, buffer.detach().clone()) for key, buffer in self.current().items()}

    @torch.no_grad()
    def take(self) -> dict[str, Tensor]:
        """What the last slice may have changed. The step's own values are put back."""
        taken = {}
        for key, (owner, name) in self._places.items():
            buffer = owner._buffers[name]
            original, start = self._start.get(key, (None, None))
            owner._buffers[name] = original
            if buffer is None or original is None or start is None or buffer.shape != start.shape:
                if buffer is not original:
                    self._refuse_if_stored(key)
                continue
            # Values are compared, since BatchNorm and .data change a tensor without a trace in its version.
            # On a GPU that would stall each slice, so it is left to `drop_unchanged`.
            if buffer.is_cpu and _same(buffer, start):
                continue
            taken[key] = buffer.detach().to(start.dtype, copy=True)
            original.data.copy_(start)
        return taken

    def drop_unchanged(self, slices: Iterable[dict[str, Tensor]]) -> None:
        """Finish `take` for the buffers on a GPU, with one wait for all slices."""
        unsure = [(taken, key) for taken in slices for key, value in taken.items() if not value.is_cpu]
        if not unsure:
            return
        same = torch.stack([(raw_bytes(taken[key]) == raw_bytes(self._start[key][1])).all() for taken, key in unsure])
        for (taken, key), is_same in zip(unsure, same.tolist(), strict=True):
            if is_same:
                del taken[key]

    @torch.no_grad()
    def commit(self, sums: Mapping[str, Tensor], changed_rows: Mapping[str, int], rows: int) -> None:
        """Make the row-weighted mean the new value. Slices that left a buffer alone count with its old value."""
        for key, total in sums.items():
            owner, name = self._places[key]
            buffer = owner._buffers[name]
            assert buffer is not None
            total = total.to(buffer.device)
            if is_averaged(buffer):
                if untouched := rows - changed_rows[key]:
                    total = total + weighted(buffer, untouched)
                total = total / rows
            buffer.copy_(total)

    def _refuse_if_stored(self, key: str) -> None:
        owner, name = self._places[key]
        if name not in owner._non_persistent_buffers_set:
            raise InputError(
                f"The buffer {key} changed its shape in a forward pass, so the slices' values cannot be averaged.\n"
                "Give it its final shape in __init__, or register it with persistent=False if it is a cache."
            )


def is_averaged(buffer: Tensor) -> bool:
    """Any other buffer takes the value of the first slice that changed it."""
    return buffer.is_floating_point() or buffer.is_complex()


def weighted(buffer: Tensor, rows: int) -> Tensor:
    # In float64, so that slices that agree on a float32 value give exactly that value.
    return buffer.to(torch.promote_types(buffer.dtype, torch.float64)) * rows if is_averaged(buffer) else buffer


def _same(left: Tensor, right: Tensor) -> bool:
    """Equal values, where a NaN equals itself."""
    if torch.equal(left, right):
        return True
    holds_nan = not torch.equal(right, right)
    return holds_nan and left.dtype == right.dtype and torch.equal(raw_bytes(left), raw_bytes(right))
