"""The target column, as class numbers or as standardised numbers."""

import numpy as np

from runner.contracts import IGNORED_TARGET
from runner.errors import InputError

from ..migration import LEGACY_RELEASES
from .columns import Cells
from .features import Spec, corrected_values, moments, note_lookalikes, numbered, spellings
from .kinds import note_codes
from .numbers import matching

MAX_INTEGER_CLASSES = 20
MAX_DOUBTFUL_CLASSES = 1000
LABEL_LIST = r"^(0|[1-9]\d*)(, ?(0|[1-9]\d*))*$"


def choose_task(cells: Cells, name: str, chosen_task: str | None, categorical: bool = False) -> str:
    """Choose the task. `chosen_task` is a name or a `_target_`; with a custom task, the column decides."""
    chosen, is_careful = (
        (chosen_task or "").rpartition(".")[2].lower(),
        cells.cell_format.release not in LEGACY_RELEASES,
    )
    if is_careful and chosen != "regression" and not categorical:
        _refuse_label_lists(cells, name)
    if chosen in ("classification", "regression"):
        return chosen
    if categorical or not cells[name].looks_like("number"):
        return "classification"
    values = cells.read(name, "number")
    distinct = np.unique(values[~np.isnan(values)])
    # Counts are whole numbers too, so only a few of them, which recur, are taken as classes.
    few = len(distinct) <= min(MAX_INTEGER_CLASSES, max(2, len(values) / 2))
    if not (distinct % 1 == 0).all():
        return "regression"
    # Classes are numbered from 0 or 1 without gaps, though a rare one may be absent.
    is_numbering = not few and distinct[0] in (0, 1) and len(distinct) >= 0.95 * (distinct[-1] - distinct[0] + 1)
    if is_careful and is_numbering and not chosen and len(distinct) <= min(MAX_DOUBTFUL_CLASSES, len(values) / 2):
        raise InputError(
            f"data.target={name} takes the whole numbers from {distinct[0]:g} to {distinct[-1]:g}, which may be "
            "classes or amounts.\nSet task=classification or task=regression."
        )
    return "classification" if few else "regression"


def _refuse_label_lists(cells: Cells, name: str) -> None:
    """Refuse targets such as 3,7, which may be lists of labels, unless a decimal comma is set or seen elsewhere."""
    texts = cells[name].texts
    if cells[name].typed or cells.cell_format.decimal or not matching(texts, LABEL_LIST).all():
        return
    lists = matching(texts, ",") & ~matching(texts, r"^\d{1,3}(,\d{3})+$")
    if lists.any() and "," not in [style for other, style in cells.styles_shown("number").items() if other != name]:
        raise InputError(
            f"{cells[name].place(int(lists.argmax()))}, which may be several labels, and a row can have only one.\n"
            "Keep one label in each row, or list the column in data.categorical to make each combination a class. "
            "For a decimal comma, set data.decimal=comma."
        )


def labels(cells: Cells, spec: Spec) -> list[str]:
    """The label of each of the column's values. Numbers are spelt one way, so that 1 and 1.0 are one class."""
    name = spec["name"]
    column = cells[name]
    spelt = corrected_values(column, spec)
    if spec["numeric"]:
        parsed = column.parsed("number", cells.style(name, "number") or ".").tolist()
        for place, number in enumerate(parsed):
            if abs(number) < 2**53:  # Beyond it, two labels could round to one.
                spelt[place] = repr(number).removesuffix(".0")
    return spelt


def fit_target(cells: Cells, name: str, task: str, rows: np.ndarray, max_categories: int, as_written: bool) -> Spec:
    column = cells[name]
    if task == "regression":
        if not column.looks_like("number"):
            raise InputError(
                f"task=regression needs numbers, and the column {name!r} holds {column.values[:3]}.\n"
                "Set task=classification, or another data.target."
            )
        return {"name": name, "style": cells.style(name, "number"), **moments(name, cells.read(name, "number")[rows])}
    numeric = column.looks_like("number") and not np.isnan(column.parsed("number", column.styles("number")[0])).any()
    spec = {"name": name, "numeric": numeric, **({} if as_written else spellings(cells, name))}
    found = sorted(set(labels(cells, spec)))
    if not 2 <= len(found) <= max_categories:
        raise InputError(
            f"data.target={name} has {len(found)} distinct values, and classification takes from 2 to "
            f"data.max_categories={max_categories}.\nChoose another target, set task=regression, or raise the limit."
        )
    note_lookalikes(cells, name, found)
    note_codes(cells, name)
    spec["classes"] = sorted(found, key=float) if numeric else found
    if names := {str(number): one for number, one in enumerate(cells.class_labels.get(name, ()))}:
        spec["class_names"] = [names.get(label, label) for label in spec["classes"]]
    return spec


def class_names(target: Spec) -> list[str] | None:
    return target.get("class_names", target.get("classes"))


def encode_target(cells: Cells, spec: Spec, optional: bool) -> np.ndarray:
    """With `optional`, a target that is absent, missing or of an unknown class becomes -100, or NaN for a number."""
    name, classes = spec["name"], spec.get("classes")
    if optional and name not in cells.names:
        return np.full(cells.table.num_rows, IGNORED_TARGET if classes else np.nan)
    column = cells[name]
    if (gaps := column.codes < 0).any():
        if not optional:
            raise missing_targets(name, gaps, "Remove those rows.")
        cells.notes.append(f"{name}: {gaps.sum()} rows have no target, and are predicted but not scored")
    if not classes:
        return (cells.read(name, "number", spec["style"]) - spec["mean"]) / spec["scale"]
    found = numbered(column, labels(cells, spec), classes).astype(np.int64)
    found[found < 0] = IGNORED_TARGET
    if (unknown := (found < 0) & ~gaps).any():
        place = column.place(column.codes[unknown.argmax()])
        if not optional:
            raise InputError(f"{place}, a class that the training rows lack. Correct it, or add such rows to them.")
        cells.notes.append(f"{place}, an unknown class. {unknown.sum()} such rows are predicted but not scored")
    return found


def missing_targets(name: str, gaps: np.ndarray, remedy: str) -> InputError:
    return InputError(
        f"data.target={name} is missing in {gaps.sum()} of {len(gaps)} rows, first in row {gaps.argmax() + 1}.\n"
        f"{remedy} If a text such as NA is a label, take it out of data.missing."
    )
