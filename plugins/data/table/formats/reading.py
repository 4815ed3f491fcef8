"""A file of delimited text, Parquet or JSON, or a workbook, as a pyarrow.Table. Cells of delimited text stay text."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from runner.errors import InputError
from runner.progress import still_working

from ...charsets import decode, mentioning_guessed_charsets
from ...migration import FIRST_RELEASE, LEGACY_RELEASES
from ...opening import MAX_BYTES, PARQUET, check_lines, parquet_table, read
from ..columns import MISSING, plain_name
from ..encoding import check_names, check_width
from . import sniffing, workbooks
from .headers import refuse_non_data_rows, without_extra_headers
from .json_rows import json_table
from .sniffing import Dialect

CELLS_AT_ONCE = 2**18


def read_table(
    path: str, dialect: Dialect | None = None, known: Sequence[str] = (), missing: Sequence[str] = MISSING
) -> tuple[pa.Table, list[str]]:
    """The table, and notes on all that was guessed or skipped. `known` are names that a header would hold."""
    notes: list[str] = []
    dialect = dialect or Dialect()
    content = read(path, math.inf if dialect.release in LEGACY_RELEASES else MAX_BYTES)
    if content.startswith(PARQUET):
        table = without_index(parquet_table(content))
    else:
        if content.startswith(workbooks.SIGNATURES):
            text, dialect = workbooks.sheet_text(content, dialect, notes), replace(dialect, separator=",")
        else:
            check_lines(content, may_be_array=True)
            text = _unfenced(decode(content, dialect.charset, notes).lstrip("\ufeff").removesuffix("\x1a"))
        del content  # It is as large as the text.
        try:
            with mentioning_guessed_charsets(notes):
                table = _from_text(text, dialect, known, missing, notes)
        except pa.ArrowException as error:
            raise InputError(
                f"It cannot be read: {str(error)[:300]}.\nName a CSV, TSV, Parquet, JSON or .xlsx file."
            ) from error
    table = renamed(table, [plain_name(name) for name in table.column_names])
    check_names(table.column_names)
    if not table.num_rows:
        raise InputError("It has no rows. Name a file that has some.")
    return table, notes


def renamed(table: pa.Table, names: list[str]) -> pa.Table:
    """Rename the columns and keep the metadata, which Arrow's own method drops."""
    return table.rename_columns(names).replace_schema_metadata(table.schema.metadata)


def without_index(table: pa.Table) -> pa.Table:
    """Drop the index column that pandas adds when it saves a table."""
    return table.drop_columns([name for name in table.column_names if name.startswith("__index_level_")])


def _unfenced(text: str) -> str:
    """Remove the backtick fences around a table copied from Markdown. Lines keep their numbers."""
    fenced = re.fullmatch(r"(\s*)```\w* *(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] + fenced[2] if fenced else text


def _from_text(text: str, dialect: Dialect, known: Sequence[str], missing: Sequence[str], notes: list[str]) -> pa.Table:
    if not text or text.isspace():
        raise InputError("It is empty. Name a file that has rows.")
    if re.match(r"\s*<(!doctype html|html)", text, re.IGNORECASE):
        raise InputError("It is a web page. Give the address of the file itself, or download that.")
    if (table := json_table(text)) is not None:
        return table
    return _delimited(_empty_first_lines(text, dialect.skip_lines or 0), dialect, known, missing, notes)


def _delimited(text: str, dialect: Dialect, known: Sequence[str], missing: Sequence[str], notes: list[str]) -> pa.Table:
    if dialect.release != FIRST_RELEASE and (bare := sniffing.separator_without_quoting(text, dialect.separator)):
        notes.append("not all of its quotation marks are closed, so they are read as text")
        text = sniffing.quoted(text, bare)
    separator = dialect.separator or sniffing.find_separator(text)
    separator = sniffing.SEPARATOR_NAMES.get(separator, separator)
    if separator == " ":
        text = re.sub(r"(?m) +$", "", text)
    sample = list(islice(sniffing.records(text, separator), sniffing.SAMPLE_ROWS))
    if not sample:
        raise InputError("It has no rows. Check the file and data.skip_lines.")
    lines_before, rows = [before for before, _ in sample], [row for _, row in sample]
    check_width(sniffing.usual_width(rows))
    if dialect.skip_lines is None and (titles := sniffing.count_titles(rows, known[0] if known else None)):
        notes.append(
            f"{lines_before[titles]} lines above the table skipped, from {rows[0][0][:40]!r}; see data.skip_lines"
        )
        lines_before, rows = lines_before[titles:], rows[titles:]
    header = sniffing.has_header(rows, known, missing) if dialect.header is None else dialect.header
    if header and len(rows) == 1:
        raise InputError("It has a header and no rows. Name a file that has some.")
    first = 1 if header else 0
    table = _cells(_empty_first_lines(text, lines_before[first]), separator, sniffing.usual_width(rows[first:]))
    filled = [pc.not_equal(pc.utf8_trim_whitespace(column), "") for column in table.columns]
    names = _names(rows[0] if header else None, [pc.any(column).as_py() for column in filled])
    if not header:
        notes.append("no header, so columns are numbered from 0; see data.header")
    used = reduce(pc.or_, filled)
    kept = table if pc.all(used).as_py() else table.filter(used)
    if empty := table.num_rows - kept.num_rows:
        notes.append(f"{empty} rows of empty cells skipped")
    kept = kept.select(list(names)).rename_columns(list(names.values()))
    refuse_non_data_rows(kept, header)
    if header and dialect.release != FIRST_RELEASE:
        kept = without_extra_headers(kept, missing, notes)
    return kept.replace_schema_metadata({"separator": separator, "header": str(header)})


def _empty_first_lines(text: str, count: int) -> str:
    """Blank the first lines, rather than remove them, so that later lines keep their numbers."""
    return "\n" * count + text.split("\n", count)[-1]


def _cells(text: str, separator: str, width: int) -> pa.Table:
    # Arrow takes a quotation mark after a space as text, lets an open one swallow rows, and refuses a line of spaces.
    if '"' not in text:
        with suppress(pa.ArrowInvalid):
            return _parse(re.sub(r"(?m)^ +| (?= )", "", text) if separator == " " else text, separator, width)
    rows, parts = _even_rows(text, separator, width), []
    while some := list(islice(rows, CELLS_AT_ONCE // width)):
        columns = [pa.array(cells, pa.string()) for cells in zip(*some, strict=True)]
        parts.append(pa.table(columns, names=[str(place) for place in range(width)]))
        still_working()
    return pa.concat_tables(parts)


def _parse(text: str, separator: str, width: int) -> pa.Table:
    names = [str(place) for place in range(width)]
    return pyarrow.csv.read_csv(
        pa.BufferReader(text.encode()),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=2**22),
        pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )


def _even_rows(text: str, separator: str, width: int) -> Iterator[list[str]]:
    text = re.sub(rf'" +(?={re.escape(separator)}|\n|$)', '"', text) if separator != " " else text
    for before, row in sniffing.records(text, separator, strict=True):
        if len(row) < width or any(row[width:]):
            raise InputError(
                f"Line {before + 1} has {len(row)} cells, and most have {width}: {separator.join(row)[:80]!r}.\n"
                f"Correct or delete it, quote cells that hold {separator!r}, or set data.separator or data.skip_lines."
            )
        yield row[:width]


def _names(header: list[str] | None, filled: list[bool]) -> dict[int, str]:
    """The column names by position. A trailing separator on each line does not make a column."""
    if header is None:
        return {place: str(place) for place in range(len(filled)) if any(filled[place:])}
    if any(filled[len(header) :]) or any(header[len(filled) :]):
        raise InputError(
            f"Its header has {len(header)} cells, from {header[0][:40]!r}, and its rows have {len(filled)}.\n"
            "Name every column, quote cells that hold the separator, or set data.skip_lines."
        )
    named = enumerate(zip(header, filled, strict=False))
    return {place: name or f"Unnamed: {place}" for place, (name, used) in named if name or used}
