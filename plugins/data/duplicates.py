"""Keeping the copies of a row in one split, so that no score rewards what the model has memorised."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
from xxhash import xxh3_64_intdigest

from runner.errors import InputError
from runner.text import counted

Draw = Callable[[np.ndarray, Mapping[str, float]], dict[str, np.ndarray]]

MIN_COMMON_ROWS, MIN_COMMON_SHARE = 5, 0.02
MIN_REFUSED_COPIES = 20
LEAKAGE_REMEDY = "If such rows recur in real use too, set data.allow_leakage=true."


def hash_rows(rows: Iterable[bytes]) -> np.ndarray:
    """A hash for each row. Copies of a row get the same hash, in any file."""
    return np.fromiter(map(xxh3_64_intdigest, rows), np.uint64)


def is_common(keys: np.ndarray) -> np.ndarray:
    """For each row, whether its value is so frequent that repeats are expected, as with three yes-or-no columns.

    Such rows are not duplicates: they are just as common in real use.
    """
    _, which, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[which] >= max(MIN_COMMON_ROWS, MIN_COMMON_SHARE * len(keys))


def first_rows(keys: np.ndarray) -> np.ndarray:
    """For each row, the first that has its key."""
    _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
    return firsts[which]


def first_occurrences(keys: np.ndarray) -> np.ndarray:
    """For each row, the first of its copies."""
    return np.where(is_common(keys), np.arange(len(keys)), first_rows(keys))


def draw_with_duplicates(
    firsts: np.ndarray, sizes: Mapping[str, float], draw: Draw, notes: list[str]
) -> dict[str, np.ndarray]:
    """Draw the splits with each row's duplicates beside it. `draw` sees only distinct rows, and returns positions."""
    distinct = np.unique(firsts)
    if copies := len(firsts) - len(distinct):
        sizes = {
            name: max(1, size * len(distinct) // len(firsts)) if size >= 1 else size for name, size in sizes.items()
        }
        notes.append(f"{counted(copies, 'row')} repeat others, and stay in their splits; see data.allow_leakage")
    return {name: np.flatnonzero(np.isin(firsts, distinct[places])) for name, places in draw(distinct, sizes).items()}


def draw_without_leakage(
    keys: np.ndarray, held: Mapping[str, np.ndarray], sizes: Mapping[str, float], draw: Draw, notes: list[str]
) -> dict[str, np.ndarray]:
    """Draw splits as `draw_with_duplicates` does, and leave out every duplicate of a row in `held`.

    `held` has the keys of the splits that the user supplied as separate files.
    """
    leaked = np.zeros(len(keys), bool)
    for split, held_keys in held.items():
        leaked |= leaked_rows(keys, held_keys, split, notes)
    return {
        name: rows[~leaked[rows]]
        for name, rows in draw_with_duplicates(first_occurrences(keys), sizes, draw, notes).items()
    }


def leaked_rows(trained: np.ndarray, held: np.ndarray, split: str, notes: list[str]) -> np.ndarray:
    """A mask of the `trained` rows to leave out, because they duplicate rows of the user's own `split`."""
    leaked = np.isin(trained, held) & ~is_common(trained)
    copies = int(np.isin(held, trained[leaked]).sum())
    if np.array_equal(trained, held):
        raise _refusal(len(held), len(held), split)
    if leaked.sum() > len(trained) / 2 or copies >= max(MIN_REFUSED_COPIES, len(held) / 2):
        raise _refusal(copies, len(held), split)
    if copies:
        notes.append(f"{counted(int(leaked.sum()), 'row')} of data.path left out, being copies of {split} rows")
    return leaked


def check_overlap(copies: int, total: int, split: str, max_share: float, notes: list[str], unit: str = "row") -> None:
    """Refuse or report rows that also occur in training, for data from which no row can be left out."""
    if copies >= max(MIN_REFUSED_COPIES, max_share * total):
        raise _refusal(copies, total, split, unit)
    if copies:
        notes.append(f"{copies:,} of {counted(total, f'{split} {unit}')} also occur in training")


def _refusal(copies: int, total: int, split: str, unit: str = "row") -> InputError:
    return InputError(
        f"{copies:,} of {counted(total, f'{split} {unit}')} also occur in the training data, so the score would "
        f"reward memorising.\nRemove the copies from data.path, or hold out other data. {LEAKAGE_REMEDY}"
    )
