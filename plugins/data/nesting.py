"""The limit on JSON's depth, beyond which parsers overflow their stacks."""

import re

import numpy as np

from runner.errors import InputError

MAX_DEPTH = 100
ALL_BUT_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^][{}"]+')


def check_nesting(text: str, place: str) -> None:
    if text.count("[") + text.count("{") > MAX_DEPTH:
        brackets = np.frombuffer(ALL_BUT_BRACKETS.sub("", text).encode(), np.uint8)
        if np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum().max(initial=0) > MAX_DEPTH:
            raise InputError(f"{place} is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it.")
