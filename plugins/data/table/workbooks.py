"""A sheet of an .xlsx workbook as comma-separated text, so that it is read as its CSV would be."""

import csv
import io
import warnings
from typing import Any

from runner.errors import InputError, suggest
from runner.progress import still_working

SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def sheet_text(content: bytes, sheet: str | None, notes: list[str]) -> str:
    """Of the named sheet, or else of the first visible one that has cells. A formula gives its saved value."""
    from openpyxl import load_workbook  # Only a workbook should pay for the import.

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # Of styles and charts that it could not save again.
            book = load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            names = [one.title for one in book.worksheets]
            if sheet is not None and sheet not in names:
                raise InputError(f"It has no data.sheet={sheet}. {suggest(sheet, names)}")
            for name in [sheet] if sheet else [one.title for one in book.worksheets if one.sheet_state == "visible"]:
                if (text := _text(book[name])).strip(',"\n'):
                    if len(names) > 1 and sheet is None:
                        notes.append(f"of its {len(names)} sheets, {name!r} is read; see data.sheet")
                    return text
    except InputError:
        raise
    except Exception as error:  # The archive, its XML and openpyxl each have errors of their own.
        raise InputError(
            f"It is an archive, or a workbook that cannot be read ({str(error)[:120]}).\n"
            "Save the table in it as CSV, or as .xlsx without a password."
        ) from error
    return ""


def _text(sheet: Any) -> str:
    sheet.reset_dimensions()  # Some programs record a wrong size, at which the rows would be cut off.
    rows = []
    for row in sheet.iter_rows(values_only=True):
        rows.append([_cell(value) for value in row])
        still_working()
    width, text = max(map(len, rows), default=0), io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(row + [""] * (width - len(row)) for row in rows)
    return text.getvalue()


def _cell(value: Any) -> str:
    text = "" if value is None else str(value)
    # With three decimals, the point could be taken to group thousands.
    return text + "0" if isinstance(value, float) and text[-4:-3] == "." else text
