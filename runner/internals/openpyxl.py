"""A sheet's cells as its file lists them. openpyxl's own reader pads every row, and hides merges and formulas."""

from collections.abc import Iterator
from typing import Any

from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser


class SheetParser(WorkSheetParser):
    """For a sheet of a read-only workbook. Once its cells are read, `merged_cells` holds its merged ranges, if any."""

    def __init__(self, sheet: Any) -> None:
        book = sheet.parent
        formats = book._date_formats, book._timedelta_formats
        super().__init__(sheet._get_source(), sheet._shared_strings, True, book.epoch, *formats)

    def parse_cell(self, element: Any) -> dict[str, Any]:
        return {**super().parse_cell(element), "is_formula": element.find(FORMULA_TAG) is not None}

    def cells(self) -> Iterator[dict[str, Any]]:
        """Each has its "row" and "column" from 1, its saved "value", its "data_type" and "is_formula"."""
        with self.source:
            for _, row in self.parse():
                yield from row
