"""Stratified splits. They depend on the targets, any groups and a seed of their own, and on nothing else."""

from collections.abc import Mapping

import numpy as np

from runner.errors import InputError

QUANTILES = 10


def strata_of_numbers(targets: np.ndarray) -> np.ndarray:
    ranks = np.argsort(np.argsort(targets, kind="stable"))
    return ranks * max(1, min(QUANTILES, len(targets) // 10)) // len(targets)


def split(strata: np.ndarray, sizes: Mapping[str, float], seed: int) -> dict[str, np.ndarray]:
    """Row numbers in file order. A size below 1 is a share. Every stratum keeps a row for training."""
    total = len(strata)
    # RandomState's stream is frozen, so a newer NumPy gives the same split.
    order = np.random.RandomState(seed).permutation(total)
    order = order[np.argsort(strata[order], kind="stable")]
    groups = np.split(order, np.flatnonzero(np.diff(strata[order])) + 1)
    counts = _counts(sizes, total)
    if sum(counts.values()) > total - len(groups):
        asked = " and ".join(f"data.{name}_size={size}" for name, size in sizes.items())
        raise InputError(
            f"{asked} take {sum(counts.values())} of {total} rows, and the training needs {len(groups)}, one for each "
            "class.\nLower them, or check data.target."
        )
    splits = {}
    for name in sorted(counts):  # Test rows come first, so that they do not change with the validation's size.
        taken = _shares(np.array([len(group) for group in groups]), counts[name])
        splits[name] = np.sort(np.concatenate([group[:count] for group, count in zip(groups, taken, strict=True)]))
        groups = [group[count:] for group, count in zip(groups, taken, strict=True)]
    return {"train": np.sort(np.concatenate(groups)), **splits}


def split_groups(
    strata: np.ndarray, groups: np.ndarray, sizes: Mapping[str, float], seed: int
) -> dict[str, np.ndarray]:
    """As `split`, but each group, numbered from 0, stays whole. So the sizes are met only as nearly as that allows."""
    rows = np.bincount(groups)
    pairs, counts = np.unique(np.column_stack([groups, strata]), axis=0, return_counts=True)
    # A group counts towards the stratum that most of its rows have.
    stratum = pairs[np.lexsort((counts, pairs[:, 0]))][np.cumsum(np.bincount(pairs[:, 0])) - 1, 1]
    left = np.random.RandomState(seed).permutation(len(rows))
    left = left[np.argsort(stratum[left], kind="stable")]
    splits = {}
    for name, count in sorted(_counts(sizes, len(strata)).items()):
        taken = _evenly(rows[left], count)
        if taken.all():
            raise InputError(
                f"data.{name}_size={sizes[name]} leaves none of the {len(rows)} groups for training.\n"
                "Lower it, or choose another data.group."
            )
        splits[name], left = np.flatnonzero(np.isin(groups, left[taken])), left[~taken]
    return {"train": np.flatnonzero(np.isin(groups, left)), **splits}


def _evenly(sizes: np.ndarray, count: int) -> np.ndarray:
    """Choose groups with about `count` rows in all, spread evenly through the list."""
    taken, held = np.zeros(len(sizes), bool), 0
    for place, (size, due) in enumerate(zip(sizes.tolist(), sizes.cumsum() * count / sizes.sum(), strict=True)):
        if held + size / 2 <= due:
            taken[place], held = True, held + size
    if count and not held:
        taken[sizes.argmin()] = True
    return taken


def _counts(sizes: Mapping[str, float], total: int) -> dict[str, int]:
    return {name: int(size) if size >= 1 else round(size * total) for name, size in sizes.items()}


def _shares(sizes: np.ndarray, count: int) -> np.ndarray:
    """`count` shared out in proportion, by largest remainder, leaving one of each."""
    due = sizes * count / sizes.sum()
    taken = np.minimum(due.astype(np.int64), sizes - 1)
    for _ in range(count - taken.sum()):
        taken[np.where(taken < sizes - 1, due - taken, -np.inf).argmax()] += 1
    return taken
