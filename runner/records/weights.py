"""Finding a stored run's final, best or last weights."""

from collections.abc import Sequence
from pathlib import Path

from runner.errors import InputError, suggest
from runner.records.folder import BEST, CHECKPOINTS, STEP_FILES, WEIGHTS, StoredRun, step_checkpoints
from runner.records.remote.fetching import fetch

FILES = {"final": WEIGHTS, "best": f"{CHECKPOINTS}/{BEST}", "last": STEP_FILES}
WEIGHTS_CHOICES = tuple(FILES)


def weights_file(stored: StoredRun, which: str, choices: Sequence[str], option: str) -> Path:
    """The file of the weights `which`, one of `choices`. `option` is the flag that selects them, for messages."""
    if which not in choices:
        raise InputError(f"{option}{which!r} is not a choice. {suggest(str(which), choices)}")
    fetch(stored.path, [FILES[which]], newest=1)
    present = _present(stored)
    if which in present:
        return present[which]
    status = stored.summary["status"]
    may_yet_validate = status != "finished" and "val" in stored.summary.get("data", ["val"])
    if which == "best" and not stored.summary.get("best") and not may_yet_validate:
        fault = "it has no validation score to pick them by. Train with validation rows and a task.monitor"
    elif status != "finished":
        fault = f"it is {status}. Resume it first"
    else:
        fault = "their file is missing. Restore it"
    others = [name for name in choices if name in present]
    alternative = f", or pass {option}{' or '.join(others)}" if others else ""
    raise InputError(f"{stored.shown} has no {which} weights: {fault}{alternative}.")


def _present(stored: StoredRun) -> dict[str, Path]:
    files = {"best": stored.path / CHECKPOINTS / BEST}
    if stored.summary["status"] == "finished":  # A run that is being made longer still has the file of its earlier end.
        files["final"] = stored.path / WEIGHTS
    if checkpoints := step_checkpoints(stored.path):
        files["last"] = checkpoints[-1]
    return {name: path for name, path in files.items() if path.is_file()}
