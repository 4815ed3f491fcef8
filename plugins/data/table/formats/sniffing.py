"""Finding a delimited text's separator, title rows and header."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np

from runner.errors import InputError

from ..dates import ORDERS, parse_date
from ..numbers import MARKS, parse_number

SEPARATORS = ("\t", ";", "|", ",")
SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " "}
SAMPLE_ROWS = 300

Row = list[str]


@dataclass(frozen=True)
class Dialect:
    """How a delimited file is written. A setting that is None is detected from the file."""

    separator: str | None = None
    charset: str | None = None
    header: bool | None = None
    skip_lines: int | None = None
    sheet: str | None = None
    release: str | None = None


def records(text: str, separator: str, strict: bool = False) -> Iterator[tuple[int, Row]]:
    """The rows that hold anything, each with the number of lines before it."""
    csv.field_size_limit(2**31 - 1)
    reader, before = csv.reader(_lines(text), delimiter=separator, skipinitialspace=True, strict=strict), 0
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield before, cells
            before = reader.line_num
    except csv.Error as error:
        raise InputError(
            f"The row at line {before + 1} has a quotation mark that is not closed or doubled ({error}). Correct it."
        ) from error


def _lines(text: str) -> Iterator[str]:
    # io.StringIO would copy the whole text, at four bytes a character.
    return (line[0] for line in re.finditer(r".*\n|.+", text))


def separator_without_quoting(text: str, chosen: str | None) -> str | None:
    """The separator, a tab or a bar, if the file has no quoting and a cell's leading quotation mark is plain text.

    In such a file every line has as many separators, and some leading mark is not closed at the end of its cell.
    """
    for separator in ("\t", "|"):
        if '"' not in text or (chosen and SEPARATOR_NAMES.get(chosen, chosen) != separator):
            continue
        counts = (line.count(separator) for line in _lines(text) if line.strip())
        if (first := next(counts, 0)) and all(count == first for count in counts):
            unclosed = rf'(?m)(?:^|[{separator}]) *"(?!(?:[^"\n]|"")*+" *(?:[{separator}]|$))'
            return separator if re.search(unclosed, text) else None
    return None


def quoted(text: str, separator: str) -> str:
    """Quote the cells that start with a quotation mark, so that a CSV reader keeps it."""
    return re.sub(
        rf'(?<![^{separator}\n]) *"[^{separator}\n]*', lambda cell: '"' + cell[0].replace('"', '""') + '"', text
    )


def usual_width(rows: Sequence[Row]) -> int:
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width), default=0)


def find_separator(text: str) -> str:
    """The separator that splits most rows into equally many cells. A comma loses ties, as it also occurs in cells."""
    scores: dict[str, float] = {}
    for separator in (*SEPARATORS, " "):
        rows = [row for _, row in islice(records(text[: 2**21], separator), SAMPLE_ROWS)]
        if (width := usual_width(rows)) > 1 and not (separator == " " and scores):
            scores[separator] = sum(len(row) == width for row in rows) / len(rows)
    if not scores:
        raise InputError("No separator cuts its rows into columns. Set data.separator, as in \"data.separator=':'\".")
    return max(scores, key=scores.__getitem__)


def count_titles(rows: Sequence[Row], target: str | int | None) -> int:
    """How many of the rows are titles, which fill few of the table's columns."""
    width = usual_width(rows)
    usual = float(np.median([sum(map(bool, row)) for row in rows if len(row) == width]))
    for number, row in enumerate(rows):
        filled = sum(map(bool, row))
        if row[0].startswith("#") and len(row) != width:
            continue
        if filled > max(1, usual / 2) or (len(row) == width and (filled >= usual or target in row)):
            return number
    return 0


def is_value(cell: str) -> bool:
    readings = [*(parse_number(cell, mark) for mark in MARKS), *(parse_date(cell, order) for order in ORDERS)]
    return not np.isnan(readings).all()


def has_header(rows: Sequence[Row], known: Sequence[str], missing: Sequence[str]) -> bool:
    """Whether the first row is a header, judged against the rows below. Raises if that is ambiguous.

    `known` are names that a header would hold.
    """
    first, absent = rows[0], {"", *missing}
    if len(rows) == 1 and not any(map(is_value, first)) and not known:
        return True
    if any(name in first and not is_value(name) for name in known):
        return True
    # Its cells that look like data: numbers or dates above more of them, and texts that recur below.
    values = recurring = 0
    for place, cell in enumerate(first):
        below = [row[place] for row in rows[1:] if place < len(row) and row[place] not in absent]
        if cell in absent or not below:
            continue
        if sum(map(is_value, below[:20])) > 0.8 * len(below[:20]):
            if not is_value(cell):
                return True
            values += 1
        else:
            recurring += cell in below
    if recurring:
        return False
    # Evenly spaced whole numbers may well be the columns' names.
    numbers = [int(cell) for cell in first if cell.isdecimal()]
    counting = len(numbers) > 1 and len({after - before for before, after in pairwise(numbers)}) == 1
    if counting and 0 < numbers[1] - numbers[0] <= 10 and len(numbers) >= values:
        if numbers[0] > 1000:  # Years.
            return True
    elif values and not any(name in first for name in known):
        return False
    raise InputError(
        f"Its first row, {', '.join(first[:4])[:120]}, may be names or data. Set data.header=true or data.header=false."
    )
