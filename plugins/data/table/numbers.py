"""Numbers as people write them: with either decimal mark, grouped digits, a currency or a percent sign."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Floats = NDArray[np.float64]
MARKS = (".", ",")
UNIT = re.compile(r"[$€£¥₹%]|\b(?:USD|EUR|GBP|CHF)\b")
PLAIN = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"


def _pattern(mark: str, group: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{group} '’]\d{{3}})+|[1-9]\d?(?:[{group}]\d\d)+[{group}]\d{{3}}"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?")


PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def parse_number(text: str, mark: str) -> float:
    """NaN if `text` is no number with this decimal mark."""
    text = re.sub(r"^([+-]) ", r"\1", " ".join(UNIT.sub("", text, count=1).replace("−", "-").split()))
    if text[:1] + text[-1:] == "()":  # Accountants' negatives.
        text = "-" + text[1:-1].strip()
    elif text.endswith("-"):
        text = "-" + text[:-1]
    if not PATTERNS[mark].fullmatch(text):
        return np.nan
    return float(re.sub(rf"[^\d{mark}eE+-]", "", text).replace(",", "."))


def parse_numbers(values: Sequence[str], mark: str) -> Floats:
    texts = pa.array(values, pa.string())
    pattern = PLAIN if mark == "." else r"^[+-]?[0-9]+$"
    plain = pc.match_substring_regex(texts, pattern)
    parsed = pc.cast(pc.if_else(plain, pc.utf8_ltrim(texts, "+"), "nan"), pa.float64()).to_numpy().copy()
    others = pc.and_not(pc.match_substring_regex(texts, r"^[^a-df-z]*[0-9][^a-df-z]*$"), plain)
    for index in np.flatnonzero(others.to_numpy(zero_copy_only=False)).tolist():
        parsed[index] = parse_number(values[index], mark)
    return np.where(np.isfinite(parsed), parsed, np.nan)


def units(values: Sequence[str]) -> set[str]:
    return set(UNIT.findall(" ".join(values)))
