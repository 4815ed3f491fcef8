"""Leaving the caller's Hydra, import path and environment as they were, where Lockstep is a guest in a program."""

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
    """Take back the entries that we add, or this working folder's modules would hide those of the next."""
    before = list(sys.path)
    try:
        with alias_withdrawn_afterwards():
            yield
    finally:
        sys.path[:] = [entry for entry in sys.path if entry in before]


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """As in a training process, unless the caller has chosen. transformers reads this as it loads a model."""
    is_chosen = "USE_HUB_KERNELS" in os.environ
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    try:
        yield
    finally:
        if not is_chosen:
            del os.environ["USE_HUB_KERNELS"]
