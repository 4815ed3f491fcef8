"""Tables that give the images of a flat folder their labels, as Kaggle's and Hugging Face's data sets have them."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from runner.errors import InputError, suggest

from ..file_names import quoted
from ..opening import errors_about
from ..table import Dialect, read_table
from .listing import SUFFIXES, Labelled, split_named

TABLES = (".csv", ".tsv", ".jsonl", ".parquet")
FILE_COLUMN = "file_name"
LABEL_COLUMNS = ("label", "labels", "class", "class_name", "category", "target")
SPLIT_COLUMNS = ("split", "subset", "set")
NO_TABLE = "To take the folders' names as the classes, set data.labels=false."


class LabelTable(NamedTuple):
    """A table whose rows name images."""

    path: Path
    files: list[Path]
    columns: dict[str, list[Any]]
    """All but that of the names."""


def tables_in(root: Path) -> list[Path]:
    """The tables in `root` and its subfolders, except sample submissions, whose labels are made up."""
    found = (path for pattern in ("*", "*/*") for suffix in TABLES for path in root.glob(pattern + suffix))
    return sorted(path for path in found if not re.search(r"^\.|submission", path.name.lower()))


def labelled_by_tables(
    root: Path, images: Sequence[Path], named: Sequence[str] | None, target: str | None, is_new: bool, notes: list[str]
) -> dict[str, list[Labelled]] | None:
    """Each split's images, or None if no table names them. Unless tables are `named`, those in `root` are tried."""
    if not (paths := tables_in(root) if named is None else [_found(root, name) for name in named]):
        return None
    index, tables = _index(images), []
    for path in paths:
        with errors_about(f"data.labels={path}"):
            if listed := _listed(path, root, index, is_asked_for=named is not None):
                tables.append(listed)
    if not (tables := [one for one in tables if one.columns.keys() - set(SPLIT_COLUMNS)]):
        if named is None:
            return None
        raise InputError(f"data.labels={paths[0]} has no column of labels. Add one.")
    if is_new and not any({target, *LABEL_COLUMNS} & {*one.columns, *map(str.lower, one.columns)} for one in tables):
        return None
    target = _label_column(min(tables, key=lambda one: _split_of(one.path, root) not in ("train", None)), target)
    tables, found = [one for one in tables if target in one.columns], dict[Path, tuple[str, str]]()
    for table in tables:
        with errors_about(f"data.labels={table.path}"):
            for file, split, label in _rows(table, root, target):
                if (earlier := found.setdefault(file, (split, label))) != (split, label):
                    raise InputError(
                        f"{file} is a {earlier[0]} image of {earlier[1]!r}, and a {split} image of {label!r}.\n"
                        "Give each image one split and one label."
                    )
    names = quoted([os.path.relpath(one.path, root) for one in tables])
    notes.append(f"the labels are the column {target!r} of {names}")
    splits: dict[str, list[Labelled]] = {}
    for file, (split, label) in sorted(found.items()):
        splits.setdefault(split, []).append(Labelled(file, label))
    return splits


def _found(root: Path, name: str) -> Path:
    path = Path(name).expanduser()
    return path if path.exists() or not (root / path).exists() else root / path


def _index(images: Sequence[Path]) -> dict[str, list[Path]]:
    """Index the images by every trailing part of their paths, with and without the suffix."""
    index = defaultdict(list)
    for file in images:
        for start in range(1, len(file.parts) + 1):
            end = "/".join(file.parts[-start:])
            index[end].append(file)
            index[end.removesuffix(file.suffix)].append(file)
    return dict(index)


def _listed(path: Path, root: Path, index: Mapping[str, list[Path]], is_asked_for: bool) -> LabelTable | None:
    own_split = _split_of(path, root)

    def matches(cell: Any) -> list[Path]:
        found = index.get(re.sub(r"^(\.?/)+", "", str(cell).strip().replace("\\", "/")), [])
        if len(found) > 1:  # Each split may number its images from 0.
            near = [one for one in found if path.parent != root and one.is_relative_to(path.parent)]
            return near or [one for one in found if _split_of(one.parent, root) == (own_split or "train")] or found
        return found

    table = None
    with suppress(InputError):
        table = read_table(str(path), Dialect(header=True))[0]
    try:
        if table is None or any(matches(name) for name in table.column_names):
            table = read_table(str(path), Dialect(header=False))[0]
    except InputError:
        if is_asked_for:
            raise
        return None
    columns = {name: cells for name, cells in table.to_pydict().items() if not name.startswith("Unnamed: ")}
    files = {name: list(map(matches, cells)) for name, cells in columns.items() if name.lower() not in LABEL_COLUMNS}
    counts = {name: len({found[0] for found in some if len(found) == 1}) for name, some in files.items()}
    # A column of numbers may fit by chance, and one of whole names cannot.
    whole = [name for name in counts if counts[name] and Path(str(columns[name][0])).suffix.lower() in SUFFIXES]
    best = [name for name in whole or counts if counts[name] == max(map(counts.__getitem__, whole or counts))]
    # A list of classes may have numbers that are also the names of a few images.
    folders = {found[0].parent for name in best for found in files[name] if found}
    beside = len({file for some in index.values() for file in some if file.parent in folders})
    is_named = bool(best) and (whole or counts[best[0]] >= beside / 4)
    if not best or not counts[best[0]] or not (is_named or is_asked_for):
        if is_asked_for:
            raise InputError("No column holds the names of images under data.path. Add one, such as file_name.")
        return None
    if FILE_COLUMN not in best and any(files[name] != files[best[0]] for name in best):
        raise InputError(f"Each of {quoted(best)} could name the images. Rename the right one to {FILE_COLUMN}.")
    column = FILE_COLUMN if FILE_COLUMN in best else best[0]
    for row, (cell, found) in enumerate(zip(columns[column], files[column], strict=True), 1):
        if len(found) != 1:
            remedy = "Give its path from data.path." if found else "Add the image, or remove the row."
            raise InputError(f"Row {row} names {cell!r}, which fits {len(found)} images. {remedy}\n{NO_TABLE}")
    others = {name: cells for name, cells in columns.items() if name not in best}
    return LabelTable(path, [found[0] for found in files[column]], others)


def _split_of(path: Path, root: Path) -> str | None:
    parts = path.relative_to(root).parts if path.is_relative_to(root) else [path.name]
    return next(filter(None, map(split_named, parts)), None)


def _label_column(table: LabelTable, target: str | None) -> str:
    names = [name for name in table.columns if name.lower() not in SPLIT_COLUMNS]
    if target is not None and target not in names:
        raise InputError(f"data.target={target} is not a column of {table.path}. {suggest(target, names)}")
    if len(usual := [target] if target else [name for name in names if name.lower() in LABEL_COLUMNS] or names) != 1:
        raise InputError(
            f"{table.path} names the images, and any of {quoted(usual)} could be their labels.\n"
            f"Set data.target to that column. {NO_TABLE}"
        )
    return usual[0]


def _rows(table: LabelTable, root: Path, target: str) -> Iterator[tuple[Path, str, str]]:
    """The file, split and label of each row that has a label."""
    splits = next((cells for name, cells in table.columns.items() if name.lower() in SPLIT_COLUMNS), None)
    for row, (file, cell) in enumerate(zip(table.files, table.columns[target], strict=True)):
        label = "" if cell is None else str(cell).strip()
        label = re.sub(r"^(-?\d+)\.0+$", r"\1", label)
        if isinstance(cell, list | dict) or re.fullmatch(r"-?\d*\.\d+", label):
            raise InputError(f"Row {row + 1} has the label {label[:40]}, which is not one class. Set data.target.")
        split = split_named(str(splits[row])) if splits else _split_of(table.path, root) or _split_of(file.parent, root)
        if splits and not split:
            raise InputError(f"Row {row + 1} has the split {splits[row]!r}. Write train, val or test.")
        if label:
            yield file, split or "train", label
