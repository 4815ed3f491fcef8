from .classification import Classification
from .metrics import AUROC, ConfusionMatrix
from .regression import Regression

__all__ = ["AUROC", "Classification", "ConfusionMatrix", "Regression"]
