"""Reading a file in blocks of a fixed number of rows, whatever its format and its row groups."""

import json
from codecs import BOM_UTF8
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from runner.errors import InputError
from runner.progress import still_working

from ..opening import check_lines, chunks, errors_about, opened
from ..table.formats.json_rows import as_json_text, json_object
from ..table.formats.reading import without_index
from .listing import PARQUET, Location

BUFFER_BYTES = 1 << 16


def blocks(
    location: Location, name: str, rows: int, first: int = 0, columns: Sequence[str] = ()
) -> Generator[pa.Table, None, None]:
    """The blocks from number `first` on. JSON may leave out a missing cell, so its blocks are given all `columns`."""
    with errors_about(f"{name} of {location}"):
        partitions = location.partitions(name, columns)
        columns = [column for column in columns if column not in partitions]
        with opened(location.address(name), location.kept) as file:
            is_parquet = name.lower().endswith(PARQUET)
            found = _parquet(file, rows, first * rows) if is_parquet else _json(file, rows, first * rows, columns)
            for block in found:
                still_working()
                for key, value in partitions.items():
                    if key not in block.column_names:
                        block = block.append_column(key, pa.repeat(pa.scalar(value, pa.string()), len(block)))
                yield block


def _parquet(file: IO[bytes], rows: int, skip: int) -> Iterator[pa.Table]:
    # With these settings Arrow holds a page of each column, not a whole row group.
    reader = pq.ParquetFile(file, buffer_size=BUFFER_BYTES, pre_buffer=False)
    held = None
    for group in range(reader.num_row_groups):
        if skip >= (length := reader.metadata.row_group(group).num_rows):
            skip -= length
            continue
        for batch in reader.iter_batches(rows, [group], use_threads=False):
            still_working()
            part = without_index(pa.Table.from_batches([batch.slice(min(skip, len(batch)))]))
            skip = max(0, skip - len(batch))
            held = pa.concat_tables([held, part]) if held else part
            if len(held) >= rows:
                yield held.slice(0, rows)
                held = held.slice(rows)
    if held:
        yield held


def _json(file: IO[bytes], rows: int, skip: int, columns: Sequence[str]) -> Iterator[pa.Table]:
    lines = islice(_lines(file), skip, None)
    while objects := [json_object(number, line) for number, line in islice(lines, rows)]:
        names = dict.fromkeys([*(name for one in objects for name in one), *columns])
        if not names:
            raise InputError("its objects are empty. Give each its columns.")
        table = pa.table({name: _json_column([one.get(name) for one in objects]) for name in names})
        del objects  # This generator is suspended while its block is trained on.
        yield table


def _json_column(cells: list[Any]) -> pa.Array:
    """Convert a column of JSON cells. Integers and floats may mix, or its type would depend on where a block ends."""
    kinds = {type(cell) for cell in cells if cell is not None}
    if kinds <= {int, float}:
        with suppress(pa.ArrowInvalid, OverflowError):  # An integer may be too large to keep its digits.
            return pa.array(cells)
    if kinds & {list, dict}:
        # As lists, which the encoder refuses unless the column is ignored.
        return pa.array([None if cell is None else [json.dumps(cell)] for cell in cells])
    return as_json_text(cells)


def _lines(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """The lines that hold anything, each with its number from 1."""
    number, rest = 0, b""
    for chunk in chain(chunks(file), [b"\n"]):
        check_lines(rest := rest + chunk, number)
        *lines, rest = (rest if number else rest.removeprefix(BOM_UTF8)).split(b"\n")
        yield from ((index, line) for index, line in enumerate(lines, number + 1) if line.strip())
        number += len(lines)
