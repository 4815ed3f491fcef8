from .bundled import digits, points
from .idx import fashion_mnist, mnist

__all__ = ["digits", "fashion_mnist", "mnist", "points"]
