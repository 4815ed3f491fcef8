"""A logger plugin on a thread of its own, so that it can neither slow a run nor stop it."""

import queue
import threading
from collections.abc import Callable
from typing import Any

from runner.config.build import build
from runner.contracts import Config, Logger, RunInfo

CLOSE_SECONDS = 120


class Tracker:
    def __init__(self, node: Config, warn: Callable[[str], None]) -> None:
        self._logger: Logger | None = build("logger", node) if node else None
        self._warn = warn
        self._calls: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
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
        for _ in range(CLOSE_SECONDS * 10):
            if not self._thread.is_alive() or hurried():
                return self._farewell
            self._thread.join(0.1)
        return f"The logger did not finish within {CLOSE_SECONDS} s. The run folder holds everything."

    def _work(self) -> None:
        method, warned = None, False
        while method != "close":
            method, argument = self._calls.get()
            try:
                self._farewell = getattr(self._logger, method)(argument)
            except Exception as error:
                if not warned:
                    self._warn(f"The logger failed: {error}\nThe run goes on, and its folder holds everything.")
                warned = True
                if method == "open":
                    return
