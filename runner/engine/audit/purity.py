"""Whether a slice depends on nothing but the weights, the step and the slice.

A slice is computed twice: as the process stands, and as a process would stand that had just resumed and had computed
another slice first. State that a step only writes, or a cache of constants, passes. Any that reaches the result fails.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from runner.engine.data.loader import Batches, Work
from runner.engine.device.determinism import strictly
from runner.engine.device.digests import digest_on_device
from runner.engine.device.randomness import seed_all
from runner.engine.state.calls import outline
from runner.engine.state.snapshot import Slot, Snapshot, can_be_put_back
from runner.engine.state.tracked import TrackedState
from runner.engine.step.dry_run import dry_run
from runner.engine.step.slice_runner import SliceRunner
from runner.errors import first_line
from runner.progress import warn
from runner.text import first_few

OF_DATA = "draw from the global generators, which are seeded for each slice, and keep no state between rows"
OF_STEPS = "keep it in a buffer, derive it from global_step, or draw from the global generators"
OF_HOOKS = "keep it as tensors and plain data, which checkpoints and workers are given"


class Replay(NamedTuple):
    """Checksums of what reaches the weights. Logged values are left out, since a step may log the time."""

    rows: str
    result: str
    appended: list[str]
    """The lists of a LightningModule that the step appended to."""


class Purity:
    def __init__(self, batches: Batches, state: TrackedState, slice_runner: SliceRunner, data_only: bool) -> None:
        self._replay = partial(_replay_fetch if data_only else _replay_slice, slice_runner)
        self._slice_runner, self._batches, self._state = slice_runner, batches, state
        self._unread: set[str] = set()

    def fault(self, work: Work, index: int) -> str | None:
        """Why the run is not exact, if it is not. The state is left as it was, as far as it can be put back."""
        state = self._state
        before = state.snapshot()
        carried = state.capture(without=state.by_steps) if state.by_hooks else None
        try:
            first = self._replay(work, index)
            stepped = [*dict.fromkeys([*before.changes(), *state.by_steps])]
            hooked = [path for path in state.by_hooks if path not in (carried or {}).get("values", ())]
            second = self._as_resumed(work, index, carried, is_stateful=bool(stepped))
            if second[:2] != first[:2]:
                return self._cause(work, index, first.rows != second.rows, stepped, hooked)
            before.restore()
            if lost := [path for path in hooked if _is_lost(before, path) and path not in stepped]:
                return f"a hook changes {first_few(lost)}, which a resumed run would lack; {OF_HOOKS}"
            return self._accumulating(work, index, first) if stepped or first.appended else None
        finally:
            before.restore()

    def _as_resumed(self, work: Work, index: int, carried: dict[str, object] | None, is_stateful: bool) -> Replay:
        now = self._state.snapshot()
        if self._state.initial.changes(now):
            try:
                self._state.restore_initial()
                if carried:
                    self._state.apply(carried)
                if is_stateful:
                    self._disturb(work, index)
                return self._replay(work, index)
            except Exception as error:  # Some state cannot be made twice, such as an open database.
                warn(f"The audit could not try a step as a resumed run would: {first_line(error)}\nRun verify instead.")
            now.restore()
        return self._replay(work, index)

    def _disturb(self, work: Work, index: int) -> None:
        """Fill any cache from other rows, and from these rows under another seed."""
        other = work if self._batches.is_sequential else self._batches.work(work.number + 1)
        filled = [one for one, rows in enumerate(other.slices) if len(rows)]
        self._replay(other, index if index in filled else filled[0])
        self._batches.split.fetch(work.slices[index], seed=work.number)

    def _accumulating(self, work: Work, index: int, first: Replay) -> str | None:
        """State that grows with every slice may not matter yet, and will once it passes some limit, if it is read."""
        self._replay(work, index)
        once = self._state.snapshot()
        self._replay(work, index)
        twice = self._state.snapshot()
        slots = {
            path: twice.entries[above].slot if (above := twice.settable(path)) else None for path in once.changes(twice)
        }
        slots |= {f"self.{name}": Slot(vars(self._slice_runner.learner.module), name) for name in first.appended}
        for path, slot in slots.items():
            if path not in self._unread and (slot is None or self._is_read(work, index, slot)):
                return _changed_by_steps([path])
            self._unread.add(path)
        return None

    def _is_read(self, work: Work, index: int, slot: Slot) -> bool:
        value = slot.get()
        slot.set(Unread())
        try:
            self._replay(work, index)
        except (WasRead, Exception):
            return True
        finally:
            slot.set(value)
        return False

    def _cause(self, work: Work, index: int, in_rows: bool, stepped: Sequence[str], hooked: Sequence[str]) -> str:
        roots = tuple(f"{root}." for root in self._slice_runner.learner.roots())

        def suspects(paths: Collection[str]) -> list[str]:
            return [path for path in paths if not path.startswith(roots if in_rows else "data.")]

        if paths := suspects(stepped):
            return _changed_by_steps(paths, in_rows)
        if paths := suspects(hooked):
            return f"a hook changes {first_few(paths)}, which a resumed run or a worker would lack; {OF_HOOKS}"
        if in_rows:
            return f"the training data gives different values when the same rows are read again; {OF_DATA}"
        passes = []
        for _ in range(2):
            with _layer_outputs(self._slice_runner.learner.model) as outputs:
                self._replay(work, index)
            passes.append(outputs)
        layer = next((ours[0] for ours, theirs in zip(*passes, strict=False) if ours != theirs), None)
        place = f"the output of {layer}" if layer else "its loss or its gradients"
        return f"a slice that is computed again gives different bits, first in {place}; look for a clock or a generator"


def _changed_by_steps(paths: Sequence[str], in_rows: bool = False) -> str:
    if in_rows or paths[0].startswith("data."):
        return f"reading rows changes {first_few(paths)}, which each process keeps for itself; {OF_DATA}"
    return f"a step changes and reads {first_few(paths)}, which each process keeps for itself; {OF_STEPS}"


def _is_lost(snapshot: Snapshot, path: str) -> bool:
    """Whether the value is too large to restore, so that no replay can tell whether it affects the result."""
    return path in snapshot.entries and not can_be_put_back(snapshot.entries[path].value)


def _replay_slice(slice_runner: SliceRunner, work: Work, index: int) -> Replay:
    """Fetch and compute a slice again, leaving the weights, buffers and gradients unchanged."""

    def compute() -> Replay:
        batch, rows = slice_runner.precision.prepare(work.fetch(index)), len(work.slices[index])
        fetched = digest_on_device(outline(batch))
        with dry_run(slice_runner):
            seed_all(slice_runner.slice_seed(work, index), slice_runner.precision.device)
            multiplier = slice_runner.loss_multiplier(work.rows)
            measure, gradients = slice_runner.differentiate(batch, work.index_in_epoch, rows, multiplier)
            left = [slice_runner.buffers.changed_by(slice_runner.buffers.take()), slice_runner.mutations.take(rows)]
        result = digest_on_device([measure.loss, measure.weight, gradients, left])
        return Replay(fetched, result, list(measure.extra.get("items", ())))

    return strictly(compute)


def _replay_fetch(slice_runner: SliceRunner, work: Work, index: int) -> Replay:
    return Replay(digest_on_device(outline(work.fetch(index))), "", [])


@contextmanager
def _layer_outputs(model: nn.Module) -> Iterator[list[tuple[str, str]]]:
    """Each layer's name with a checksum of its output, in the order in which they finish."""
    found: list[tuple[str, str]] = []

    def keep(name: str, _: nn.Module, __: Any, output: Any) -> None:
        found.append((name, digest_on_device(output)))

    layers = [(name, layer) for name, layer in model.named_modules() if not isinstance(layer, torch.jit.ScriptModule)]
    handles = [layer.register_forward_hook(partial(keep, name or type(layer).__name__)) for name, layer in layers]
    try:
        with torch.compiler.set_stance("force_eager"):
            yield found
    finally:
        for handle in handles:
            handle.remove()


class WasRead(BaseException):
    """Raised when a step reads watched state. Not an Exception, so that the user's handlers do not catch it."""


class Unread:
    def _accept(self, *_: Any, **__: Any) -> "Unread":
        return self

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise WasRead

    __add__ = __radd__ = __iadd__ = __sub__ = __isub__ = __setitem__ = _accept
    append = appendleft = extend = add = update = clear = add_ = copy_ = fill_ = zero_ = _accept
    __getattr__ = __getitem__ = __len__ = __iter__ = __contains__ = __call__ = __bool__ = __hash__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __str__ = __format__ = _refuse
