"""Cross-validation: one fold of the training rows becomes the validation split."""

import warnings
from dataclasses import dataclass

import numpy as np

from runner.errors import InputError


@dataclass(frozen=True)
class Fold:
    """Fold `number`, from 0, of `count`."""

    count: int
    number: int
    seed: int = 0

    def split(self, rows: np.ndarray, strata: np.ndarray, groups: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Divide the row numbers `rows` into "train" and "val", stratified, and with no group in both.

        `strata` and `groups` are indexed by row number.
        """
        from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold  # It takes a second to import.

        strata = strata[rows]
        most = int(np.unique(strata, return_counts=True)[1].max())
        if most < self.count:
            raise InputError(f"data.folds={self.count} is more than the {most} rows of the largest class. Lower it.")
        if groups is None:
            splitter = StratifiedKFold(self.count, shuffle=True, random_state=self.seed)
        else:
            names, numbers = np.unique(groups[rows], return_inverse=True)
            if len(names) < self.count:
                raise InputError(
                    f"data.folds={self.count} is more than the {len(names)} groups outside the test split.\n"
                    "Lower it, or choose another data.group."
                )
            # What its own shuffle does depends on scikit-learn's version, so the groups are renumbered instead.
            groups = np.random.RandomState(self.seed).permutation(len(names))[numbers]
            splitter = StratifiedGroupKFold(self.count)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The least populated class")  # Some folds then go without it.
            train, val = list(splitter.split(strata, strata, groups))[self.number]
        if not len(val):
            raise InputError(f"The groups leave data.fold={self.number} without rows. Lower data.folds.")
        return {"train": rows[train], "val": rows[val]}

    def __str__(self) -> str:
        return f"fold {self.number} of {self.count} validates; -m 'data.fold=range({self.count})' runs them all"


def chosen_fold(folds: int | None, fold: int | None, seed: int = 0) -> Fold | None:
    return None if folds is None else Fold(folds, fold or 0, seed)
