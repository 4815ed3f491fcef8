"""Metrics whose torchmetrics form misleads on some splits, or is too large for a default."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics.classification import MulticlassAUROC, MulticlassConfusionMatrix


class ConfusionMatrix(MulticlassConfusionMatrix):
    max_classes = 200
    """With more, a task leaves it out."""


class AUROC(MulticlassAUROC):
    """One class against the rest, averaged over the classes that the split holds. NaN if it holds only one.

    torchmetrics scores an absent class 0, so a perfect model on two classes of three would get 0.67.
    """

    average: Any
    max_classes = 5000
    """It keeps each row's score for each class."""

    def compute(self) -> Tensor:  # type: ignore[override]
        areas, rows = self._exact_areas() if self.thresholds is None else self._binned_areas()
        if self.average == "macro":
            return areas.nanmean()
        if self.average == "weighted":
            return (areas * rows).nansum() / rows[~areas.isnan()].sum()
        return areas

    def _exact_areas(self) -> tuple[Tensor, Tensor]:
        """Each class's area and rows. By ranks, since torchmetrics draws whole curves, and in float32."""
        probabilities, targets = _arrays(self.preds), _arrays(self.target)
        areas, rows = [], []
        for number in range(self.num_classes):
            is_member = np.concatenate([target == number for target in targets])
            areas.append(_area(np.concatenate([part[:, number] for part in probabilities]), is_member))
            rows.append(int(is_member.sum()))
        return torch.tensor(areas, dtype=torch.float64), torch.tensor(rows)

    def _binned_areas(self) -> tuple[Tensor, Tensor]:
        average, self.average = self.average, "none"
        try:
            areas = MulticlassAUROC.compute(self)
        finally:
            self.average = average
        rows = self.confmat[0, :, 1].sum(-1)
        return areas.double().where((rows > 0) & (rows < rows.sum()), math.nan), rows


def _area(scores: np.ndarray, is_member: np.ndarray) -> float:
    """The chance that a member outscores a row of another class, where a tie counts half. Sorts `scores` in place."""
    members = scores[is_member]
    pairs = len(members) * (len(scores) - len(members))
    if not pairs:
        return math.nan
    scores.sort()
    # In halves: a lower score counts on both sides, and an equal one on the right alone.
    wins = sum(int(scores.searchsorted(members, side).sum()) for side in ("left", "right"))
    return (wins - len(members) ** 2) / (2 * pairs)  # Less the members' wins over each other.


def _arrays(state: list[Tensor] | Tensor) -> list[np.ndarray]:
    """A state's parts. torchmetrics joins them when it syncs."""
    return [part.cpu().numpy() for part in (state if isinstance(state, list) else [state])]
