"""A sheet of an .xlsx workbook as comma-separated text, so that it is read as its CSV would be."""

import csv
import io
import re
import warnings
from typing import Any
from zipfile import ZipFile

from runner.errors import InputError, suggest
from runner.progress import still_working

from ...migration import LEGACY_RELEASES
from ...urls import check_expansion
from ..encoding import MAX_COLUMNS
from .sniffing import Dialect

SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
MAX_SHEET_CELLS = 10**8

Grid = dict[int, dict[int, str]]
"""The cells that hold anything, by row and column from 1."""


def sheet_text(content: bytes, dialect: Dialect, notes: list[str]) -> str:
    """The named sheet as CSV, or else the first visible one that has cells. A formula gives its saved value."""
    from openpyxl import load_workbook  # Imported late, since only workbooks need it.

    sheet = dialect.sheet
    try:
        with warnings.catch_warnings(), ZipFile(io.BytesIO(content)) as archive:
            warnings.filterwarnings("ignore", module="openpyxl")  # Of styles and charts that it could not save again.
            check_expansion(sum(member.file_size for member in archive.infolist()), len(content))
            book = load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            parts = (archive.read(name) for name in archive.namelist() if name.endswith("workbook.xml"))
            is_stale = any(re.search(rb'fullCalcOnLoad="(1|true)"', part) for part in parts)
            names = [one.title for one in book.worksheets]
            if sheet is not None and sheet not in names:
                raise InputError(f"It has no data.sheet={sheet}. {suggest(sheet, names)}")
            for name in [sheet] if sheet else [one.title for one in book.worksheets if one.sheet_state == "visible"]:
                if grid := _grid(book[name], is_stale, dialect.release in LEGACY_RELEASES):
                    if len(names) > 1 and sheet is None:
                        notes.append(f"of its {len(names)} sheets, {name!r} is read; see data.sheet")
                    return _text(grid)
    except InputError:
        raise
    except Exception as error:  # The archive, its XML and openpyxl each have errors of their own.
        raise InputError(
            f"It is an archive, or a workbook that cannot be read ({str(error)[:120]}).\n"
            "Save the table in it as CSV, or as .xlsx without a password."
        ) from error
    return ""


def _grid(sheet: Any, is_stale: bool, is_legacy: bool) -> Grid:
    from openpyxl.utils import get_column_letter

    from runner.internals.openpyxl import SheetParser

    parser, width, uncalculated = SheetParser(sheet), 0, None
    grid: Grid = {}
    for cell in parser.cells():
        row, column, value = cell["row"], cell["column"], cell["value"]
        place = f"{get_column_letter(column)}{row}"
        if cell["is_formula"] and not is_legacy:
            # A program that cannot calculate saves no value, or zeros throughout. Empty text is a value.
            is_stale = is_stale and not value
            if value is None and cell["data_type"] != "str":
                raise _uncalculated(place)
            uncalculated = uncalculated or place
        if value not in (None, ""):
            grid.setdefault(row, {})[column], width = _cell(value), max(width, column)
            if width > MAX_COLUMNS or len(grid) * width > MAX_SHEET_CELLS:
                raise InputError(
                    f"With its cell {place}, the sheet is beyond the limit of {MAX_COLUMNS:,} columns or "
                    f"{MAX_SHEET_CELLS:,} cells.\nDelete any cell that lies far outside the table."
                )
            still_working()
    if is_stale and uncalculated:
        raise _uncalculated(uncalculated)
    if parser.merged_cells and not is_legacy:
        _unmerge(grid, parser.merged_cells.mergeCell, width)
    return grid


def _uncalculated(place: str) -> InputError:
    return InputError(
        f"The formula in its cell {place} has no saved value.\n"
        "Open the workbook in a spreadsheet program, recalculate it and save it."
    )


def _unmerge(grid: Grid, ranges: Any, width: int) -> None:
    """Copy each merged range's value into its cells, but do not repeat a title or footnote across the columns."""
    header = min((row for row, cells in grid.items() if len(cells) > 1), default=0)
    last = max(grid, default=0)
    for one in ranges:
        if (value := grid.get(one.min_row, {}).get(one.min_col)) is not None:
            is_data = one.min_row > header and len(grid[one.min_row]) > 1
            columns = range(one.min_col, min(one.max_col if is_data else one.min_col, width) + 1)
            for row in grid.keys() & range(one.min_row, min(one.max_row, last) + 1):
                grid[row] |= dict.fromkeys(columns, value)


def _text(grid: Grid) -> str:
    columns, text = range(1, max(map(max, grid.values())) + 1), io.StringIO()
    # Empty rows stay as blank lines, so that messages give the sheet's own row numbers.
    rows = ([grid[row].get(column, "") for column in columns] if row in grid else [] for row in range(1, max(grid) + 1))
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def _cell(value: Any) -> str:
    text = str(value)
    # With three decimals, the point could be taken to group thousands.
    return text + "0" if isinstance(value, float) and text[-4:-3] == "." else text
