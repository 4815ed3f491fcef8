"""A split's rows by number, of which only a few blocks are in memory."""

import os
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from runner.engine import digest
from runner.errors import InputError
from runner.plan import Rows

from ..migration import LEGACY_RELEASES
from ..table import Encoded
from .indexing import Encoder, block_hash
from .listing import Location


@dataclass
class Cursor:
    """An open file, and the block that was last read from it."""

    rest: Iterator[Encoded]
    number: int
    block: Encoded | None = None


DIGITS = len(digest(None))
MAX_HELD_BYTES = 256 * 2**20


class ShardRows:
    """A `Streamed` data set over the files of one `survey.index`. Each block is checked against its hash there."""

    def __init__(self, location: Location, index: Mapping[str, Any], encoder: Encoder) -> None:
        self.location, self.encoder, self._files, self._first_row = (
            location,
            encoder,
            index["files"],
            index["first_row"],
        )
        self.file_rows = [file["rows"] for file in self._files]
        self.block_rows = encoder.block_rows
        self._starts = np.cumsum([0, *self.file_rows])
        self._max_open = 8
        self.may_be_rearranged = location.release not in LEGACY_RELEASES
        self.is_sorted, self._bytes = index["is_sorted"], index["bytes"]
        self._held: list[np.ndarray] = []
        # By process, since a loader worker must not move the files that it inherits.
        self._cursors: dict[int, OrderedDict[tuple[int, int], Cursor]] = {}

    def read_in_streams(self, count: int) -> None:
        self._max_open = 2 * count  # A slice may end one file and begin the next.

    def hold(self) -> bool:
        """Keep all rows in memory if they fit, so that any order is cheap to read."""
        if self._bytes <= MAX_HELD_BYTES and not self._held:
            counts = (-(-rows // self.block_rows) for rows in self.file_rows)
            blocks = [self._block(file, number) for file, count in enumerate(counts) for number in range(count)]
            kind = object if self.encoder.encoding["as_text"] else None
            self._held = [np.concatenate([np.asarray(block.inputs, kind) for block in blocks])]
            self._held.append(np.concatenate([block.targets for block in blocks]))
        return bool(self._held)

    def content_hash(self) -> str:
        return digest([file["hashes"] + "/" for file in self._files])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, row: int) -> tuple[Any, Any]:
        inputs, targets = self.fetch_rows(np.array([range(len(self))[row]]))
        return inputs[0], targets[0]

    def fetch_rows(self, rows: Rows) -> list[Any]:
        encoding = self.encoder.encoding
        as_text = encoding["as_text"]
        inputs = np.empty(len(rows), object) if as_text else np.empty((len(rows), encoding["width"]), np.float32)
        targets = np.empty(len(rows), np.int64 if "classes" in encoding["target"] else np.float64)
        if self._held:
            inputs, targets = (part[rows] for part in self._held)
        elif rows.tolist() == [0]:  # Every process learns the shapes from this row, whoever holds its file.
            inputs[:], targets[:] = self._first_row
        else:
            files = np.searchsorted(self._starts, rows, side="right") - 1
            numbers, offsets = np.divmod(rows - self._starts[files], self.block_rows)
            for file, number in sorted(set(zip(files.tolist(), numbers.tolist(), strict=True))):
                block, here = self._block(file, number), (files == file) & (numbers == number)
                inputs[here] = np.asarray(block.inputs, inputs.dtype)[offsets[here]]
                targets[here] = block.targets[offsets[here]]
        return [inputs.tolist() if as_text else torch.from_numpy(inputs), torch.from_numpy(targets)]

    def _block(self, file: int, number: int) -> Encoded:
        cursors = self._cursors.setdefault(os.getpid(), OrderedDict())
        name, hashes = self._files[file]["name"], self._files[file]["hashes"]
        cursor = cursors.pop((file, number), None) or cursors.pop((file, number - 1), None)
        if cursor is None:
            cursor = Cursor(self.encoder.blocks(self.location, name, number), number - 1)
        if cursor.block is None or cursor.number != number:
            expected = hashes[number * DIGITS : (number + 1) * DIGITS]
            cursor.block, cursor.number = next(cursor.rest, None), number
            if cursor.block is None or block_hash(cursor.block) != expected:
                raise InputError(
                    f"{name} of {self.location} has different rows than at the start of the run, "
                    f"from row {number * self.block_rows + 1:,} or later.\n"
                    "Give every host the same files, and leave them as they are while a run reads them."
                )
            if (number + 1) * DIGITS == len(hashes):
                cursor.rest = iter(())  # Closes the file.
        cursors[file, number] = cursor
        while len(cursors) > self._max_open:
            cursors.popitem(last=False)
        return cursor.block
