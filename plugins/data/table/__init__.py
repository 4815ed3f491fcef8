"""Tables as features. `fit` learns an encoding from a pyarrow.Table, and `encode` applies it to any other."""

from .columns import MISSING, CellFormat
from .encoding import Encoded, Options, describe, encode, fit
from .formats.reading import read_table
from .formats.sniffing import Dialect

__all__ = ["MISSING", "CellFormat", "Dialect", "Encoded", "Options", "describe", "encode", "fit", "read_table"]
