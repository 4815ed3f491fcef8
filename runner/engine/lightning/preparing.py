"""Which processes call `prepare_data`."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from pytorch_lightning.core.hooks import DataHooks

from runner.engine.device.randomness import host_state, set_host_state
from runner.engine.lightning.hooks import overrides
from runner.runtime.process import Process

PREPARE_SECONDS = 3600


def prepare_once(source: Any) -> None:
    """Call `prepare_data` in each process, or only on the leader if `prepare_data_per_node` is off."""
    if not overrides(source, "prepare_data", DataHooks):
        return
    # A subclass need not have called its parent's __init__, which sets the attribute.
    if getattr(source, "prepare_data_per_node", True) or (process := Process.current) is None:
        return _prepare(source)

    def prepared() -> list[Any]:
        _prepare(source)
        return _plain_generators()

    # All go on from the leader's generators, or a random split in `setup` would differ between them.
    key = f"prepared {type(source).__module__}.{type(source).__qualname__}"
    _set_generators(*process.once(key, prepared, "waiting for prepare_data"))


def _prepare(source: Any) -> None:
    """Prepare under a per-host lock, so that the first process downloads and the others find the files."""
    # By number, since in a container the user may have no name.
    with FileLock(Path(tempfile.gettempdir(), f"lockstep-prepare-{os.getuid()}.lock"), timeout=PREPARE_SECONDS):
        source.prepare_data()


def _plain_generators() -> list[Any]:
    of_torch, (name, keys, *rest), of_python = host_state()
    return [of_torch.tolist(), [name, keys.tolist(), *rest], of_python]


def _set_generators(of_torch: list[int], of_numpy: list[Any], of_python: list[Any]) -> None:
    (name, keys, *rest), (version, words, gauss) = of_numpy, of_python
    of_numpy_again = name, np.array(keys, dtype=np.uint32), *rest
    set_host_state((torch.tensor(of_torch, dtype=torch.uint8), of_numpy_again, (version, tuple(words), gauss)))
