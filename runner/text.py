"""Formatting for messages."""

import os
import re
import sys
from collections.abc import Sequence
from typing import Any

# The path of a URL's local working copy, as runner.config.places builds it.
WORKING_COPY = re.compile(r"(?P<root>.*/remote-[0-9a-f]{8})/(?P<protocol>[\w+.-]+)@(?P<rest>.*)", re.DOTALL)


def program() -> str:
    """The command as the user has typed it. Only `lockstep` works if Lockstep has an environment of its own."""
    return "lockstep" if sys.argv and os.path.basename(sys.argv[0]) == "lockstep" else "python -m runner"


def counted(number: int, noun: str) -> str:
    plural = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def first_few(names: Sequence[str], most: int = 4) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def url_of(path: str | os.PathLike[str]) -> str | None:
    """The URL of which `path` is the working copy, if it is one."""
    found = WORKING_COPY.fullmatch(os.fspath(path))
    return f"{found['protocol']}://{found['rest']}" if found else None


def shown_path(path: str | os.PathLike[str], local: bool = False) -> str:
    """A path for messages: its URL, or a relative path if there is a simple one. With `local`, never a URL."""
    relative = os.path.relpath(path)
    return (None if local else url_of(path)) or (os.fspath(path) if relative.startswith("..") else relative)


def number(value: float | None) -> str:
    if value is None:  # As JSON stores a number that is not finite.
        return "nan"
    return str(value) if isinstance(value, int) else f"{value:.6g}"


def shown(value: Any) -> str:
    """A value as it would be typed in an override."""
    if isinstance(value, list):
        return f"[{','.join(map(shown, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)
