"""Where a process is, kept in shared memory so that it can be read even while the process is frozen."""

import mmap
import os
import struct
from typing import Any

_BEATS = struct.Struct("q")
_PLACE = struct.Struct("qq?96s")
SIZE = _BEATS.size + _PLACE.size

STARTING = "starting"
LOADING = "loading the data and the model"
SCRIPT = "running the script"


class Heartbeat:
    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, SIZE)
        self._memory = mmap.mmap(descriptor, SIZE)
        self._ticks = self._beats = 0

    def beat(self) -> None:
        """Show that the process is scheduled, whatever its main thread does."""
        self._beats += 1
        _BEATS.pack_into(self._memory, 0, self._beats)

    def tick(self, step: int, phase: str, waiting: bool) -> None:
        """Show that the main thread has moved on."""
        self._ticks += 1
        _PLACE.pack_into(self._memory, _BEATS.size, self._ticks, step, waiting, phase.encode())

    def read(self) -> dict[str, Any]:
        (beats,) = _BEATS.unpack_from(self._memory, 0)
        ticks, step, waiting, phase = _PLACE.unpack_from(self._memory, _BEATS.size)
        phase = phase.rstrip(b"\0").decode(errors="replace") or STARTING
        return {"beats": beats, "ticks": ticks, "step": step, "waiting": waiting, "phase": phase}
