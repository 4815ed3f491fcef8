"""Lockstep: one experiment gives the same weights, bit for bit, on any layout."""

from pathlib import Path

from runner.api import load, run
from runner.errors import InputError, RunError

__all__ = ["InputError", "RunError", "load", "run"]

_here = Path(__file__).parent
if not (_here / "plugins").is_dir():
    # In a checkout, runner.conf and runner.plugins lie beside this package rather than inside it.
    __path__.append(str(_here.parent))
