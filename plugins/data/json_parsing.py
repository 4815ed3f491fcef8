"""Parsing JSON with helpful errors, and with a limit on its depth, beyond which parsers overflow their stacks."""

import json
import re
from typing import Any

import numpy as np

from runner.errors import InputError

MAX_DEPTH = 100
ALL_BUT_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^][{}"]+')
COMMENT = r"(?://|#|/\*|--)"


def parse_json(content: str | bytes, first_line: int = 1) -> Any:
    """Parse one line of JSON Lines, or a whole document. `first_line` is where it starts in its file."""
    check_nesting(content.decode(errors="replace") if isinstance(content, bytes) else content, f"line {first_line}")
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        text, line = error.doc, first_line + error.lineno - 1
        found = text[error.pos : error.pos + 40].strip()
        if re.match(COMMENT, found):
            raise InputError(f"line {line} has a comment, {found!r}, which JSON does not allow. Delete it.") from error
        remedy = "Delete the comma after the last item." if re.search(r",\s*[}\]]*\s*$", text) else "Correct it."
        raise InputError(
            f"line {line} is not valid JSON at column {error.colno}, {found!r}: {error.msg.removesuffix(' at')}.\n"
            f"{remedy} JSON Lines needs one complete object on each line."
        ) from error
    except ValueError as error:  # Invalid UTF-8, or an integer of thousands of digits.
        raise InputError(f"line {first_line} cannot be read: {error}. Correct it, and save it as UTF-8.") from error


def check_nesting(text: str, place: str) -> None:
    if text.count("[") + text.count("{") > MAX_DEPTH:
        brackets = np.frombuffer(ALL_BUT_BRACKETS.sub("", text).encode(), np.uint8)
        if np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum().max(initial=0) > MAX_DEPTH:
            raise InputError(f"{place} is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it.")
