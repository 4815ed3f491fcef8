"""From files to encoded splits, as arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from runner.errors import InputError

from ..folds import Fold
from ..urls import SECONDS_OUTSIDE_A_RUN
from .columns import Cells, Spelling, find_column
from .compact import CompactFeatures
from .encoding import Encoded, Options, chosen_kinds, describe, encode, fit
from .features import numbered
from .reading import about, read_table, renamed
from .sniffing import Dialect
from .splitting import split, split_groups, strata_of_numbers
from .targets import choose_task, labels, missing_targets

# A split of up to this many values is held expanded, which spares each slice the work.
MOST_EXPANDED = 2**24


@dataclass
class Prepared:
    splits: dict[str, Encoded]
    encoding: Mapping[str, Any]
    notes: list[str]


@dataclass
class Files:
    """Reads the files of one experiment, and gathers the notes on them."""

    target: str | int
    dialect: Dialect = field(default_factory=Dialect)
    spelling: Spelling = field(default_factory=Spelling)
    options: Options = field(default_factory=Options)
    drop_missing_targets: bool = False
    notes: list[str] = field(default_factory=list)
    stored_charsets: Mapping[str | None, str | None] = field(default_factory=dict)
    timeout: float = SECONDS_OUTSIDE_A_RUN

    def for_training(
        self,
        path: str,
        others: Mapping[str, str | None],
        sizes: Mapping[str, float],
        seed: int,
        encoding: Mapping[str, Any] | None = None,
        fold: Fold | None = None,
    ) -> Prepared:
        """A split that has a file among `others` takes no rows from `path`."""
        with about("data.path", path):
            cells = self._read(path, encoding)
            name = encoding["target"]["name"] if encoding else find_column("data.target", self.target, cells.names)
            cells = self._with_targets(path, cells, name)
            drawn = {key: size for key, size in sizes.items() if not others.get(key)}
            rows = self._split(cells, name, drawn, seed, fold)
            encoding = encoding or fit(cells, self.target, self.options, rows=rows["train"])
            whole = self._encode(path, cells, encoding)
        splits = {key: _take(whole, numbers) for key, numbers in rows.items()}
        trained = cells
        for key, other in others.items():
            if other:
                with about(f"data.{key}_path", other):
                    cells = self._with_targets(other, self._read(other, encoding), name)
                    splits[key] = _take(self._encode(other, cells, encoding))
                    self._note_shared_groups(other, cells, trained)
        return Prepared(splits, encoding, [*describe(encoding), *([str(fold)] if fold else []), *self.notes])

    def for_prediction(self, path: str, encoding: Mapping[str, Any]) -> Prepared:
        """Every row is a test row. They stand as the training rows too, from which the model takes its shape."""
        with about("data.path", path):
            whole = _take(self._encode(path, self._read(path, encoding), encoding, new_rows=True))
        return Prepared({"train": whole, "test": whole}, encoding, self.notes)

    def _read(self, path: str, encoding: Mapping[str, Any] | None) -> Cells:
        known = [self.target] if isinstance(self.target, str) else []
        names = [spec["name"] for spec in encoding["columns"]] if encoding else []
        # A training file without a header had numbers for names, which no header would hold.
        if not all(name.isdecimal() for name in names):
            known += names
        dialect = self.dialect
        if charset := self.stored_charsets.get(path):
            dialect = replace(dialect, charset=charset)
            self._note(path, [f"not UTF-8, so read as {charset}, as when the run began"])  # The next resume reads this.
        table, notes = read_table(path, dialect, known, self.spelling.missing, self.timeout)
        if (table.schema.metadata or {}).get(b"header") == b"False" and table.num_columns == len(names):
            table = renamed(table, names)
            notes.append("its columns are taken to be the training file's, in order, without the target")
        self._note(path, notes)
        return Cells(table, self.spelling)

    def _with_targets(self, path: str, cells: Cells, name: str) -> Cells:
        gaps = cells[find_column("data.target", name, cells.names)].codes < 0
        if not gaps.any():
            return cells
        if gaps.all():
            raise missing_targets(name, gaps, "Fill the column, or choose another data.target.")
        if not self.drop_missing_targets:
            raise missing_targets(name, gaps, "Set data.missing_target=drop to leave them out.")
        self._note(path, [f"{gaps.sum()} rows without a target left out"])
        return Cells(cells.table.filter(~gaps), self.spelling)

    def _split(
        self, cells: Cells, name: str, sizes: Mapping[str, float], seed: int, fold: Fold | None
    ) -> dict[str, np.ndarray]:
        """The test rows are drawn first, so they are the same with any fold and with none."""
        strata, groups = self._strata(cells, name), self._groups(cells, name)
        sizes = {key: size for key, size in sizes.items() if not (fold and key == "val")}
        rows = split(strata, sizes, seed) if groups is None else split_groups(strata, groups, sizes, seed)
        if fold:
            rest = rows["train"]
            places = fold.split(strata[rest], None if groups is None else groups[rest])
            rows |= {key: rest[some] for key, some in places.items()}
        return rows

    def _groups(self, cells: Cells, target: str) -> np.ndarray | None:
        if self.options.group is None:
            return None
        name = find_column("data.group", self.options.group, cells.names)
        if name == target:
            raise InputError(f"data.group={name} is the target. Name the column that says whose each row is.")
        if (gaps := cells[name].codes < 0).any():
            raise InputError(
                f"data.group={name} is missing in {gaps.sum()} rows, first in row {gaps.argmax() + 1}.\n"
                "Give every row a group, if need be one of its own."
            )
        return cells[name].codes

    def _note_shared_groups(self, path: str, cells: Cells, trained: Cells) -> None:
        if self.options.group is None:
            return
        name = find_column("data.group", self.options.group, trained.names)
        if name in cells.names and (shared := set(cells[name].values) & set(trained[name].values)):
            self._note(path, [f"{len(shared)} of its groups are also in data.path, as {min(shared)!r}"])

    def _strata(self, cells: Cells, name: str) -> np.ndarray:
        categorical = chosen_kinds(cells.names, self.options).get(name) == "category"
        numeric = cells[name].looks_like("number")
        if numeric and choose_task(cells, name, self.options.chosen_task, categorical) == "regression":
            return strata_of_numbers(cells.read(name, "number"))
        spellings = {} if categorical else cells[name].misspelt
        found = labels(cells, {"name": name, "numeric": numeric, "spellings": spellings})
        classes = list(dict.fromkeys(found))
        if len(classes) > self.options.max_categories:
            fit(cells, name, self.options)  # It says what is wrong with such a target.
        return numbered(cells[name], found, classes)

    def _encode(self, path: str, cells: Cells, encoding: Mapping[str, Any], new_rows: bool = False) -> Encoded:
        encoded = encode(cells, encoding, new_rows=new_rows, compact=True)
        self._note(path, encoded.notes)
        return encoded

    def _note(self, path: str, notes: list[str]) -> None:
        shown = notes if len(notes) <= 12 else [*notes[:10], f"and {len(notes) - 10} more such notes"]
        self.notes += [f"{Path(path).name}: {note}" for note in shown]


def _take(whole: Encoded, rows: np.ndarray | None = None) -> Encoded:
    inputs, targets, _ = whole
    if rows is not None:
        inputs, targets = (
            [inputs[row] for row in rows] if isinstance(inputs, list) else inputs.take(rows),
            targets[rows],
        )
    if isinstance(inputs, CompactFeatures) and len(inputs) * inputs.width <= MOST_EXPANDED:
        inputs = inputs.expand()
    return Encoded(inputs, targets, [])
