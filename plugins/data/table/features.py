"""Each kind of column: how it is recognised, what is learnt from the training rows, and the features it gives."""

import math
import re
import unicodedata
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from runner.errors import InputError

from .columns import Cells, Column
from .numbers import Floats

Spec = dict[str, Any]
DAY = 86400
# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|[^\W\u3040-\u30ff\u4e00-\u9fff]+")
ID_NAME = re.compile(r"(?i:(.*[ _.])?id|index|rowid|unnamed: \d+)|.*[a-z](Id|ID)")
FEWEST_IDENTIFIERS = 20
TEXT_LENGTH = 4.0  # That of 16 distinct words, so that a long text does not need a lower rate than a short one.


def kind_of(column: Column, rows: np.ndarray, max_categories: int) -> str:
    codes = column.codes[rows]
    present, seen = int((codes >= 0).sum()), np.unique(codes[codes >= 0])
    if not present:
        return "empty"
    if column.typed or column.looks_like("number"):
        numbered = len(seen) == present >= FEWEST_IDENTIFIERS and all(map(str.isdigit, column.values))
        return "identifier" if numbered and ID_NAME.fullmatch(column.name) else "number"
    if column.looks_like("date"):
        return "date"
    if len(seen) == 1 and present == len(rows):
        return "constant"
    sample = [column.values[code] for code in seen[:1000]]
    spaced = np.mean([" " in value or not value.isascii() for value in sample]) > 0.5
    wordy = spaced and np.mean([len(WORD.findall(value)) for value in sample]) >= 3
    if wordy and len(seen) > min(present / 2, max_categories):
        return "text"
    return "identifier" if len(seen) >= max(FEWEST_IDENTIFIERS, 0.9 * present) else "category"


def moments(name: str, values: Floats) -> Spec:
    """Sums are exact, so that they do not depend on a host's vector instructions."""
    values = values[~np.isnan(values)]
    if not len(values):
        raise InputError(f"The column {name!r} has no value in the training rows. Give the training more rows.")
    mean = math.fsum(values / len(values)) if values.min() < values.max() else float(values[0])
    largest = float(np.abs(values - mean).max())
    spread = largest and largest * math.sqrt(math.fsum(((values - mean) / largest) ** 2) / len(values))
    return {"mean": mean, "scale": spread or 1.0}


def fit_column(cells: Cells, name: str, kind: str, rows: np.ndarray, max_categories: int, text_features: int) -> Spec:
    """`width` is the number of features, the last of which marks missing cells if the training rows have any.

    Columns that are left out have none.
    """
    column = cells[name]
    codes = column.codes[rows]
    gaps = int((codes < 0).sum())
    spec: Spec = {"name": name, "kind": kind, "missing": gaps, "width": 0}
    if kind in ("number", "date"):
        values = cells.read(name, kind)[rows]
        spec |= {"style": cells.style(name, kind), **moments(name, values), "width": 1 + bool(gaps)}
        if kind == "date":
            spec["timed"] = bool(np.nansum(values % DAY))
            spec["width"] += _calendar(np.zeros(1), spec["timed"]).shape[1]
    elif kind == "category":
        seen = sorted(column.values[code] for code in np.unique(codes[codes >= 0]))
        if len(seen) > max_categories:
            raise InputError(
                f"The column {name!r} has {len(seen)} categories, and data.max_categories={max_categories}.\n"
                "List it in data.ignore or data.text, or raise the limit."
            )
        note_lookalikes(cells, name, seen)
        spec |= {"categories": seen, "width": len(seen) + bool(gaps)}
    elif kind == "text":
        spec["width"] = text_features
    return spec


def write_features(cells: Cells, spec: Spec, out: np.ndarray) -> None:
    """Fill `out`, which holds zeros of (rows, width)."""
    name, kind = spec["name"], spec["kind"]
    column = cells[name]
    present = column.codes >= 0
    if kind == "text":
        _write_words(column, out)
        return
    if kind == "category":
        places = numbered(column, spec["categories"])
        out[np.flatnonzero(places >= 0), places[places >= 0]] = 1
        if (unseen := present & (places < 0)).any():
            first = column.values[column.codes[unseen.argmax()]]
            cells.notes.append(f"{name}: no category in {unseen.sum()} rows with values new to the model, as {first!r}")
    else:
        values = cells.read(name, kind, spec["style"])[present]
        out[present, 0] = (values - spec["mean"]) / spec["scale"]
        if kind == "date":
            calendar = _calendar(values, spec["timed"])
            out[present, 1 : 1 + calendar.shape[1]] = calendar
    if spec["missing"]:
        out[:, -1] = ~present
    elif not present.all():
        filled = "no category" if kind == "category" else "the training rows' mean"
        cells.notes.append(f"{name}: {filled} in {(~present).sum()} missing cells")


def numbered(column: Column, names: Sequence[str]) -> np.ndarray:
    """Each row's place in `names`, or -1."""
    places = {name: place for place, name in enumerate(names)}
    return np.array([*(places.get(value, -1) for value in column.values), -1], dtype=np.int64)[column.codes]


def note_lookalikes(cells: Cells, name: str, categories: Sequence[str]) -> None:
    first: dict[str, str] = {}
    for category in categories:
        look = unicodedata.normalize("NFKC", category).casefold().rstrip(".")
        if (other := first.setdefault(look, category)) != category:
            cells.notes.append(f"{name}: {other!r} and {category!r} look alike, and are kept apart")
            return


def _calendar(seconds: Floats, timed: bool) -> Floats:
    """The weekday, and the times of year and day as points on a circle, so that their ends meet."""
    days = seconds / DAY
    turns = [days / 365.2425 % 1]
    if timed:
        turns.append(days % 1)
    # Rounded, since the last bit of a sine differs between hosts. Adding zero turns -0.0 into 0.0.
    circles = [wave(2 * np.pi * turn).round(6) + 0.0 for turn in turns for wave in (np.sin, np.cos)]
    weekdays = (np.floor(days).astype(np.int64) + 3) % 7  # From Monday; 1970 began on a Thursday.
    return np.column_stack([np.eye(7)[weekdays], *circles])


def _write_words(column: Column, out: np.ndarray) -> None:
    places = [
        list({zlib.crc32(word.encode()) % out.shape[1] for word in WORD.findall(value.casefold())})
        for value in column.values
    ]
    for row, code in enumerate(column.codes):
        if code >= 0 and places[code]:
            out[row, places[code]] = TEXT_LENGTH / math.sqrt(len(places[code]))
