"""Which rows of a table must share a split: copies of a row, and the rows of one identifier."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

import numpy as np

from runner.errors import InputError

from ..duplicates import LEAKAGE_REMEDY, first_occurrences, first_rows, hash_rows
from .columns import Cells, Column
from .encoding import Options, chosen_kinds
from .kinds import MIN_IDENTIFIERS, kind_of, name_words
from .numbers import share_matching

OWNER = r"(.* )?(patient|subject|participant|customer|client|user|person|speaker|student|account|household|session)"
OWNER_ID = re.compile(rf"{OWNER} ?(id|no|nr|num|number|key|code)")
# The id of a type or of a place is a category.
ANY_ID = re.compile(
    rf"{OWNER}|(?!.*(type|class|category|status|genre|brand|city|region|state|country) )(.* )?(uu|gu)?id"
)
MIN_OWNERS = 5
READ_KINDS = ("number", "date", "category", "text")
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def all_kinds(cells: Cells, target: str, options: Options) -> dict[str, str]:
    """The kind of each column but the target, inferred from all rows, since the splits are not drawn yet."""
    chosen, rows, noted = chosen_kinds(cells, options), np.arange(cells.table.num_rows), len(cells.notes)
    kinds = {name: chosen.get(name, "text") for name in cells.names if name != target}
    for name in kinds.keys() - chosen.keys():
        with suppress(InputError):  # Fitting raises it again, unless the model reads the column as text.
            kinds[name] = kind_of(cells, name, rows, options.max_categories)
    del cells.notes[noted:]
    return kinds


def repeating_identifiers(cells: Cells, kinds: Mapping[str, str], options: Options) -> list[str]:
    """The identifier columns whose values repeat, such as a patient id. A column listed as a feature is excluded."""
    chosen, found = chosen_kinds(cells, options), []
    for name, kind in kinds.items():
        words = name_words(name)
        fewest = MIN_OWNERS if OWNER_ID.fullmatch(words) else MIN_IDENTIFIERS if ANY_ID.fullmatch(words) else None
        may_be = chosen.get(name, "ignored") == "ignored" and kind != "date"
        if fewest and may_be and fewest <= len(cells[name].texts) < cells[name].counts.sum():
            found.append(name)
    return found


def refuse_shared_values(name: str, shared: Collection[str], whose: str) -> None:
    if shared:
        raise InputError(
            f"Values of {whose} identifier {name!r} are also in the training data, as {min(shared)!r}.\n"
            f"Give each to one split alone, or list the column in data.categorical to learn from it. {LEAKAGE_REMEDY}"
        )


def row_keys(cells: Cells, kinds: Mapping[str, str]) -> np.ndarray:
    """A key per row that ignores the target and the columns that the model does not read."""
    keys = np.zeros(cells.table.num_rows, np.uint64)
    for name, kind in kinds.items():
        if kind in READ_KINDS and name in cells.names:
            column = cells[name]
            if kind == "number":
                values = column.parsed(kind, column.styles(kind)[0]).view(np.uint64)
            else:
                values = hash_rows(map(str.encode, column.values))
            keys = (keys ^ np.append(values, MULTIPLIER)[column.codes]) * MULTIPLIER
            keys ^= keys >> np.uint64(32)
    return keys


def groups_of(cells: Cells, identifiers: Sequence[str], copies: Sequence[np.ndarray]) -> np.ndarray:
    """For each row, the first row of its group. Rows are grouped by a shared identifier, or as `copies`."""
    links = [first_rows(_codes_with_distinct_gaps(cells[name])) for name in identifiers]
    groups = _joined(links, cells.table.num_rows)
    if len(links) > 1 and _has_giant_group(groups):
        raise InputError(
            f"The identifiers {' and '.join(identifiers)} tie most rows together, so they cannot each stay in one "
            f"split.\nName in data.group the one that will be new in real use. {LEAKAGE_REMEDY}"
        )
    # Rows that are equal by chance can chain all groups into one.
    return groups if _has_giant_group(merged := _joined([groups, *copies], len(groups))) else merged


def copies_of(cells: Cells, kinds: Mapping[str, str], keys: np.ndarray) -> list[np.ndarray]:
    """Find duplicates: of whole rows, and within columns whose values are nearly all distinct."""
    read = [name for name, kind in kinds.items() if kind in READ_KINDS]
    if len(read) == 1 and kinds[read[0]] == "category" and share_matching(cells[read[0]].texts, " ") < 0.5:
        keys = np.arange(len(keys))  # From one category alone, a model can learn only values that it has seen.
    others = [_codes_with_distinct_gaps(cells[name]) for name, kind in kinds.items() if kind == "identifier"]
    return [first_occurrences(one) for one in (keys, *others)]


def _codes_with_distinct_gaps(column: Column) -> np.ndarray:
    return np.where(column.codes >= 0, column.codes, -1 - np.arange(len(column.codes)))


def _has_giant_group(groups: np.ndarray) -> bool:
    return bool(np.bincount(groups).max() > len(groups) / 2)


def _joined(links: Sequence[np.ndarray], count: int) -> np.ndarray:
    rows = np.arange(count)
    links = [link for link in links if (link != rows).any()]
    if len(links) <= 1:
        return links[0] if links else rows
    from scipy.sparse import coo_matrix, csgraph  # Few tables need it, and it is slow to import.

    graph = coo_matrix(
        (np.ones(count * len(links)), (np.tile(rows, len(links)), np.concatenate(links))), (count, count)
    )
    return first_rows(csgraph.connected_components(graph, directed=False)[1])
