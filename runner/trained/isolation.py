"""Leaving the caller's Hydra, import path and environment unchanged, when Lockstep is called from a program."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from runner.internals.hydra import own_hydra as own_hydra
from runner.internals.lightning_alias import alias_withdrawn_afterwards

# Hydra's state and the import path belong to the whole process.
api_lock = threading.RLock()


@contextmanager
def own_import_path() -> Iterator[None]:
    """Undo our additions to sys.path afterwards, or this working folder's modules would hide those of the next."""
    before = list(sys.path)
    try:
        with alias_withdrawn_afterwards():
            yield
    finally:
        sys.path[:] = [entry for entry in sys.path if entry in before]


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Disable transformers' Hub kernels as a training process does, unless the caller has chosen otherwise."""
    is_chosen = "USE_HUB_KERNELS" in os.environ
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    try:
        yield
    finally:
        if not is_chosen:
            del os.environ["USE_HUB_KERNELS"]
