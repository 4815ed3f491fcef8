"""What to capture, and how many slices to run at once. Nothing here touches a device."""

from collections.abc import Hashable
from typing import NamedTuple

from runner.schedule import is_audited

MAX_STREAMS = 8
MAX_SHAPES = 32
MAX_REMEMBERED = 64 * MAX_SHAPES
USABLE_SHARE = 0.8
# Slices that together take less than this share of the GPU are too small to fill it.
SMALL_SHARE = 0.1
# A capture costs about this many eager steps.
WORTHWHILE_STEPS = 10
MAX_WASTED_CAPTURES = 3


class Memory(NamedTuple):
    """What a slice needs, and what the GPU has, in bytes."""

    slice: int
    """The most that one slice holds at a time."""
    free: int
    total: int

    def share(self, sharers: int) -> "Memory":
        return self._replace(free=self.free // sharers, total=self.total // sharers)

    def shortage(self) -> str:
        return f"a slice takes {self.slice / 2**30:.1f} GiB, and only {self.free / 2**30:.1f} GiB are free"


def is_audit_due(replays: int, has_hooks: bool, ends_epoch: bool) -> bool:
    """Whether to audit a replay. An epoch's last step is audited too, as hooks may then change the model."""
    return is_audited(replays) or (has_hooks and ends_epoch)


def all_fit(held: int, memory: Memory) -> bool:
    """Whether each of `held` slices can keep its memory, with as much again for a call that runs eagerly."""
    return 2 * held * memory.slice <= USABLE_SHARE * memory.free


def concurrency(held: int, memory: Memory) -> int:
    """How many of a replica's `held` slices to run at once. 0 if graphs do not fit."""
    # A graph keeps its memory, and an audit or a slice of another shape needs as much again.
    fitting = int(USABLE_SHARE * memory.free // max(1, memory.slice)) - 1
    streams = min(held, MAX_STREAMS)
    if streams * memory.slice > SMALL_SHARE * memory.total:
        # Large slices gain little from the second half, which would take more memory than one pass over all rows.
        streams = min(streams, max(1, held // 2))
    streams = max(0, min(streams, fitting))
    if streams:  # The fewest that need no more rounds.
        streams = -(-held // -(-held // streams))
    return streams


class Shapes:
    """Chooses shapes to capture: those seen in a second step, by when the optimizer has allocated its state."""

    def __init__(self) -> None:
        self._first_step: dict[Hashable, int] = {}

    def is_due(self, shape: Hashable, step: int, captured: int) -> bool:
        if len(self._first_step) > MAX_REMEMBERED:
            self._first_step.clear()
        return self._first_step.setdefault(shape, step) != step and captured < MAX_SHAPES


class Recaptures:
    """Detects a model that changes so often that capturing graphs again costs more than it saves."""

    def __init__(self) -> None:
        self._wasted = 0

    def is_worthwhile(self, steps_replayed: int) -> bool:
        """Whether to capture again, when graphs are dropped after `steps_replayed` steps."""
        self._wasted = 0 if steps_replayed >= WORTHWHILE_STEPS else self._wasted + 1
        return self._wasted < MAX_WASTED_CAPTURES
