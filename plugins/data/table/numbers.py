"""Numbers as people write them: with either decimal mark, grouped digits, a currency, a percent sign or a magnitude."""

import re
from collections.abc import Sequence
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Floats = NDArray[np.float64]
MARKS = (".", ",")
CURRENCY = re.compile(r"[$€£¥₹]|\b(?:USD|EUR|GBP|CHF)\b")
UNIT = re.compile(rf"%|{CURRENCY.pattern}")
PLAIN = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"
MAGNITUDES = {"k": 3, "thousand": 3, "m": 6, "mm": 6, "mn": 6, "million": 6, "b": 9, "bn": 9, "billion": 9}
MAGNITUDES |= {"t": 12, "tn": 12, "trillion": 12}
AMOUNT = re.compile(rf"(.*\d) ?({'|'.join(MAGNITUDES)})\b(.*)", re.IGNORECASE)
# Without a currency, 5m and 2t would be metres and tonnes, and 85123B a code.
BARE_AMOUNT = r"^[+-]?\d{1,3}([.,]\d+)? ?([kKMB]|bn|thousand|[mb]illion)$"


def _pattern(mark: str, group: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{group} '’]\d{{3}})+|[1-9]\d?(?:[{group}]\d\d)+[{group}]\d{{3}}"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?")


PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def parse_number(text: str, mark: str) -> float:
    """Parse a number with this decimal mark, or return NaN."""
    text = re.sub(r"^([+-]) ", r"\1", " ".join(UNIT.sub("", text, count=1).replace("−", "-").split()))
    if text[:1] + text[-1:] == "()":  # Accountants' negatives.
        text = "-" + text[1:-1].strip()
    elif text.endswith("-"):
        text = "-" + text[:-1]
    if not PATTERNS[mark].fullmatch(text):
        return np.nan
    return float(re.sub(rf"[^\d{mark}eE+-]", "", text).replace(",", "."))


def parse_amount(text: str, mark: str) -> float:
    """A number with a magnitude, as $56.7M or 410K. NaN for any other text."""
    found = AMOUNT.fullmatch(text)
    if not found or not (CURRENCY.search(text) or re.match(BARE_AMOUNT, text)):
        return np.nan
    # In decimal, so that it gives the bits of the number written out.
    return float(Decimal(repr(parse_number(found[1] + found[3], mark))).scaleb(MAGNITUDES[found[2].lower()]))


def parse_numbers(values: Sequence[str] | pa.Array, mark: str, amounts: bool = False) -> Floats:
    texts = values if isinstance(values, pa.Array) else pa.array(values, pa.string())
    plain = pc.match_substring_regex(texts, PLAIN if mark == "." else r"^[+-]?[0-9]+$")
    parsed = pc.cast(pc.if_else(plain, pc.utf8_ltrim(texts, "+"), "nan"), pa.float64()).to_numpy().copy()
    # The slow Python parser skips plain numbers, words, and decimals whose point cannot separate thousands.
    others = matching(texts, r"^[^a-df-z]*[0-9][^a-df-z]*$") & ~plain.to_numpy(zero_copy_only=False)
    others &= ~matching(texts, r"^[+-]?[0-9]*\.([0-9]{1,2}|[0-9]{4,})$")
    parsed[others] = [parse_number(text, mark) for text in pc.filter(texts, others).to_pylist()]
    if amounts:
        others = np.isnan(parsed) & matching(texts, rf"(?i)\d ?({'|'.join(MAGNITUDES)})\b")
        parsed[others] = [parse_amount(text, mark) for text in pc.filter(texts, others).to_pylist()]
    return np.where(np.isfinite(parsed), parsed, np.nan)


def units(texts: pa.Array) -> set[str]:
    return set(UNIT.findall(" ".join(pc.filter(texts, ~matching(texts, PLAIN)).to_pylist())))


def matching(texts: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)


def share_matching(texts: pa.Array, pattern: str) -> float:
    return float(matching(texts, pattern).mean())
