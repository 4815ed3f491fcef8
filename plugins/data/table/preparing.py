"""From files to encoded splits, as arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from runner.errors import InputError

from ..charsets import GUESSED, mentioning_guessed_charsets
from ..duplicates import draw_with_duplicates, leaked_rows
from ..folds import Fold
from ..opening import errors_about
from ..urls import file_name, redacted
from . import leakage
from .columns import CellFormat, Cells, find_column
from .compact import CompactFeatures
from .encoding import Encoded, Options, chosen_kinds, describe, encode, fit
from .features import numbered, refuse_new_categories
from .formats.reading import read_table, renamed
from .formats.sniffing import Dialect
from .splitting import split, split_groups, strata_of_numbers
from .targets import choose_task, labels, missing_targets

# A split of up to this many values is held expanded, which spares each slice the work.
MAX_EXPANDED = 2**24


@dataclass
class Prepared:
    splits: dict[str, Encoded]
    encoding: Mapping[str, Any]
    notes: list[str]


@dataclass
class TableReader:
    """Reads the files of one experiment, and gathers the notes on them."""

    target: str | int
    dialect: Dialect = field(default_factory=Dialect)
    cell_format: CellFormat = field(default_factory=CellFormat)
    options: Options = field(default_factory=Options)
    drop_missing_targets: bool = False
    notes: list[str] = field(default_factory=list)
    stored_charsets: Mapping[str | None, str | None] = field(default_factory=dict)
    allow_leakage: bool = False
    allow_new_categories: bool = False

    def for_training(
        self,
        path: str,
        others: Mapping[str, str | None],
        sizes: Mapping[str, float],
        seed: int,
        encoding: Mapping[str, Any] | None = None,
        fold: Fold | None = None,
    ) -> Prepared:
        """Read and split the training file. A split that has its own file in `others` takes no rows from `path`."""
        with errors_about(f"data.path={redacted(path)}"), mentioning_guessed_charsets(self.notes):
            cells = self._read(path, encoding)
            name = encoding["target"]["name"] if encoding else find_column("data.target", self.target, cells.names)
            cells = self._with_targets(path, cells, name)
            kinds = {} if self.allow_leakage else leakage.all_kinds(cells, name, self.options)
            identifiers = self._identifiers(path, cells, name, kinds)
            kinds |= dict.fromkeys(identifiers, "group")
            keys = leakage.row_keys(cells, kinds) if kinds else np.arange(cells.table.num_rows)
            copies = leakage.copies_of(cells, kinds, keys)
            drawn = {key: size for key, size in sizes.items() if not others.get(key)}
            rows = self._split(cells, name, drawn, seed, fold, identifiers, copies)
            if not encoding:
                options, distinct = replace(self.options, identifiers=identifiers), np.unique(copies[0][rows["train"]])
                encoding = fit(cells, self.target, options, rows=rows["train"], distinct=distinct)
                if guesses := [note for note in self.notes if GUESSED in note]:
                    encoding = {**encoding, "guessed_charset": guesses[0]}
            whole = self._encode(path, cells, encoding)
        given = {}
        for key, other in others.items():
            if other:
                with errors_about(f"data.{key}_path={redacted(other)}"), mentioning_guessed_charsets(self.notes):
                    held = self._with_targets(other, self._read(other, encoding), name)
                    given[key] = _take(self._encode(other, held, encoding, is_other=True))
                    if kinds:
                        leaked = leaked_rows(keys, leakage.row_keys(held, kinds), key, self.notes)
                        rows = {part: some[~leaked[some]] for part, some in rows.items()}
                        for one in (one for one in identifiers if one in held.names):
                            leakage.refuse_shared_values(one, set(held[one].values) & set(cells[one].values), "its")
        splits = {key: _take(whole, numbers) for key, numbers in rows.items()} | given
        return Prepared(splits, encoding, [*describe(encoding), *([str(fold)] if fold else []), *self.notes])

    def for_prediction(self, path: str, encoding: Mapping[str, Any]) -> Prepared:
        """Read a file as test rows. They also serve as the training rows, from which the model takes its shape."""
        if guess := encoding.get("guessed_charset"):
            self._note(path, [f"the run was trained on {guess}"])
        with errors_about(f"data.path={redacted(path)}"), mentioning_guessed_charsets(self.notes):
            whole = _take(self._encode(path, self._read(path, encoding), encoding, is_other=True, new_rows=True))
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
            self._note(path, [f"{GUESSED} {charset}, as when the run began"])  # The next resume reads this.
        table, notes = read_table(path, dialect, known, self.cell_format.missing)
        if (table.schema.metadata or {}).get(b"header") == b"False" and table.num_columns == len(names):
            table = renamed(table, names)
            notes.append("its columns are taken to be the training file's, in order, without the target")
        self._note(path, notes)
        return Cells(table, self.cell_format)

    def _with_targets(self, path: str, cells: Cells, name: str) -> Cells:
        gaps = cells[find_column("data.target", name, cells.names)].codes < 0
        if not gaps.any():
            return cells
        if gaps.all():
            raise missing_targets(name, gaps, "Fill the column, or choose another data.target.")
        if not self.drop_missing_targets:
            raise missing_targets(name, gaps, "Set data.missing_target=drop to leave them out.")
        self._note(path, [f"{gaps.sum()} rows without a target left out"])
        return Cells(cells.table.filter(~gaps), self.cell_format)

    def _split(
        self,
        cells: Cells,
        name: str,
        sizes: Mapping[str, float],
        seed: int,
        fold: Fold | None,
        identifiers: Sequence[str],
        copies: Sequence[np.ndarray],
    ) -> dict[str, np.ndarray]:
        """Draw the splits. Test rows are drawn first, so they are the same with any fold and with none."""
        strata, firsts = self._strata(cells, name), leakage.groups_of(cells, identifiers, copies)
        sizes = {key: size for key, size in sizes.items() if not (fold and key == "val")}

        def draw(
            strata: np.ndarray, sizes: Mapping[str, float], groups: np.ndarray | None = None
        ) -> dict[str, np.ndarray]:
            rows = split(strata, sizes, seed) if groups is None else split_groups(strata, groups, sizes, seed)
            return rows | fold.split(rows["train"], strata, groups) if fold else rows

        if identifiers:
            return draw(strata, sizes, np.unique(firsts, return_inverse=True)[1])
        return draw_with_duplicates(firsts, sizes, lambda rows, sizes: draw(strata[rows], sizes), self.notes)

    def _identifiers(self, path: str, cells: Cells, target: str, kinds: Mapping[str, str]) -> list[str]:
        """The columns whose values each stay in one split."""
        if self.options.group is None:
            found = leakage.repeating_identifiers(cells, kinds, self.options)
            told = "the rows of each {!r} stay in one split. To learn from it instead, list it in data.categorical"
            self._note(path, list(map(told.format, found)))
            return found
        name = find_column("data.group", self.options.group, cells.names)
        if name == target:
            raise InputError(f"data.group={name} is the target. Name the column that identifies each row's group.")
        if (gaps := cells[name].codes < 0).any():
            raise InputError(
                f"data.group={name} is missing in {gaps.sum()} rows, first in row {gaps.argmax() + 1}.\n"
                "Give every row a group, if need be one of its own."
            )
        return [name]

    def _strata(self, cells: Cells, name: str) -> np.ndarray:
        categorical = chosen_kinds(cells, self.options).get(name) == "category"
        numeric = cells[name].looks_like("number")
        if numeric and choose_task(cells, name, self.options.chosen_task, categorical) == "regression":
            return strata_of_numbers(cells.read(name, "number"))
        spellings = {} if categorical else cells[name].typos
        found = labels(cells, {"name": name, "numeric": numeric, "spellings": spellings})
        classes = list(dict.fromkeys(found))
        if len(classes) > self.options.max_categories:
            fit(cells, name, self.options)  # It says what is wrong with such a target.
        return numbered(cells[name], found, classes)

    def _encode(
        self, path: str, cells: Cells, encoding: Mapping[str, Any], is_other: bool = False, new_rows: bool = False
    ) -> Encoded:
        encoded = encode(cells, encoding, new_rows=new_rows, compact=True)
        if is_other and not self.allow_new_categories:
            refuse_new_categories(cells, encoding["columns"], any(GUESSED in note for note in self.notes))
        self._note(path, encoded.notes)
        return encoded

    def _note(self, path: str, notes: list[str]) -> None:
        listed = notes if len(notes) <= 12 else [*notes[:10], f"and {len(notes) - 10} more such notes"]
        self.notes += [f"{file_name(path)}: {note}" for note in listed]


def _take(whole: Encoded, rows: np.ndarray | None = None) -> Encoded:
    inputs, targets, _ = whole
    if rows is not None:
        inputs, targets = (
            [inputs[row] for row in rows] if isinstance(inputs, list) else inputs.take(rows),
            targets[rows],
        )
    if isinstance(inputs, CompactFeatures) and len(inputs) * inputs.width <= MAX_EXPANDED:
        inputs = inputs.expand()
    return Encoded(inputs, targets, [])
