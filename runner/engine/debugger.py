"""pdb in a training process. The terminal is the supervisor's, and no deadline runs while that waits for a line."""

import io
import pdb
import sys
import traceback
from collections.abc import Callable
from typing import Any

from runner.engine.device.capture import prevent_capture
from runner.engine.step import logger_calls
from runner.runtime.process import Process


class Terminal(io.StringIO):
    """The debugger's terminal. Output is buffered and sent to the supervisor when a line is requested."""

    def __init__(self, process: Process, has_raised: bool = False) -> None:
        super().__init__()
        self._process, self._has_raised = process, has_raised

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        text = self.getvalue()
        self.truncate(self.seek(0))
        return str(self._process.ask("prompt", "in the debugger", text=text, has_raised=self._has_raised)["line"])


def serve_breakpoints(process: Process) -> None:
    """Make `breakpoint()` open a debugger on the first replica, except during the engine's dry runs."""

    def set_trace(*_: Any, **__: Any) -> None:
        prevent_capture("the step has a breakpoint")
        if process.member.rank == 0 and ((calls := logger_calls.current()) is None or calls.counts):
            _debugger(Terminal(process)).set_trace(sys._getframe(1))  # noqa: SLF001

    pdb.set_trace = set_trace


def post_mortem(process: Process, error: BaseException, text: str, is_users: Callable[[str], bool]) -> None:
    """Open a debugger in the user's innermost frame, since an error often comes from deep inside torch."""
    terminal = Terminal(process, has_raised=True)
    terminal.write(f"{process.member} has raised:\n{text}\n")
    frames = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    debugger = _debugger(terminal)
    if depth := next((depth for depth, file in enumerate(reversed(frames)) if is_users(file)), 0):
        debugger.cmdqueue.append(f"up {depth}")
    debugger.reset()
    debugger.interaction(None, error.__traceback__)


def _debugger(terminal: Terminal) -> pdb.Pdb:
    return pdb.Pdb(stdin=terminal, stdout=terminal, nosigint=True)
