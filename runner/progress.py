"""Progress reports and warnings for plugins. Outside a run, these functions do nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

process: Any = None
"""The current `runner.engine.Process`, or None outside a run's processes."""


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
    """Name the phase that is reported if this process gets stuck in the block, or fails there."""
    before = process and process.phase
    if process:
        process.at(phase)
    yield
    if process:
        process.at(before)


def warn(text: str) -> None:
    """Show a warning. The same text appears once, however many calls or processes send it."""
    if process:
        process.note(text)
