from .classification import Classification
from .metrics import AUROC
from .regression import Regression

__all__ = ["AUROC", "Classification", "Regression"]
