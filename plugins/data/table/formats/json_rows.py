"""JSON Lines, or one JSON array of objects, as a pyarrow.Table."""

import json
import re
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.json

from runner.errors import InputError

from ...json_parsing import COMMENT, check_nesting, parse_json
from ..encoding import check_names

# Comments are no JSON, but a file that starts with some should be told so, and not be taken for a CSV.
START = re.compile(rf'\s*(?:{COMMENT}.*\n\s*)*(?P<array>\[\s*)?\{{\s*"')


def json_table(text: str) -> pa.Table | None:
    """Parse JSON or JSON Lines, or return None if the text is neither."""
    if not (start := START.match(text)):
        return None
    return _lines(_array_as_lines(text) if start["array"] else text)


def _array_as_lines(text: str) -> str:
    items = parse_json(text)
    if strays := [number for number, item in enumerate(items, 1) if not isinstance(item, dict)]:
        raise InputError(f"Item {strays[0]} of its array is not an object. Make each row an object.")
    return "\n".join(map(json.dumps, items))


def _lines(text: str) -> pa.Table:
    for number, line in enumerate(text.split("\n"), 1):
        check_nesting(line, f"line {number}")
    try:
        options = pyarrow.json.ReadOptions(use_threads=False, block_size=2**30)
        return pyarrow.json.read_json(pa.BufferReader(text.encode()), options)
    except pa.ArrowInvalid:
        pass  # Arrow refuses a column that mixes types, as 1.5 and "NA" do.
    objects = [json_object(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    names = list(dict.fromkeys(name for one in objects for name in one))
    check_names(names)
    return pa.table({name: _column([one.get(name) for one in objects]) for name in names})


def _column(cells: list[Any]) -> pa.Array:
    """Cells of several types become text as JSON writes them, so 2.0 stays "2.0". Stored categories depend on that."""
    if len({type(cell) for cell in cells if cell is not None}) <= 1:
        with suppress(pa.ArrowInvalid, OverflowError):  # An integer may be too large.
            return pa.array(cells)
    return as_json_text(cells)


def as_json_text(cells: list[Any]) -> pa.Array:
    return pa.array([cell if isinstance(cell, str | None) else json.dumps(cell) for cell in cells], pa.string())


def json_object(line_number: int, line: str | bytes) -> dict[str, Any]:
    if not isinstance(row := parse_json(line, line_number), dict):
        raise InputError(f"line {line_number} is not a JSON object. Put one complete object on each line.")
    return row
