"""SIGTERM, SIGHUP, SIGUSR1 and Ctrl-C, as flags that the supervisor polls."""

import signal
import threading
from collections.abc import Callable
from typing import Any, Self


class Interruption:
    def __init__(self) -> None:
        self.number: int | None = None
        """The first signal that came."""
        self.urgent = False
        """Whether to stop at once, without finishing the step."""
        self.requeue: Callable[[], None] = lambda: None
        """For a launcher that requeues its own jobs. It is called once an unfinished run is saved."""
        self._previous: dict[int, Any] = {}

    @property
    def code(self) -> int:
        """The exit status after the signal, as a shell would give it."""
        return 128 + (self.number or 0)

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            # nohup ignores the first, and submitit or a caller may have a use for the second.
            numbers += [one for one in (signal.SIGHUP, signal.SIGUSR1) if signal.getsignal(one) == signal.SIG_DFL]
            self._previous = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _: object) -> None:
        # Only a second Ctrl-C is urgent: Slurm may send SIGTERM twice.
        self.urgent |= self.number is not None and number == signal.SIGINT
        self.number = self.number or number
