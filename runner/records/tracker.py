"""A logger plugin on a thread of its own, so that it can neither slow a run nor stop it."""

import queue
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.config.build import build
from runner.contracts import Config, Logger, RunInfo

CLOSE_SECONDS = 120


def sweep_group(folder: str | Path) -> str:
    """What a logger calls the sweep in this folder. Two parts, since the default folder is a date and then a time."""
    path = Path(folder)
    return "/".join(path.relative_to(path.anchor).parts[-2:])


class Tracker:
    """Serves one run, or one sweep's table."""

    def __init__(self, node: Config, warn: Callable[[str], None]) -> None:
        self._logger: Logger | None = build("logger", node) if node else None
        self._warn = warn
        self._calls: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._farewell: str | None = None
        self._thread = threading.Thread(target=self._work, daemon=True)

    def open(self, run: RunInfo) -> None:
        if self._logger is not None and self._thread.ident is None:
            self._calls.put(("open", run))
            self._thread.start()

    def log(self, record: Config) -> None:
        if self._thread.is_alive():
            self._calls.put(("log", record))

    def close(self, summary: Config, hurried: Callable[[], bool]) -> str | None:
        self._calls.put(("close", summary))
        return self._await_farewell(hurried)

    def publish_table(
        self, sweep_folder: Path, group: str, header: list[str], rows: list[list[Any]], run: RunInfo
    ) -> str | None:
        """Add a sweep's table to `run`, one of its jobs that has ended. Returns a line for the user."""
        if not hasattr(self._logger, "publish_table"):
            return None
        self._calls.put(("publish_table", replace(run, sweep=group or sweep_group(sweep_folder)), header, rows))
        self._thread.start()
        return self._await_farewell(lambda: False)

    def _await_farewell(self, hurried: Callable[[], bool]) -> str | None:
        deadline = time.monotonic() + CLOSE_SECONDS
        while self._thread.is_alive() and not hurried():
            if time.monotonic() > deadline:
                return f"The logger did not finish within {CLOSE_SECONDS} s. The run folder holds everything."
            self._thread.join(0.1)
        return self._farewell

    def _work(self) -> None:
        method, warned = "open", False
        while method in ("open", "log"):
            method, *arguments = self._calls.get()
            try:
                self._farewell = getattr(self._logger, method)(*arguments)
            except Exception as error:
                if not warned:
                    self._warn(f"The logger failed: {error}\nThe run goes on, and its folder holds everything.")
                warned = True
                if method == "open":
                    return
