"""Showing the progress of slow work in a plugin, such as a download."""

from runner.launch.process import Process


def report(label: str, done: int, total: int | None, unit: str = "B") -> None:
    """Move the user's progress bar. Each call also tells the watchdog that this process is not stuck."""
    if process := Process.current:
        process.at(process.phase)
        process.emit("progress", label=label, done=done, total=total, unit=unit)


def still_working() -> None:
    """Tell the watchdog that this process is not stuck."""
    if process := Process.current:
        process.at(process.phase)
