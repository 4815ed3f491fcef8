"""Logger calls in a slice. They travel with its report, so they arrive once, whichever process computed it."""

import threading
from collections.abc import Iterable
from typing import Any

from runner.contracts import Measure
from runner.engine.step.reports import Report

KEY = "logger_calls"
_thread = threading.local()


class SliceCalls:
    """A context that collects a slice's logger calls. They are skipped unless `counts` is true."""

    def __init__(self, counts: bool) -> None:
        self.counts = counts
        self.made: list[Any] = []

    def __enter__(self) -> "SliceCalls":
        self._outer, _thread.calls = current(), self
        return self

    def __exit__(self, *_: object) -> None:
        _thread.calls = self._outer

    def added_to(self, measure: Measure) -> Measure:
        return measure._replace(extra={**measure.extra, KEY: self.made}) if self.made else measure


def current() -> SliceCalls | None:
    """The current slice's calls, or None in a hook."""
    return getattr(_thread, "calls", None)


def carried_by(reports: Iterable[Report]) -> list[Any]:
    return [call for report in reports for call in report.extra.get(KEY, ())]
