"""For each kind of column: what is learnt from the training rows, and the features it gives."""

import math
import zlib
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from runner.errors import InputError
from runner.text import counted, first_few

from ..file_names import quoted
from .columns import Cells, Column, look
from .compact import Codes
from .kinds import WORD
from .numbers import Floats

Spec = dict[str, Any]
DAY = 86400
MIN_REFUSED_ROWS = 5
TEXT_LENGTH = 4.0  # That of 16 distinct words, so that a long text does not need a lower rate than a short one.


def moments(name: str, values: Floats) -> Spec:
    """A column's mean and scale. The sums are exact, so they do not depend on a host's vector instructions."""
    values = values[~np.isnan(values)]
    if not len(values):
        raise InputError(f"The column {name!r} has no value in the training rows. Give the training more rows.")
    mean = math.fsum(values / len(values)) if values.min() < values.max() else float(values[0])
    largest = float(np.abs(values - mean).max())
    spread = largest and largest * math.sqrt(math.fsum(((values - mean) / largest) ** 2) / len(values))
    return {"mean": mean, "scale": spread or 1.0}


def fit_column(
    cells: Cells, name: str, kind: str, rows: np.ndarray, max_categories: int, text_features: int, as_written: bool
) -> Spec:
    """Learn how to encode a column from the training rows.

    `width` is its number of features, or 0 if it is left out. The last marks missing cells if the training rows have
    any. Under `as_written`, no category is corrected as a typo.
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
        spec |= {} if as_written else spellings(cells, name)
        texts = corrected_values(column, spec)
        seen = sorted({texts[code] for code in np.unique(codes[codes >= 0])})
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


def number_features(cells: Cells, spec: Spec, out: np.ndarray) -> None:
    """Write the features of a number or date column into `out`, which holds zeros of (rows, width)."""
    name, kind = spec["name"], spec["kind"]
    present = cells[name].codes >= 0
    values = cells.read(name, kind, spec["style"])[present]
    out[present, 0] = (values - spec["mean"]) / spec["scale"]
    if kind == "date":
        calendar = _calendar(values, spec["timed"])
        out[present, 1 : 1 + calendar.shape[1]] = calendar
    if spec["missing"]:
        out[:, -1] = ~present
    elif not present.all():
        cells.notes.append(f"{name}: the training rows' mean in {(~present).sum()} missing cells")


def coded_features(cells: Cells, spec: Spec) -> Codes:
    """The features of a category or text column."""
    name, width = spec["name"], spec["width"]
    column = cells[name]
    if spec["kind"] == "text":
        return _words(column, width)
    present = column.codes >= 0
    places = numbered(column, corrected_values(column, spec), spec["categories"])
    if (unseen := present & (places < 0)).any():
        first = column.values[column.codes[unseen.argmax()]]
        alike = "".join(
            [f", which is kept apart from {one!r}" for one in spec["categories"] if look(one) == look(first)][:1]
        )
        cells.notes.append(
            f"{name}: no category in {unseen.sum()} rows with values new to the model, as {first!r}{alike}"
        )
    if spec["missing"]:
        places[~present] = width - 1
    elif not present.all():
        cells.notes.append(f"{name}: no category in {(~present).sum()} missing cells")
    return Codes(places, np.arange(width + 1), np.arange(width), np.ones(width, np.float32))


def refuse_new_categories(cells: Cells, specs: Sequence[Spec], is_guessed: bool) -> None:
    """Refuse a file whose categories are mostly new, since it would be scored as if it lacked the column."""
    for spec in specs:
        if spec["kind"] == "category" and spec["width"]:
            column, known = cells[spec["name"]], set(spec["categories"])
            new = np.array([text not in known for text in corrected_values(column, spec)], bool)
            rows, present = int(column.counts[new].sum()), int(column.counts.sum())
            # A wrong charset leaves ASCII values intact, so a smaller share of unknown values reveals it.
            if rows >= MIN_REFUSED_ROWS and rows > present * (0.1 if is_guessed else 0.5):
                raise InputError(
                    f"{column.place(int(new.argmax()))}, and {rows} of its {present} values are unknown to the model, "
                    f"which knows {quoted(spec['categories'])}.\nCheck their spelling, and "
                    "data.charset of both files. If they really are new, set data.allow_new_categories=true."
                )


def numbered(column: Column, texts: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """Each row's place in `names`, or -1. `texts` stand for the column's values."""
    places = {name: place for place, name in enumerate(names)}
    return np.array([*(places.get(text, -1) for text in texts), -1], dtype=np.int32)[column.codes]


def spellings(cells: Cells, name: str) -> Spec:
    """The corrections of rare misspellings, if any, for the column's spec."""
    column = cells[name]
    if not (found := column.typos):
        return {}
    rows = sum(count for text, count in zip(column.values, column.counts, strict=True) if text in found)
    pairs = first_few([f"{rare!r} is read as {usual!r}" for rare, usual in found.items()])
    cells.notes.append(
        f"{name}: {pairs}, in {counted(rows, 'row')}. To keep them apart, list the column in data.categorical"
    )
    return {"spellings": found}


def corrected_values(column: Column, spec: Mapping[str, Any]) -> list[str]:
    corrected = spec.get("spellings", {})
    return [corrected.get(text, text) for text in column.values]


def note_lookalikes(cells: Cells, name: str, categories: Sequence[str]) -> None:
    first: dict[str, str] = {}
    for category in categories:
        if (other := first.setdefault(look(category), category)) != category:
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


def _words(column: Column, width: int) -> Codes:
    places = [
        list({zlib.crc32(word.encode()) % width for word in WORD.findall(value.casefold())}) for value in column.values
    ]
    counts = np.array([len(words) for words in places], np.int64)
    values = (TEXT_LENGTH / np.sqrt(np.maximum(counts, 1))).astype(np.float32)
    return Codes(column.codes, np.append(0, counts.cumsum()), np.fromiter(chain(*places), np.int64), values)
