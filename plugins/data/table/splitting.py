"""Stratified splits. They depend on the targets and a seed of their own, and on nothing else."""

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
    counts = {name: int(size) if size >= 1 else round(size * total) for name, size in sizes.items()}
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


def _shares(sizes: np.ndarray, count: int) -> np.ndarray:
    """`count` shared out in proportion, by largest remainder, leaving one of each."""
    due = sizes * count / sizes.sum()
    taken = np.minimum(due.astype(np.int64), sizes - 1)
    for _ in range(count - taken.sum()):
        taken[np.where(taken < sizes - 1, due - taken, -np.inf).argmax()] += 1
    return taken
