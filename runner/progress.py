"""What a plugin can tell the user and the watchdog while it works. Outside a run, these do nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

process: Any = None
"""The `runner.engine.Process` that this is, if it is one."""


def report(label: str, done: int, total: int | None, unit: str = "B") -> None:
    """Move the user's progress bar. Each call also tells the watchdog that this process is not stuck."""
    if process:
        still_working()
        process.emit("progress", label=label, done=done, total=total, unit=unit)


def still_working() -> None:
    """Tell the watchdog that this process is not stuck."""
    if process:
        process.at(process.phase)


@contextmanager
def doing(phase: str) -> Iterator[None]:
    """What the watchdog says of this process if it gets stuck in the block, or fails there."""
    before = process and process.phase
    if process:
        process.at(phase)
    yield
    if process:
        process.at(before)


def warn(text: str) -> None:
    """The same text is shown once, however often and from however many processes it comes."""
    if process:
        process.note(text)
