"""JSON objects as the rows of a table, where a column's cells need not be of one type."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from runner.errors import InputError


def parse_line(number: int, line: str | bytes) -> dict[str, Any]:
    try:
        return {**json.loads(line)}
    except (ValueError, TypeError) as error:
        raise InputError(f"line {number} is no JSON object. Put one whole object on each line, in UTF-8.") from error


def as_table(objects: Sequence[Mapping[str, Any]], names: Iterable[str]) -> pa.Table:
    """A column of numbers alone stays one, and any other becomes text. A key that an object lacks is a missing cell."""
    return pa.table({name: _column([one.get(name) for one in objects]) for name in names})


def _column(cells: list[Any]) -> pa.Array:
    kinds = {type(cell) for cell in cells if cell is not None}
    if kinds <= {int, float}:
        with suppress(pa.ArrowInvalid, OverflowError):  # An integer may be too large to keep its digits.
            return pa.array(cells)
    if kinds & {list, dict}:
        # As lists, which the encoder refuses unless the column is ignored.
        return pa.array([None if cell is None else [json.dumps(cell)] for cell in cells])
    return pa.array([cell if isinstance(cell, str | None) else json.dumps(cell) for cell in cells], pa.string())
