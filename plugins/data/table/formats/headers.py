"""Finding rows in a table that are not data: extra header rows, and totals."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from runner.errors import InputError

from ..columns import look
from .sniffing import SAMPLE_ROWS, is_value

TOTAL = re.compile(r"(grand )?totals?:?|sum", re.IGNORECASE)
MAX_EXTRA_HEADERS = 3
MIN_ROWS = 4


def without_extra_headers(table: pa.Table, missing: Sequence[str], notes: list[str]) -> pa.Table:
    """Drop extra header rows, such as a survey's questions or an instrument's units, which fit no column."""
    absent = {"", *missing}
    below = table.slice(MAX_EXTRA_HEADERS)
    if below.num_rows < MIN_ROWS:
        return table
    for count in range(MAX_EXTRA_HEADERS + 1):
        row = [column[count].as_py().strip() for column in table.columns]
        fits = Counter(_fits(cell, cells, absent) for cell, cells in zip(row, below.columns, strict=True))
        if count == MAX_EXTRA_HEADERS or fits[True] > fits[False] / 10 or not fits[False]:
            break
        shown = ", ".join(filter(None, row))[:60]
        if fits[False] == 1:
            notes.append(f"row 1, {shown!r}, is unlike the others. If it belongs to the header, delete it")
            break
        notes.append(f"the row {shown!r} fits no column, and is skipped as a part of the header")
    return table.slice(count)


def _fits(cell: str, below: pa.ChunkedArray, absent: set[str]) -> bool | None:
    """Whether the cell is like those below it. None if they are too varied to tell, as free text is."""
    spread = below.take(list(range(0, len(below), max(1, len(below) // SAMPLE_ROWS))))
    sample = [text for other in spread.to_pylist() if (text := other.strip()) not in absent]
    if cell in absent or not sample:
        return None
    if all(map(is_value, sample[:: max(1, len(sample) // 20)])):
        return is_value(cell)
    if look(cell) in map(look, sample) or pc.index(pc.utf8_trim_whitespace(below), cell).as_py() >= 0:
        return True
    return False if len(sample) >= 5 * len(set(sample)) and min(Counter(sample).values()) > 1 else None


def refuse_non_data_rows(table: pa.Table, header: bool) -> None:
    """Refuse a row of totals, or the header of a second file appended to the table."""
    first = table.column(0)
    if TOTAL.fullmatch(last := first[-1].as_py().strip()) and pc.index(first, first[-1]).as_py() == len(first) - 1:
        raise InputError(f"Its last row begins with {last!r}, so it seems to be a sum. Delete or rename that row.")
    if header:
        same = reduce(pc.and_, (pc.equal(table.column(n), name) for n, name in enumerate(table.column_names)))
        if (row := pc.index(same, True).as_py()) >= 0:
            raise InputError(f"Row {row + 1} repeats the header. Delete it.")
