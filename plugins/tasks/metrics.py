"""Metrics whose torchmetrics form misleads on some splits."""

from typing import Any

from torch import Tensor
from torchmetrics.classification import MulticlassAUROC
from torchmetrics.utilities.data import dim_zero_cat


class AUROC(MulticlassAUROC):
    """One class against the rest, averaged over the classes that the split holds. NaN if it holds only one.

    torchmetrics scores an absent class 0, so a perfect model on two classes of three would get 0.67.
    """

    average: Any

    def compute(self) -> Tensor:  # type: ignore[override]
        average, self.average = self.average, "none"
        try:
            areas = MulticlassAUROC.compute(self)
        finally:
            self.average = average
        if self.thresholds is None:
            rows = dim_zero_cat(self.target).bincount(minlength=self.num_classes)
        else:
            rows = self.confmat[0, :, 1].sum(-1)
        areas = areas.double().where((rows > 0) & (rows < rows.sum()), float("nan"))
        if self.average == "macro":
            return areas.nanmean()
        if self.average == "weighted":
            return (areas * rows).nansum() / rows[~areas.isnan()].sum()
        return areas
