"""Whether the user has asked that a run not be uploaded."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.files import ours, remove, write_text

from ..common import read_json
from . import session

STORED = "wandb/mode"
MODES = ("offline", "disabled")


def asked(run_folder: Path | None = None) -> str | None:
    """The mode that wandb's settings request now, here or in the run's working folder.

    A session reads the files and the environment only once, and misses what `wandb offline` writes under WANDB_DIR.
    """
    folders = {os.getcwd(), os.environ.get("WANDB_DIR"), _working_folder(run_folder) if run_folder else None}
    users = os.path.join(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb", "settings")
    found = []
    with session.LOCK:
        import wandb

        for folder in filter(None, folders):
            now = wandb.Settings(root_dir=folder, settings_system=users, quiet=True)
            now.update_from_system_settings()
            now.update_from_env_vars(dict(os.environ))
            found.append(now)
    return mode_of(*found)


def mode_of(*settings: Any) -> str | None:
    """The strictest mode among wandb's `settings`, if any of them uploads nothing."""
    modes = {one.mode for one in settings}
    if "disabled" in modes:
        return "disabled"
    return "offline" if modes & {"offline", "dryrun"} else None


def stored(run_folder: Path) -> str | None:
    """The mode that the user chose when the run last started."""
    if not (file := run_folder / STORED).exists():
        return None
    return "disabled" if file.read_bytes().strip() == b"disabled" else "offline"


def store(run_folder: Path, mode: str) -> None:
    file = run_folder / STORED
    with suppress(OSError):  # A full disk is reported by the checkpoint that it fails.
        if mode in MODES:
            write_text(ours(file), f"{mode}\n")
        else:
            remove([file])


def _working_folder(run_folder: Path) -> str | None:
    folder = read_json(run_folder / "summary.json").get("working_folder")
    return folder if folder and os.path.isdir(folder) else None
