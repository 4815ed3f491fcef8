"""Dates and times, as seconds since 1970. A time without a zone counts as UTC."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime

import numpy as np

from .numbers import Floats

ORDERS = ("dmy", "mdy")
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
TIME = r"(?:[t ,]+(?P<h>\d\d?):(?P<n>\d\d)(?::(?P<s>\d\d(?:\.\d+)?))? ?(?P<half>[ap]m)?)?"
ZONE = r" ?(?:z|utc|gmt|(?P<sign>[+-])(?P<zh>\d\d):?(?P<zn>\d\d)?)?"
WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
MONTH, DAY, YEAR = rf"(?P<m>{'|'.join(MONTHS)})[a-z]{{0,6}}\.?", r"(?P<d>\d\d?)(?:st|nd|rd|th)?", r"(?P<y>\d{4}|\d\d)"
NAMED = (
    r"(?P<y>\d{4})[-/.](?P<m>\d\d?)[-/.](?P<d>\d\d?)",
    rf"{WEEKDAY}{DAY}\.?[- /]{MONTH},?[- /]{YEAR}",
    rf"{WEEKDAY}{MONTH} {DAY},? {YEAR}",
)
NUMBERED = {
    "dmy": rf"(?P<d>\d\d?)[-/.] ?(?P<m>\d\d?)[-/.] ?{YEAR}",
    "mdy": rf"(?P<m>\d\d?)[-/.] ?(?P<d>\d\d?)[-/.] ?{YEAR}",
}
PATTERNS = {order: [re.compile(form + TIME + ZONE) for form in (*NAMED, NUMBERED[order])] for order in ORDERS}


def parse_date(text: str, order: str) -> float:
    """Parse a date with this order of day and month, or return NaN."""
    text = " ".join(text.lower().split())
    found = next(filter(None, (pattern.fullmatch(text) for pattern in PATTERNS[order])), None)
    if found is None:
        return np.nan
    year, hour = int(found["y"]), int(found["h"] or 0)
    if len(found["y"]) == 2:
        year += 2000 if year < 69 else 1900  # The POSIX rule.
    if found["half"]:
        hour = hour % 12 + 12 * (found["half"] == "pm")
    month = int(found["m"]) if found["m"].isdigit() else MONTHS.index(found["m"]) + 1
    try:
        moment = datetime(year, month, int(found["d"]), hour, int(found["n"] or 0), tzinfo=UTC)
    except ValueError:
        return np.nan
    offset = 3600 * int(found["zh"] or 0) + 60 * int(found["zn"] or 0)
    return moment.timestamp() + float(found["s"] or 0) + (offset if found["sign"] == "-" else -offset)


def parse_dates(values: Sequence[str], order: str) -> Floats:
    return np.array([parse_date(value, order) if len(value) < 64 else np.nan for value in values], dtype=np.float64)
