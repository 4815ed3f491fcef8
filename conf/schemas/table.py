"""data=table, and the settings that data=shards shares with it."""

from importlib import import_module
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from runner.config.schema import Count, Natural, NonNegative, Schema, Text
from runner.contracts import Config

from .folds import Folded, FromFiles

Column = str | int
SEPARATOR_NAMES = ("comma", "semicolon", "tab", "space", "\\t")


class Columns(FromFiles):
    paths = ("path", "val_path", "test_path")
    layout: ClassVar[tuple[str, ...]] = (*paths, "decimal", "date_order", *FromFiles.layout)
    unmarked_release = "0.1"
    path: Text | None
    target: Column | None
    val_path: Text | None
    test_path: Text | None
    ignore: list[Column]
    numeric: list[Column] = Field(default_factory=list)
    categorical: list[Column]
    text: list[Column]
    max_categories: Count
    text_features: Count
    decimal: Literal["point", "comma"] | None
    date_order: Literal["dmy", "mdy"] | None


class Table(Columns, Folded):
    layout = (*Columns.layout, "separator", "charset", "header", "skip_lines", "allow_new_categories")
    val_size: NonNegative
    test_size: NonNegative
    split_seed: Annotated[int, Field(ge=0, lt=2**32)]
    group: Column | None = None
    sheet: Text | None = None
    missing: list[Text]
    missing_target: Literal["error", "drop"]
    allow_new_categories: bool = False
    separator: str | None
    charset: Text | Annotated[list[Text | None], Field(min_length=3, max_length=3)] | None
    header: bool | None
    skip_lines: Annotated[Natural, Field(le=100_000)] | None

    @model_validator(mode="after")
    def can_be_read(self) -> Self:
        if self.path is not None and self.target is None:
            raise ValueError("data.target is not set. Give the name of the column to predict, or -1 for the last.")
        for key, size in (("val_size", self.val_size), ("test_size", self.test_size)):
            if size > 1 and size % 1:
                raise ValueError(f"data.{key}={size} is not a size. Give a share below 1, or a whole number of rows.")
        if self.separator is not None and not _is_separator(self.separator):
            raise ValueError(
                f"data.separator={self.separator} is not a separator. "
                "Give one ASCII character, or comma, semicolon, tab or space."
            )
        return self

    @classmethod
    def migrated(cls, data: Config, stored: Config, summary: Config, folder: str) -> Config:
        """`data`, with the charsets that a stored run guessed for its files, unless the user has named one."""
        data = super().migrated(data, stored, summary, folder)
        if isinstance(stored["charset"], str) or data["charset"] not in (None, stored["charset"]):
            return data
        # Imported late, since pyarrow is slow to import.
        migration = import_module("runner.plugins.data.table.migration")
        charsets = migration.stored_charsets(data, stored, summary.get("data_notes", []), folder)
        return {**data, "charset": charsets if any(charsets) else None}


def _is_separator(text: str) -> bool:
    return text in SEPARATOR_NAMES or (len(text) == 1 and text.isascii() and text not in '"\r\n')


SCHEMAS: dict[str, type[Schema]] = {"runner.plugins.data.table.dataset.table": Table}
