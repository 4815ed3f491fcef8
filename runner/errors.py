"""The failures that are shown as a message, without a traceback."""

import errno
from collections.abc import Iterable, Mapping
from difflib import get_close_matches


class InputError(Exception):
    """A wrong config or input. The message names the key, the value and the remedy. Exit status 2."""


class RunError(Exception):
    """A run cannot continue, for a reason that the message explains in full. Exit status 1."""


class Restart(RunError):
    """The run can continue from its last checkpoint, in new processes with these `trainer` settings."""

    def __init__(self, message: str, settings: Mapping[str, object]) -> None:
        super().__init__(message)
        self.settings = settings


def unwritable(path: object, error: BaseException) -> RunError:
    cause = getattr(error, "strerror", None) or error
    return RunError(f"{path} could not be saved: {cause}.\nFree disk space, or fix the folder's permissions.")


def is_full_disk(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def error_for(code: int, message: str) -> InputError | RunError:
    """The exception that corresponds to a run's exit status."""
    return InputError(message) if code == 2 else RunError(message)


def suggest(word: str, valid: Iterable[str], prefix: str = "") -> str:
    """A sentence that suggests the valid word nearest to `word`, or lists all of them if none is near.

    `prefix` is shown before each word but not compared, since a common prefix makes any two keys look alike.
    """
    valid = sorted(valid)
    if nearest := get_close_matches(word, valid, n=1):
        return f"Did you mean {prefix}{nearest[0]}?"
    return f"Choose from: {', '.join(prefix + name for name in valid)}." if valid else ""


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
