"""What the leader learns from the files before training, as plain data: the encoding and an index of blocks."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.engine import digest
from runner.errors import InputError
from runner.progress import report

from ..opening import errors_about
from ..table import CellFormat, Encoded, Options, encode, fit, leakage
from ..table.columns import Cells, find_column
from .blocks import blocks
from .checks import TargetOrder
from .listing import Location


class Source(NamedTuple):
    """The files of one split."""

    location: Location
    names: Sequence[str]


@dataclass(frozen=True)
class Encoder:
    encoding: Mapping[str, Any]
    cell_format: CellFormat
    block_rows: int
    new_rows: bool

    def blocks(self, location: Location, name: str, first: int = 0) -> Iterator[Encoded]:
        return map(itemgetter(0), self.with_cells(location, name, first))

    def with_cells(self, location: Location, name: str, first: int = 0) -> Iterator[tuple[Encoded, Cells]]:
        columns = [spec["name"] for spec in self.encoding["columns"]]
        for number, table in enumerate(blocks(location, name, self.block_rows, first, columns), first):
            with errors_about(_block_name(name, number * self.block_rows)):
                found = [Cells(table, self.cell_format)]
                encoded = encode(found[0], self.encoding, new_rows=self.new_rows)
            yield encoded, found.pop()  # This generator is suspended while its block is trained on.


def block_hash(block: Encoded) -> str:
    return digest([block.inputs, block.targets])


def index(split: str, source: Source, encoder: Encoder, on_block: Callable[[Encoded, Cells], None]) -> dict[str, Any]:
    """Encodes every row, so that a cell that cannot be read stops the run before it trains.

    Each of the result's "files" has its "name", its count of "rows", and the "hashes" of its blocks in one string.
    """
    location, names = source
    files, first_row, size, order = [], None, 0, TargetOrder(encoder.encoding["target"])
    notes: dict[tuple[str, str], str] = {}
    for done, name in enumerate(names):
        if done:  # A single file needs no progress bar.
            report(f"Indexing the {split} files", done, len(names), "file")
        rows, hashes = 0, []
        for block, cells in encoder.with_cells(location, name):
            rows += len(block.targets)
            size += sum(map(sys.getsizeof, block.inputs)) if isinstance(block.inputs, list) else block.inputs.nbytes
            hashes.append(block_hash(block))
            order.add(block.targets)
            on_block(block, cells)
            first_row = first_row or [np.asarray(part[:1]).tolist() for part in (block.inputs, block.targets)]
            for note in block.notes:
                notes.setdefault(_subject(note), f"{note} (in a block of {name}; later blocks are not listed)")
        files.append({"name": name, "rows": rows, "hashes": "".join(hashes)})
    found = {"files": files, "first_row": first_row, "bytes": size, "is_sorted": order.is_sorted()}
    return {"key": location.key, **found, "notes": list(notes.values())}


def fit_sample(
    source: Source,
    target: str | int,
    options: Options,
    cell_format: CellFormat,
    size: int,
    block_rows: int,
    notes: list[str],
    finds_identifiers: bool,
) -> dict[str, Any]:
    """Fit on up to `size` rows, drawn evenly from all files. One more row stands for each class, however late."""
    location, names = source
    random = np.random.RandomState(0)
    sample = class_examples = pa.table({})
    keys, metadata = np.empty(0), None
    labels: set[str] = set()
    for done, name in enumerate(names):
        if done:
            report("Sampling the train files", done, len(names), "file")
        for number, table in enumerate(blocks(location, name, block_rows)):
            with errors_about(_block_name(name, number * block_rows)):
                target = find_column("data.target", target, table.column_names)
                cells, metadata = _as_text(table[target], str(target)), metadata or table.schema.metadata
                # Past the limit the target is a number, or is refused.
                room = max(0, options.max_categories + len(cell_format.missing) + 2 - len(labels))
                new = [label for label in pc.unique(cells).drop_null().to_pylist() if label not in labels][:room]
                if new:
                    labels.update(new)
                    class_examples = _joined(
                        class_examples, table.take(pc.index_in(pa.array(new), cells.combine_chunks()))
                    )
                # The rows with the lowest random keys are an even sample of all that were seen.
                drawn = random.random_sample(len(table))
                enters = drawn < (keys.max() if len(keys) >= size else 1)
                sample, keys = _joined(sample, table.filter(enters)), np.concatenate([keys, drawn[enters]])
                if len(keys) > 2 * size:
                    sample, keys = _lowest(sample, keys, size)
    if not len(keys):
        raise InputError(f"The files of {location} have no rows. Check the path.")
    sample, keys = _lowest(sample, keys, size)
    sampled = Cells(_joined(sample, class_examples).replace_schema_metadata(metadata), cell_format)
    with errors_about("In a sample of the training rows"):
        if finds_identifiers:
            drawn_cells = Cells(sample.replace_schema_metadata(metadata), cell_format)
            kinds = leakage.all_kinds(drawn_cells, str(target), options)
            options = replace(options, identifiers=leakage.repeating_identifiers(drawn_cells, kinds, options))
        encoding = fit(sampled, target, options, cell_format, np.arange(len(keys)))
    notes += dict.fromkeys(sampled.notes)
    return encoding


def _block_name(file: str, start: int) -> str:
    """A prefix for the encoder's messages, whose row numbers count from the start of the block."""
    return f"In {file}, counting after its first {start:,} rows" if start else f"In {file}"


def _subject(note: str) -> tuple[str, str]:
    """A key that is equal for two notes on one column that differ only in their counts and examples."""
    column, _, text = note.partition(": ")
    return (column, re.sub(r"\d+|'.*'", "", text)) if text else ("", "")


def _lowest(sample: pa.Table, keys: np.ndarray, size: int) -> tuple[pa.Table, np.ndarray]:
    kept = np.sort(np.argsort(keys, kind="stable")[:size])
    return sample.take(kept), keys[kept]


def _joined(one: pa.Table, other: pa.Table) -> pa.Table:
    """Concatenate two tables. A column that they store in incompatible types becomes text."""
    if not len(other) and set(other.column_names) <= set(one.column_names):
        return one
    for name in set(one.column_names) & set(other.column_names):
        try:
            pa.unify_schemas([table.select([name]).schema for table in (one, other)], promote_options="permissive")
        except pa.ArrowException:
            one, other = (
                table.set_column(table.column_names.index(name), name, _as_text(table[name], name))
                for table in (one, other)
            )
    try:
        return pa.concat_tables([one, other], promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(f"Its columns do not fit the earlier files': {error}. Save all with one schema.") from error


def _as_text(cells: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    try:
        return cells.cast(pa.string())
    except pa.ArrowException as error:
        raise InputError(f"The column {name!r} holds {cells.type}. Store numbers, dates or text in it.") from error
