"""Leaving the caller's Hydra and import path as they were, where Lockstep is a guest in another program."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from runner.config.lightning_alias import alias_withdrawn_afterwards
from runner.internals.hydra import own_hydra as own_hydra

# Hydra's state and the import path belong to the whole process.
turn = threading.RLock()


@contextmanager
def own_import_path() -> Iterator[None]:
    """Take back the entries that we add, or this working folder's modules would hide those of the next."""
    before = list(sys.path)
    try:
        with alias_withdrawn_afterwards():
            yield
    finally:
        sys.path[:] = [entry for entry in sys.path if entry in before]
