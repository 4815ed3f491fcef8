"""Running a logger plugin in a background thread, so that it can neither slow a run down nor stop it."""

import json
import queue
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from runner.config.build import build
from runner.config.identity import is_setting_key, key_of
from runner.config.job import Job
from runner.config.secrets import REFERENCE, concealed, map_text
from runner.contracts import ClientInfo, Config, Logger, RunInfo
from runner.errors import InputError

CLOSE_SECONDS = 120
LABELS = ("name", "group", "tags")


def run_info(job: Job, summary: Config, folder: Path) -> RunInfo:
    name = job.name or " ".join(summary["overrides"]) or "default"
    sweep = _sweep_name(Path(job.sweep)) if job.sweep else None
    shared = [item for item in summary["overrides"] if is_setting_key(key_of(item))]
    extra = {"setting": summary.get("setting") or " ".join(shared) or "default", "choices": job.choices}
    extra |= {"experiment_hash": summary["experiment_hash"]} if "experiment_hash" in summary else {}
    resumed = job.earlier is not None
    return RunInfo(summary["id"], folder, job.config, name, job.choices["strategy"], sweep, extra, resumed)


def for_another_host(node: Config) -> Config:
    """The logger's config, including the settings that it takes from this host's environment."""
    return _with_settings(node, "for_another_host")


def for_a_rerun(node: Config, folder: Path) -> Config:
    """The logger's config, including the settings that the run in `folder` took from its environment."""
    return _with_settings(node, "for_a_rerun", folder)


def _with_settings(node: Config, method: str, *arguments: Any) -> Config:
    logger = _built(node)
    try:
        return node | getattr(logger, method)(*arguments) if hasattr(logger, method) else node
    except Exception as error:
        raise InputError(f"The logger's settings cannot be read: {error}\nFix them, or set logger=none.") from error


def _built(node: Config) -> Any:
    """Build the logger. Everyone in the project sees a run's labels, so these show variables' names, not values."""
    labels = {key: map_text(partial(REFERENCE.sub, r"$\1"), node[key]) for key in LABELS if key in node}
    return build("logger", node | labels) if node else None


def _sweep_name(folder: Path) -> str:
    """The folder's last two parts, since the default folder is a date and then a time."""
    return "/".join(folder.relative_to(folder.anchor).parts[-2:])


class Call(NamedTuple):
    method: str
    arguments: Sequence[object]


class Tracker:
    """Queues calls to a logger, for one run or for one sweep's table.

    `close` and `publish_table` return the logger's message for the user. They stop waiting once `hurried` is true.
    """

    def __init__(self, node: Config, warn: Callable[[str], None]) -> None:
        self._logger: Logger | None = _built(node)
        self._sends_samples = node.get("log_samples") and hasattr(self._logger, "log_samples")
        self._warn: Callable[[str], None] = lambda text: warn(concealed(text))
        self._calls: queue.SimpleQueue[Call] = queue.SimpleQueue()
        self._first: Call
        """The thread's first call. The queue may already hold calls that the user's code made before the run opened."""
        self._refusals: set[type] = set()
        self._final_message: str | None = None
        self._thread = threading.Thread(target=self._work, daemon=True)

    def client(self, run: RunInfo) -> ClientInfo | None:
        try:
            return self._logger.client(run) if hasattr(self._logger, "receive") else None  # type: ignore[union-attr]
        except Exception as error:
            self._warn(f"The logger cannot take calls from your code: {error}")
            return None

    def open(self, run: RunInfo) -> None:
        """Open the logger's run. Later calls do nothing."""
        if self._logger is not None and self._thread.ident is None:
            self._start(Call("open", [run]))

    def log(self, record: Config) -> None:
        if self._thread.is_alive():
            self._calls.put(Call("log", [record]))

    def log_samples(self, step: int, samples: list[Config]) -> None:
        if self._thread.is_alive() and self._sends_samples:
            self._calls.put(Call("log_samples", [step, samples]))

    def receive(self, text: str, step: int) -> None:
        """Queue a message from the logger's client."""
        if self._thread.ident is None or self._thread.is_alive():
            self._calls.put(Call("receive", [text, step]))

    def close(self, summary: Config, hurried: Callable[[], bool]) -> str | None:
        self._calls.put(Call("close", [summary]))
        return self._await_final_message(hurried)

    def publish_table(
        self, run: RunInfo, header: list[str], rows: list[list[Any]], hurried: Callable[[], bool]
    ) -> str | None:
        """Add a sweep's table to `run`, one of its jobs that has ended."""
        if not hasattr(self._logger, "publish_table"):
            return None
        self._start(Call("publish_table", [run, header, rows]))
        return self._await_final_message(hurried)

    def _start(self, first: Call) -> None:
        self._first = first
        self._thread.start()

    def _await_final_message(self, hurried: Callable[[], bool]) -> str | None:
        deadline = time.monotonic() + CLOSE_SECONDS
        while self._thread.is_alive() and not hurried():
            if time.monotonic() > deadline:
                return f"The logger did not finish within {CLOSE_SECONDS} s. The run folder holds everything."
            self._thread.join(0.1)
        return self._final_message

    def _receive(self, text: Any, step: Any) -> None:
        try:
            self._logger.receive(json.loads(text), step)  # type: ignore[union-attr]
        except Exception as error:
            if type(error) not in self._refusals:
                self._refusals.add(type(error))
                self._warn(f"The logger refused a call that your code made at step {step}: {error}")

    def _work(self) -> None:
        warned = False
        for method, arguments in chain([self._first], iter(self._calls.get, None)):
            if method == "receive":
                self._receive(*arguments)
                continue
            try:
                self._final_message = getattr(self._logger, method)(*arguments)
            except Exception as error:
                if not warned:
                    self._warn(f"The logger failed: {error}\nThe run goes on, and its folder holds everything.")
                warned = True
                if method == "open":
                    return
            if method in ("close", "publish_table"):
                return
