"""A model's buffers over a step: every slice starts from the same ones, and their mean becomes the next."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from runner import tree
from runner.engine.device.capture import is_capturing
from runner.engine.device.transfer import Readback, clones, move_all, to_device
from runner.errors import InputError
from runner.internals.torch import NormBase, copy_each, is_persistent, multiply_each, own_buffers

# Buffers up to this size are handled together, since a ResNet has hundreds and each operation is a kernel launch.
MAX_PACKED_VALUES = 2**12
# Those up to this size are averaged on the host.
MAX_HOST_VALUES = 2**16

Taken = dict[str, Tensor]
"""What one slice left in each pack, by the pack's name. A pack that it is known to have left alone is absent."""


class Changes(NamedTuple):
    """The buffer changes made by the slices under one node of the reduction tree."""

    sums: dict[str, Tensor]
    """For each buffer that a slice changed, the sum of value × rows; or the first value, if it is not averaged."""
    rows: dict[str, int]


class Buffers:
    """Resets buffers between slices. On a GPU, a large one is copied only once a slice has been seen to write to it."""

    def __init__(self, module: nn.Module) -> None:
        self._places = {
            f"{prefix}.{name}".lstrip("."): (owner, name)
            for prefix, owner in module.named_modules()
            for name in own_buffers(owner)
        }
        self._originals: dict[str, Tensor] = {}
        self._packs: dict[str, Pack] = {}
        self.written = {key for key, (owner, _) in self._places.items() if isinstance(owner, NormBase)}

    def current(self) -> dict[str, Tensor]:
        found = {key: own_buffers(owner)[name] for key, (owner, name) in self._places.items()}
        return {key: buffer for key, buffer in found.items() if buffer is not None}

    @torch.no_grad()
    def begin_step(self, like: Mapping[str, Tensor] | None = None) -> None:
        """Save the buffers' values for this step. If they are private copies, `like` gives the originals."""
        self._originals = self.current()
        groups: dict[Any, dict[str, Tensor]] = defaultdict(dict)
        for key, buffer in (like or self._originals).items():
            if buffer.layout == torch.strided and buffer.numel() and not self._is_constant(key, buffer):
                is_small = buffer.numel() <= MAX_PACKED_VALUES and buffer.is_contiguous()
                groups[(buffer.device, buffer.dtype) if is_small else key][key] = self._originals[key]
        self._packs = {next(iter(group)): Pack(group) for group in groups.values()}

    def constants(self) -> dict[str, Tensor]:
        """The buffers that are assumed constant, so no copy of them is kept."""
        return {key: buffer for key, buffer in self.current().items() if self._is_constant(key, buffer)}

    def _is_constant(self, key: str, buffer: Tensor) -> bool:
        is_large = buffer.is_cuda and buffer.layout == torch.strided and buffer.numel() > MAX_PACKED_VALUES
        return is_large and key not in self.written

    @torch.no_grad()
    def keep(self, key: str) -> None:
        """Copy a buffer from now on. It must still have the step's values."""
        if key in self._originals and self._is_constant(key, self._originals[key]):
            self._packs[key] = Pack({key: self._originals[key]})
        self.written.add(key)

    def take(self) -> Taken:
        """Return what the last slice may have changed, and restore the values from the step's start."""
        return self._take() if self._places else {}

    @torch.no_grad()
    def _take(self) -> Taken:
        now = {}
        for key, (owner, name) in self._places.items():
            buffer, original = own_buffers(owner)[name], self._originals.get(key)
            if buffer is original:
                continue
            if buffer is not None and original is not None and buffer.shape == original.shape:
                own_buffers(owner)[name], now[key] = original, buffer.to(original)
                self.keep(key)
            else:  # A cache stays, since an attribute beside it may hold its new length.
                self._refuse_if_stored(key)
        return {name: flat for name, pack in self._packs.items() if (flat := pack.take(now)) is not None}

    @contextmanager
    def private(self) -> Iterator["Buffers"]:
        """Give the model copies for the length of the block, so that slices can run at the same time."""
        originals = self.current()
        distinct = list({id(one): one for key, one in originals.items() if not self._is_constant(key, one)}.values())
        copies = dict(zip(map(id, distinct), clones(distinct), strict=True))
        self._install({key: copies.get(id(buffer), buffer) for key, buffer in originals.items()})
        try:
            private = copy.copy(self)
            private.begin_step(like=originals)
            yield private
        finally:
            self._install(originals)

    def start_reading(
        self, taken: Mapping[int, Taken], rows: Sequence[int], spans: Sequence[tree.Span]
    ) -> Callable[[], dict[tree.Span, Changes]]:
        """Start reading the slices' changes. The returned function waits for them, and gives them by tree node."""
        readings = [
            (pack, list(left), pack.start_reading(list(left.values())))
            for name, pack in self._packs.items()
            if (left := {index: flats[name] for index, flats in taken.items() if name in flats})
        ]

        def finish() -> dict[tree.Span, Changes]:
            found = {span: Changes({}, {}) for span in spans}
            for pack, slices, read in readings:
                pack.add_changes(slices, *read(), rows, found)
            return found

        return finish

    def changed_by(self, taken: Taken) -> dict[str, Tensor]:
        """The values of the buffers that one slice changed."""
        return self.start_reading({0: taken}, [1], [(0, 1)])()[0, 1].sums

    def commit(self, sums: Mapping[str, Tensor], changed_rows: Mapping[str, int], rows: int) -> None:
        if not sums:
            return
        buffers = self.current()
        by_device: dict[tuple[torch.device, torch.dtype], dict[str, Tensor]] = defaultdict(dict)
        for key, value in self.means(sums, changed_rows, rows).items():
            if value.shape == buffers[key].shape:  # Not a cache that a later slice has resized.
                by_device[buffers[key].device, buffers[key].dtype][key] = value
        with torch.no_grad():
            for (device, _), values in by_device.items():
                copy_each([buffers[key] for key in values], move_all(list(values.values()), device))

    @torch.no_grad()
    def means(self, sums: Mapping[str, Tensor], changed_rows: Mapping[str, int], rows: int) -> dict[str, Tensor]:
        """Each changed buffer's mean, weighted by rows. A slice that did not change it counts with the old value."""
        buffers, means = self.current(), {}
        for key, total in sums.items():
            buffer = buffers[key]
            # On the same kind of processor, wherever the sum was made.
            total = total.cpu() if total.numel() <= MAX_HOST_VALUES else to_device(total, buffer.device)
            if is_averaged(buffer):
                if (untouched := rows - changed_rows[key]) and total.shape == buffer.shape:
                    total = total + _widened(buffer.to(total.device)) * untouched
                total = (total / rows).to(buffer.dtype)
            means[key] = total
        return means

    def _install(self, buffers: Mapping[str, Tensor]) -> None:
        for key, (owner, name) in self._places.items():
            own_buffers(owner)[name] = buffers.get(key)

    def _refuse_if_stored(self, key: str) -> None:
        owner, name = self._places[key]
        if is_persistent(owner, name):
            raise InputError(
                f"The buffer {key} changed its shape in a forward pass, so the slices' values cannot be averaged.\n"
                "Give it its final shape in __init__, or register it with persistent=False if it is a cache."
            )


class Pack:
    """Tensors of one type and device, with their values at the step's start as one flat tensor."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors
        self._shapes = [tensor.shape for tensor in tensors.values()]
        self._sizes = [shape.numel() for shape in self._shapes]
        self._start = _flat(list(tensors.values()))
        self._start_views: list[Tensor] = []

    def take(self, replaced: Mapping[str, Tensor]) -> Tensor | None:
        """`replaced` holds the tensors that the slice has put in the place of some of ours."""
        now = [replaced.get(key, tensor) for key, tensor in self.tensors.items()]
        if [tensor.shape for tensor in now] != self._shapes:  # A cache that was resized in place.
            now = [
                new if new.shape == old.shape else old for new, old in zip(now, self._views(self._start), strict=True)
            ]
        # Values are compared, since BatchNorm and .data change a tensor without a trace in its version.
        # On a GPU that would stall each slice, so it is left to `add_changes`.
        flat = now[0].reshape(-1) if len(now) == 1 else _flat(now)
        if flat.is_cpu and not is_capturing() and torch.equal(flat, self._start):
            return None
        flat = flat.clone() if len(now) == 1 else flat
        self._start_views = self._start_views or self._views(self._start)
        pairs = [
            (tensor, start)
            for tensor, start in zip(self.tensors.values(), self._start_views, strict=True)
            if tensor.shape == start.shape and (len(now) > 1 or not _is_expanded(tensor))
        ]
        if pairs:
            copy_each([tensor for tensor, _ in pairs], [start for _, start in pairs])
        return flat

    def start_reading(self, left: Sequence[Tensor]) -> Callable[[], tuple[Tensor, list[list[bool]]]]:
        """Start reading what the slices `left`. The returned function gives a row for each, and what each changed."""
        values = torch.stack([self._start, *left])
        if max(self._sizes) > MAX_HOST_VALUES:
            flags = Readback(_differs(values).any(1, keepdim=True))
            return lambda: (values[1:], flags.wait().tolist())
        readback = Readback(values)

        def finish() -> tuple[Tensor, list[list[bool]]]:
            arrived, starts = readback.wait(), np.cumsum([0, *self._sizes[:-1]])
            return arrived[1:], np.logical_or.reduceat(_differs(arrived).numpy(), starts, axis=1).tolist()

        return finish

    def add_changes(
        self,
        left: Sequence[int],
        values: Tensor,
        flags: list[list[bool]],
        rows: Sequence[int],
        found: Mapping[tree.Span, Changes],
    ) -> None:
        """Add to each node's changes those that the slices `left` in this pack."""
        if not any(map(any, flags)):
            return
        averaged, changed = is_averaged(values), dict(zip(left, flags, strict=True))
        terms = dict(zip(left, _widened(values) if averaged else values, strict=True))
        for span, changes in found.items():
            inside = [index for index in range(*span) if index in left]
            changers = [[index for index in inside if changed[index][place]] for place in range(len(self._sizes))]
            if not any(changers):
                continue
            if averaged:
                multiply_each([terms[index] for index in inside], [rows[index] for index in inside])
                self._blank_unchanged(terms, inside, changers)
                total = tree.fold(span, terms.get, _add)
                assert total is not None
                sums = self._views(total)
            else:
                firsts = {first: self._views(terms[first]) for first in {some[0] for some in changers if some}}
            for place, (key, some) in enumerate(zip(self.tensors, changers, strict=True)):
                if some:
                    changes.sums[key] = sums[place] if averaged else firsts[some[0]][place]
                    changes.rows[key] = sum(rows[index] for index in some)

    def _blank_unchanged(self, terms: Mapping[int, Tensor], inside: list[int], changers: list[list[int]]) -> None:
        for place, some in enumerate(changers):
            if some and some != inside:
                for index in set(inside) - set(some):
                    terms[index].split(self._sizes)[place].zero_().neg_()  # x + -0.0 is x, to the bit.

    def _views(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split(self._sizes)
        return [part if len(shape) == 1 else part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]


def is_averaged(buffer: Tensor) -> bool:
    """Whether the buffer is averaged over slices. Any other takes the value of the first slice that changed it."""
    return buffer.is_floating_point() or buffer.is_complex()


def _differs(rows: Tensor) -> Tensor:
    """Where each further row differs from the first. A NaN equals itself."""
    return (rows[1:] != rows[0]) & ~(rows[1:].isnan() & rows[0].isnan())


def _widened(values: Tensor) -> Tensor:
    # In float64, so that slices that agree on a float32 value give exactly that value.
    return values.to(torch.promote_types(values.dtype, torch.float64))


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor if tensor.ndim == 1 else tensor.reshape(-1) for tensor in tensors])


def _is_expanded(tensor: Tensor) -> bool:
    """Whether the tensor is an expanded view, which cannot be written to."""
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _add(left: Tensor | None, right: Tensor | None) -> Tensor | None:
    return right if left is None else left if right is None else left.add_(right)
