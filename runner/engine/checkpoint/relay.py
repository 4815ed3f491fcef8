"""Run folder access for a leader that has taken over on another host. The supervisor writes on its behalf."""

import base64
import io
from pathlib import Path
from typing import Any

import torch

from runner.runtime.process import Process

PIECE_BYTES = 2**20


def is_needed(path: Path) -> bool:
    """Whether the path lies in a run folder that this host lacks."""
    process = Process.current
    return bool(process and process.assignment.is_remote and path.is_relative_to(str(process.assignment.run_folder)))


def save(content: Any, path: Path) -> None:
    _ask("open", name=_name(path))
    try:
        with io.BufferedWriter(_Pieces(), PIECE_BYTES) as file:
            torch.save(content, file)
    except Exception:
        _ask("abandon")
        raise
    _ask("close")


def remove(path: Path) -> None:
    _ask("remove", name=_name(path))


def sync() -> None:
    """Wait until the supervisor has received everything from this process, and flushed the history to disk."""
    _ask("sync")


class _Pieces(io.RawIOBase):
    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        piece = memoryview(data)[:PIECE_BYTES]
        _ask("write", data=base64.b64encode(piece).decode())
        return len(piece)


def _name(path: Path) -> str:
    assert Process.current
    return str(path.relative_to(str(Process.current.assignment.run_folder)))


def _ask(action: str, **content: Any) -> None:
    assert Process.current
    Process.current.ask("folder", "saving through the first task", action=action, **content)
