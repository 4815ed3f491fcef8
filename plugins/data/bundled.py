"""Data that needs no download."""

import gzip
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from runner.engine import Splits, TensorRows

from .folds import chosen_fold

DIGITS_SPLITS = {"train": slice(1257), "val": slice(1257, 1437), "test": slice(1437, None)}


def digits(folds: int | None = None, fold: int | None = None) -> Splits:
    """scikit-learn's 1,797 handwritten digits of 1×8×8, centred, in one fixed split."""
    table = torch.from_numpy(_digits_table())
    images, labels = ((table[:, :-1] - 5) / 6).float().view(-1, 1, 8, 8), table[:, -1].long()
    order = np.random.RandomState(0).permutation(len(table))
    parts = {name: order[span] for name, span in DIGITS_SPLITS.items()}
    if chosen := chosen_fold(folds, fold):
        parts |= chosen.split(np.r_[parts["train"], parts["val"]], labels.numpy())
    datasets = {name: TensorRows(images[rows], labels[rows], 10) for name, rows in parts.items()}
    return Splits(datasets, notes=[str(chosen)] if chosen else [])


def points(x: Sequence[float], y: Sequence[float]) -> dict[str, TensorRows]:
    """Pairs of numbers from the config, for regression."""
    rows = TensorRows(torch.tensor(x, dtype=torch.float64).unsqueeze(1), torch.tensor(y, dtype=torch.float64))
    return {"train": rows, "test": rows}


def _digits_table() -> np.ndarray:
    # Importing scikit-learn would cost each replica more time than the default run trains for.
    spec = find_spec("sklearn")
    if spec and spec.origin and (file := Path(spec.origin).parent / "datasets/data/digits.csv.gz").exists():
        return np.loadtxt(gzip.decompress(file.read_bytes()).splitlines(), delimiter=",")
    from sklearn.datasets import load_digits

    return np.column_stack(load_digits(return_X_y=True)).astype(float)
