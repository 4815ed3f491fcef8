"""An encoding is plain data: the target's and each column's kind, with what the training rows showed of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from runner.errors import InputError
from runner.progress import still_working
from runner.text import first_few

from .columns import CellFormat, Cells, find_column
from .compact import CompactFeatures
from .features import Spec, coded_features, fit_column, number_features
from .kinds import kind_of
from .targets import choose_task, encode_target, fit_target

MAX_COLUMNS = 10_000
MAX_FEATURES = 100_000
MAX_VALUES = 2**30
MAX_LISTED = 16
GAIN_SAMPLE_ROWS = 4096
MAX_STRENGTH = 2.9


@dataclass(frozen=True)
class Options:
    """Columns are given by name or number. `as_text` is for a model that has a tokenizer."""

    ignore: Sequence[str | int] = ()
    categorical: Sequence[str | int] = ()
    text: Sequence[str | int] = ()
    max_categories: int = 1000
    text_features: int = 2048
    chosen_task: str | None = None
    as_text: bool = False
    numeric: Sequence[str | int] = ()
    group: str | int | None = None
    identifiers: Sequence[str] = ()
    """The columns that were found to group the rows."""


class Encoded(NamedTuple):
    inputs: Any
    """float32 of (rows, features), CompactFeatures that stand for it, or a list of strings under `as_text`."""
    targets: np.ndarray
    """int64 class numbers, or standardised float64, which the regression task turns back into the target's units."""
    notes: list[str]


def fit(
    table: pa.Table | Cells,
    target: str | int,
    options: Options | None = None,
    cell_format: CellFormat | None = None,
    rows: np.ndarray | None = None,
    distinct: np.ndarray | None = None,
) -> dict[str, Any]:
    """Learn from the training `rows`, by default all. Others only show how cells are spelt and which classes exist.

    A column's kind is judged by the `distinct` ones among them, if that is given.
    The result has "task", "columns", "width" and "target", which for classification holds "classes".
    """
    cells, options = _cells(table, cell_format), options or Options()
    check_names(cells.names)
    rows = np.arange(cells.table.num_rows) if rows is None else rows
    name = find_column("data.target", target, cells.names)
    kinds = chosen_kinds(cells, options)
    categorical = kinds.get(name) == "category"
    task = choose_task(cells, name, options.chosen_task, categorical)
    encoding: Spec = {"format": 1, "task": task, "as_text": options.as_text, "gain": 1.0}
    encoding["target"] = fit_target(cells, name, task, rows, options.max_categories, as_written=categorical)
    others, distinct = [other for other in cells.names if other != name], rows if distinct is None else distinct
    encoding["columns"] = [_fit_column(cells, other, kinds.get(other), rows, distinct, options) for other in others]
    encoding["width"] = width = sum(spec["width"] for spec in encoding["columns"])
    if not width:
        raise InputError(
            "\n".join(["No column is left to learn from.", *describe(encoding)])
            + "\nCheck data.ignore, or list a column in data.categorical or data.text. For a CSV, check data.separator."
        )
    if width > MAX_FEATURES:
        raise InputError(f"The columns give {width} features, and the limit is {MAX_FEATURES}. Use data.ignore.")
    if task == "regression" and not options.as_text:
        sample = Cells(cells.table.take(rows[:: math.ceil(len(rows) / GAIN_SAMPLE_ROWS)]), cells.cell_format)
        encoding["gain"] = _gain(_expanded(_features(sample, encoding)))
    return encoding


def encode(
    table: pa.Table | Cells,
    encoding: Mapping[str, Any],
    cell_format: CellFormat | None = None,
    new_rows: bool = False,
    compact: bool = False,
) -> Encoded:
    """Every row, in order. Columns are found by name. `new_rows` may lack targets, which become -100 or NaN."""
    cells = _cells(table, cell_format)
    check_names(cells.names)
    used = [spec["name"] for spec in encoding["columns"] if spec["width"]]
    needed = used if new_rows else [*used, encoding["target"]["name"]]
    if lacking := sorted(set(needed) - set(cells.names)):
        raise InputError(
            f"The table lacks the columns {first_few(lacking, 5)}, which the training data had. It has "
            f"{first_few(cells.names, 5)}.\nAdd them. For a CSV, check data.header and data.separator."
        )
    inputs: Any = _texts(cells, used) if encoding["as_text"] else _features(cells, encoding)
    if not compact and not encoding["as_text"]:
        inputs = _expanded(inputs)
    targets = encode_target(cells, encoding["target"], new_rows)
    return Encoded(inputs, targets, list(dict.fromkeys(cells.notes)))


def describe(encoding: Mapping[str, Any]) -> list[str]:
    """How each column is read: a line for each, or in a wide table for each kind."""
    target, columns = encoding["target"], encoding["columns"]
    what = f"{len(target['classes'])} classes" if "classes" in target else "a number"
    lines = [f"{target['name']}: the target, {what}"]
    if target.get("numeric"):
        lines[0] += " (task=regression reads it as a number)"
    if len(columns) <= MAX_LISTED:
        return lines + [f"{spec['name']}: {_reading(spec)}" for spec in columns]
    for kind in dict.fromkeys(spec["kind"] for spec in columns):
        alike = [spec for spec in columns if spec["kind"] == kind]
        gaps = sum(spec["missing"] for spec in alike if spec["width"])
        reading = kind + _missing_in_training(gaps) if alike[0]["width"] else f"left out ({kind})"
        lines.append(f"{first_few([spec['name'] for spec in alike], 5)}: {reading}")
    return lines


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"The table has {columns} columns, and the limit is {MAX_COLUMNS}. Save it with fewer.")


def check_names(names: Sequence[str]) -> None:
    check_width(len(names))
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InputError(f"Two columns are named {twice!r}. Rename one, or set data.header=false if that row is data.")


def chosen_kinds(cells: Cells, options: Options) -> dict[str, str]:
    listed = {"numeric": "number", "categorical": "category", "text": "text", "ignore": "ignored"}
    groups = options.identifiers if options.group is None else [find_column("data.group", options.group, cells.names)]
    found = dict.fromkeys(cells.class_labels, "category") | dict.fromkeys(groups, "group")
    return found | {
        find_column(f"data.{key}", wanted, cells.names): kind
        for key, kind in listed.items()
        for wanted in getattr(options, key)
    }


def _cells(table: pa.Table | Cells, cell_format: CellFormat | None) -> Cells:
    return table if isinstance(table, Cells) else Cells(table, cell_format or CellFormat())


def _fit_column(
    cells: Cells, name: str, kind: str | None, rows: np.ndarray, distinct: np.ndarray, options: Options
) -> Spec:
    if kind in ("ignored", "group"):
        return {"name": name, "kind": kind, "missing": 0, "width": 0}
    if options.as_text:
        return {"name": name, "kind": "tokens", "missing": 0, "width": 1}
    found = kind or kind_of(cells, name, distinct, options.max_categories)
    return fit_column(cells, name, found, rows, options.max_categories, options.text_features, kind == "category")


def _features(cells: Cells, encoding: Mapping[str, Any]) -> CompactFeatures:
    rows, used = cells.table.num_rows, [spec for spec in encoding["columns"] if spec["width"]]
    number_width = sum(spec["width"] for spec in used if spec["kind"] in ("number", "date"))
    _check_size(rows, number_width, "Use data.ignore, or stream smaller files with data=shards.")
    numbers, first = np.zeros((rows, number_width), np.float32), 0
    places: list[int] = []
    coded = []
    for spec in used:
        if spec["kind"] in ("number", "date"):
            number_features(cells, spec, numbers[:, len(places) : len(places) + spec["width"]])
            places += range(first, first + spec["width"])
        else:
            coded.append((first, coded_features(cells, spec)))
        first += spec["width"]
        still_working()
    return CompactFeatures(encoding["width"], numbers, np.array(places, np.int64), coded, encoding["gain"])


def _expanded(features: CompactFeatures) -> np.ndarray:
    _check_size(len(features), features.width, "Use data.ignore, or lower data.text_features or data.block_rows.")
    return features.expand()


def _check_size(rows: int, width: int, remedy: str) -> None:
    if rows * width > MAX_VALUES:
        raise InputError(f"{rows} rows of {width} features are more than the limit of {MAX_VALUES} values.\n{remedy}")


def _texts(cells: Cells, names: Sequence[str]) -> list[str]:
    columns = [[cells[name].values[code] if code >= 0 else "" for code in cells[name].codes] for name in names]
    return ["\n".join(filter(None, row)) for row in zip(*columns, strict=True)]


def _gain(features: np.ndarray) -> float:
    """A scale for the features. A squared error diverges when many features are correlated, unless they are scaled.

    The factor is a power of two, which is exact and hides the last bits of the estimate.
    """
    # Power iteration for the largest eigenvalue of the features' second moments.
    direction = np.asarray(np.random.RandomState(0).standard_normal(features.shape[1]), np.float32)
    for _ in range(20):
        direction = features.T @ (features @ direction) / len(features)
        if not (strength := float(np.linalg.norm(direction))):
            return 1.0
        direction /= strength
    halvings = math.ceil(math.log(strength / MAX_STRENGTH, 4))  # Halving the features quarters it.
    return 2.0 ** -max(0, halvings)


def _reading(spec: Spec) -> str:
    if not spec["width"]:
        return f"left out ({spec['kind']})"
    style = {",": ", decimal comma", "dmy": ", day first", "mdy": ", month first"}.get(spec.get("style", ""), "")
    kind = {
        "category": f"{len(spec.get('categories', ()))} categories",
        "text": f"text, its words hashed to {spec['width']} features",
        "tokens": "text, for the model's tokenizer",
    }.get(spec["kind"], str(spec["kind"]))
    return kind + style + _missing_in_training(spec["missing"])


def _missing_in_training(gaps: int) -> str:
    return f", {gaps} missing in training" if gaps else ""
