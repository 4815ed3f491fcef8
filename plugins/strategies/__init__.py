"""Each strategy describes its processes without torch, and imports its Lightning half only inside them."""

from .ddp import DDP
from .fsdp import FSDP
from .parameter_server import ParameterServer
from .single import Single

__all__ = ["DDP", "FSDP", "ParameterServer", "Single"]
