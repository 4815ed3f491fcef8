"""Standard output and error. Nobody may be reading them, as after `| head`, or a terminal may obey what they carry."""

import logging
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

from runner.errors import is_full_disk

# Control characters but for tabs and line breaks, those that reverse the text's direction, and bytes that are no text.
CONTROLS = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """With each control character as Python would write it."""
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


class TolerantStream:
    """A text stream whose output goes nowhere once it cannot be written."""

    def __init__(self, stream: Any) -> None:
        # Python sets a standard stream to None if it was closed at the start.
        self._stream = stream or open(os.devnull, "w", encoding="utf-8", errors="replace")  # noqa: SIM115

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._or_give_up():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._or_give_up():
            self._stream.flush()

    @contextmanager
    def _or_give_up(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # The descriptor itself, or the flush at exit and our child processes would fail in their turn.
            with suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
                if not isinstance(error, BrokenPipeError):  # Such as a full disk, which nobody chose.
                    os.write(2, f"Warning: the output cannot be written: {error.strerror}.\n".encode())


class PlainText(TolerantStream):
    """Any text may come from a file or an override, so none of it commands the terminal. Only `raw` can do that."""

    def __init__(self, stream: Any) -> None:
        self.raw: Any = stream.raw if isinstance(stream, PlainText) else TolerantStream(stream)
        super().__init__(self.raw)

    def write(self, text: str) -> int:
        super().write(visible(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def isatty(self) -> bool:
        """So that libraries leave their colours out."""
        return False


@contextmanager
def quiet_loggers() -> Iterator[None]:
    """A run reports a full disk once. wandb's log and TensorBoard's threads would add a traceback for each write."""
    raises, hook = logging.raiseExceptions, threading.excepthook
    logging.raiseExceptions = False
    threading.excepthook = lambda failure: None if is_full_disk(failure.exc_value) else hook(failure)
    try:
        yield
    finally:
        logging.raiseExceptions, threading.excepthook = raises, hook


@contextmanager
def tolerant_streams() -> Iterator[None]:
    """For a whole command, so that what Hydra, argparse and a logger print is covered too."""
    # A closed standard descriptor would go to the next file or socket that we open, and get stray output.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    stdout: Any = PlainText(sys.stdout)
    stderr: Any = PlainText(sys.stderr)
    with redirect_stdout(stdout), redirect_stderr(stderr), quiet_loggers():
        try:
            yield
        finally:
            stdout.flush()
            stderr.flush()
