"""Each strategy describes its processes without torch, and imports its Lightning half only inside them."""

from .ddp import DDP
from .single import Single

__all__ = ["DDP", "Single"]
