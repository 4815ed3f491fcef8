from .classification import Classification
from .regression import Regression

__all__ = ["Classification", "Regression"]
