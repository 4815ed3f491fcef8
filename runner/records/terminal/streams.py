"""Wrappers for stdout and stderr that survive a closed pipe, as after `| head`, and escape control characters."""

import logging
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

from runner.errors import is_full_disk

# Control characters except tabs and line breaks, characters that reverse the text direction, and undecodable bytes.
CONTROLS = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """Escape each control character as Python would."""
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


class TolerantStream:
    """A text stream that discards its output once a write has failed."""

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
            # Redirect the descriptor itself, or the flush at exit and our child processes would fail too.
            with suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
                if not isinstance(error, BrokenPipeError):  # Unlike a closed pipe, a full disk is worth a warning.
                    os.write(2, f"Warning: the output cannot be written: {error.strerror}.\n".encode())


class PlainText(TolerantStream):
    """A stream that escapes terminal control codes, since any text may come from a file. `raw` does not."""

    def __init__(self, stream: Any) -> None:
        self.raw: Any = stream.raw if isinstance(stream, PlainText) else TolerantStream(stream)
        super().__init__(self.raw)

    def write(self, text: str) -> int:
        super().write(visible(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def isatty(self) -> bool:
        """False, so that libraries print no colour codes."""
        return False


@contextmanager
def quiet_loggers() -> Iterator[None]:
    """Silence the traceback that wandb's log and TensorBoard's threads would print for each write to a full disk."""
    raises, hook = logging.raiseExceptions, threading.excepthook
    logging.raiseExceptions = False
    threading.excepthook = lambda failure: None if is_full_disk(failure.exc_value) else hook(failure)
    try:
        yield
    finally:
        logging.raiseExceptions, threading.excepthook = raises, hook


@contextmanager
def tolerant_streams() -> Iterator[None]:
    """Wrap both streams for a whole command, which also covers what Hydra, argparse and loggers print."""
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
