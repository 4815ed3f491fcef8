"""Which kind a column is, by its cells and its name."""

import re

import numpy as np
import pyarrow.compute as pc

from runner.errors import InputError

from ..migration import FIRST_RELEASE, LEGACY_RELEASES
from .columns import Cells, Column
from .numbers import matching, share_matching

# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|[^\W\u3040-\u30ff\u4e00-\u9fff]+")
MIN_IDENTIFIERS = 20
LEGACY_ID_NAME = re.compile(r"(?i:(.*[ _.])?id|index|rowid|unnamed: \d+)|.*[a-z](Id|ID)")
# For a name in lower-case words.
ID_NAME = re.compile(
    r"(.* )?(no|nr|num|number|key|code|idx|#)|(.* )?(?!(\w*(paid|valid|acid|lipid|[luq]uid|solid)|[bma]id)$)\w*id"
    r"|order|rows?|row ?(names?|index|num)|records?|obs|observation|case|line|entry|instant|serial|seq|sequence|s ?n"
)
MEASURE_NAME = re.compile(r"time|date|stamp|epoch|price|amount|cost|value|total|revenue|sales|income|population|size")
LONG_NUMBER = 8
LETTERS = re.compile(r"[^\W\d_]{3,}")
# Seconds or milliseconds since 1970, or a date without separators.
MOMENT = r"^(1\d{9}|1\d{12}|(19|20)\d\d[01]\d[0-3]\d(\d\d){0,3})$"
QUANTITY = r"^([^\d\s]{0,2}[$€£¥] ?[\d.,]+ ?\pL*|[+-]?[\d.,]+( [^\d\s]{1,10}|[^\d\sA-Z]{1,6}|\pL{2,6}))\+?$"


def kind_of(cells: Cells, name: str, rows: np.ndarray, max_categories: int) -> str:
    """Infer a column's kind from the training `rows`. Any doubt is added to the notes of `cells`."""
    column = cells[name]
    codes = column.codes[rows]
    present, seen = int((codes >= 0).sum()), np.unique(codes[codes >= 0])
    if not present:
        return "empty"
    if column.typed or column.looks_like("number"):
        numbered = len(seen) == present >= MIN_IDENTIFIERS and pc.all(pc.utf8_is_digit(column.texts)).as_py()
        if numbered and _identifies(column):
            return "identifier"
        _refuse_doubtful_billions(column)
        if numbered and _is_row_number(column):
            cells.notes.append(f"{name}: it counts the rows. If it is only their number, list it in data.ignore")
        return "number"
    if column.looks_like("date"):
        return "date"
    if len(seen) == 1 and present == len(rows):
        return "constant"
    note_codes(cells, name)
    sample = column.texts.take(seen[:1000]).to_pylist()
    if len(seen) >= MIN_IDENTIFIERS and share_matching(column.texts, QUANTITY) >= 0.9:
        cells.notes.append(f"{name}: {sample[0]!r} is not read as a number. To make it one, save it without its unit")
    spaced = np.mean([" " in value or not value.isascii() for value in sample]) > 0.5
    wordy = spaced and np.mean([len(WORD.findall(value)) for value in sample]) >= 3
    if wordy and len(seen) > min(present / 2, max_categories):
        return "text"
    if spaced and len(seen) > max(MIN_IDENTIFIERS, min(present / 2, max_categories)) and _has_words(column, sample):
        return "text"
    return "identifier" if len(seen) >= max(MIN_IDENTIFIERS, 0.9 * present) else "category"


def note_codes(cells: Cells, name: str) -> None:
    """Note a column that is read as codes because of a few cells such as 10-20, which may instead be typos."""
    column = cells[name]
    digits = matching(column.texts, r"^\d+$")
    if column.counts[digits].sum() >= 0.9 * column.counts.sum() and not column.looks_like("number"):
        code = column.texts[int(digits.argmin())].as_py()
        cells.notes.append(f"{name}: cells such as {code!r} make its numbers codes. If they are typos, correct them")


def name_words(name: str) -> str:
    """A column's name in lower-case words."""
    return " ".join(re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def _has_words(column: Column, sample: list[str]) -> bool:
    """Whether short values are text with varying words, rather than codes such as "AB 123" or "Order 17"."""
    words = [frozenset(LETTERS.findall(value)) for value in sample]
    return column.release not in LEGACY_RELEASES and sum(map(bool, words)) > len(words) / 2 and len(set(words)) > 1


def _identifies(column: Column) -> bool:
    """Whether a column of distinct integers is an identifier, by its name or by values of one long length."""
    if (is_named := bool(LEGACY_ID_NAME.fullmatch(column.name))) or column.release == FIRST_RELEASE:
        return is_named
    if ID_NAME.fullmatch(words := name_words(column.name)):
        return True
    lengths = pc.min_max(pc.utf8_length(column.texts)).as_py()
    is_long = lengths["min"] == lengths["max"] >= LONG_NUMBER and share_matching(column.texts, MOMENT) < 1
    if not is_long or MEASURE_NAME.search(words):
        return False
    if column.release in LEGACY_RELEASES or matching(column.texts, "^0").any():
        return True
    raise InputError(
        f"{column.place(0)}. Its distinct numbers have one length, so it may be an identifier or a measurement.\n"
        "List it in data.numeric to learn from it, or in data.ignore."
    )


def _refuse_doubtful_billions(column: Column) -> None:
    """Refuse cells such as 221B among whole numbers, which may be codes rather than billions."""
    doubtful, whole = matching(column.texts, r"^\d{1,3} ?B$"), matching(column.texts, r"^\d+$")
    if doubtful.any() and whole.any() and (doubtful | whole).all():
        raise InputError(
            f"{column.place(int(doubtful.argmax()))}, which may be a code or a number of billions.\n"
            "Correct the cell, or list the column in data.categorical, data.ignore or data.numeric."
        )


def _is_row_number(column: Column) -> bool:
    numbers = column.parsed("number", ".")
    return len(numbers) == len(column.codes) and numbers[0] in (0, 1) and bool((np.diff(numbers) == 1).all())
