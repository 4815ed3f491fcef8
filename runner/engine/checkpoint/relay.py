"""Run folder access for a leader that has taken over on another host. The supervisor writes on its behalf."""

from pathlib import Path
from typing import Any

import torch

from runner.comm.transfer import sending
from runner.runtime.process import Process


def is_needed(path: Path) -> bool:
    """Whether the path lies in a run folder that this host lacks."""
    process = Process.current
    return bool(process and process.assignment.is_remote and path.is_relative_to(str(process.assignment.run_folder)))


def save(content: Any, path: Path) -> None:
    try:
        with sending(_name(path), lambda piece: _ask("write", data=piece)) as file:
            torch.save(content, file)
    except Exception:
        _ask("abandon")
        raise


def remove(path: Path) -> None:
    _ask("remove", name=str(_name(path)))


def sync() -> None:
    """Wait until the supervisor has received everything from this process, and flushed the history to disk."""
    _ask("sync")


def _name(path: Path) -> Path:
    assert Process.current
    return path.relative_to(str(Process.current.assignment.run_folder))


def _ask(action: str, **content: Any) -> None:
    assert Process.current
    Process.current.ask("folder", "saving through the first task", action=action, **content)
