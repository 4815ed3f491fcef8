"""`data=table`: the settings in, the engine's data sets out."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from runner.engine import Pieces, Splits, TensorRows, digest
from runner.errors import InputError
from runner.plan import Rows
from runner.progress import still_working

from ..folds import chosen_fold
from ..migration import LEGACY_RELEASES
from .columns import CellFormat
from .compact import CompactFeatures
from .encoding import Encoded, Options
from .formats.sniffing import Dialect
from .preparing import TableReader
from .targets import class_names

VALUES_HASHED_AT_ONCE = 2**20


class TextRows:
    """Rows of text. A slice's input is a list of strings, for the model's own tokenizer."""

    def __init__(self, texts: list[str], targets: Tensor) -> None:
        self.texts, self.targets = texts, targets

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, row: int) -> tuple[str, Tensor]:
        return self.texts[row], self.targets[row]

    def fetch_rows(self, rows: Rows) -> list[Any]:
        return [[self.texts[row] for row in rows], self.targets.index_select(0, torch.from_numpy(rows))]

    def content_hash(self) -> str:
        return digest([hashlib.sha256(json.dumps(self.texts).encode()).hexdigest(), self.targets])


class CompactRows(TensorRows):
    """Features that are expanded slice by slice. They have the bits and the hash of the expanded table."""

    def __init__(self, features: CompactFeatures, targets: Tensor) -> None:
        self.features, self.targets, self.num_classes = features, targets, None

    def fetch_rows(self, rows: Rows) -> list[Tensor]:
        return [torch.from_numpy(self.features.expand(rows)), self.targets.index_select(0, torch.from_numpy(rows))]

    def content_hash(self) -> str:
        return digest([Pieces(torch.float32, (len(self), self.features.width), self._pieces()), self.targets])

    def _pieces(self) -> Iterator[Tensor]:
        count = max(1, VALUES_HASHED_AT_ONCE // self.features.width)
        for first in range(0, len(self), count):
            still_working()
            yield torch.from_numpy(self.features.expand(np.s_[first : first + count]))


def table(
    path: str | None,
    target: str | int | None,
    val_path: str | None,
    test_path: str | None,
    val_size: float,
    test_size: float,
    split_seed: int,
    ignore: Sequence[str | int],
    categorical: Sequence[str | int],
    text: Sequence[str | int],
    missing: Sequence[str | int],
    missing_target: str,
    max_categories: int,
    text_features: int,
    separator: str | None,
    charset: str | list[str | None] | None,
    header: bool | None,
    skip_lines: int | None,
    decimal: str | None,
    date_order: str | None,
    chosen_task: str | None = None,
    tokenizer: Any = None,
    encoding: Mapping[str, Any] | None = None,
    new_rows: bool = False,
    numeric: Sequence[str | int] = (),
    sheet: str | None = None,
    folds: int | None = None,
    fold: int | None = None,
    group: str | int | None = None,
    allow_leakage: bool = False,
    allow_new_categories: bool = False,
    read_as_release: str | None = None,
) -> Splits:
    if path is None or target is None:
        raise InputError("data=table needs a file and its target column. Set data.path=FILE data.target=COLUMN.")
    stored = {}
    if isinstance(charset, list):  # From migration.stored_charsets.
        stored, charset = dict(zip((path, val_path, test_path), charset, strict=True)), None
    as_text = tokenizer is not None
    files = TableReader(
        target,
        Dialect(separator, charset, header, skip_lines, sheet, read_as_release),
        CellFormat([str(cell) for cell in missing], decimal, date_order, read_as_release),
        Options(ignore, categorical, text, max_categories, text_features, chosen_task, as_text, numeric, group),
        drop_missing_targets=missing_target == "drop",
        stored_charsets=stored,
        allow_leakage=allow_leakage or read_as_release in LEGACY_RELEASES,
        allow_new_categories=allow_new_categories or (read_as_release in LEGACY_RELEASES and not new_rows),
    )
    if encoding and new_rows:
        prepared = files.for_prediction(path, encoding)
    else:
        others, sizes = {"val": val_path, "test": test_path}, {"val": val_size, "test": test_size}
        prepared = files.for_training(path, others, sizes, split_seed, encoding, chosen_fold(folds, fold, split_seed))
    pa.default_memory_pool().release_unused()  # It would keep the file's cells for the whole run.
    return Splits(
        {name: _rows(encoded) for name, encoded in prepared.splits.items()},
        task=prepared.encoding["task"],
        notes=prepared.notes,
        class_names=class_names(prepared.encoding["target"]),
        encoding=prepared.encoding,
    )


def _rows(encoded: Encoded) -> TextRows | TensorRows:
    targets = torch.from_numpy(encoded.targets)
    if isinstance(encoded.inputs, list):
        return TextRows(encoded.inputs, targets)
    if isinstance(encoded.inputs, CompactFeatures):
        return CompactRows(encoded.inputs, targets)
    return TensorRows(torch.from_numpy(encoded.inputs), targets)
