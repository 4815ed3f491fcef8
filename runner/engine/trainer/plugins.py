"""Our precision and our checkpoint files, as Lightning's plugins."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from lightning_utilities import apply_to_collection
from pytorch_lightning import plugins

from runner.engine.checkpoint import relay
from runner.engine.checkpoint.archives import Checkpoint
from runner.engine.checkpoint.files import load, save
from runner.engine.checkpoint.hparams import with_plain_configs
from runner.engine.step.precision import Precision


class SlicedPrecision(plugins.Precision):
    """A checkpoint holds the loss scale under this class's name."""

    def __init__(self, precision: Precision, clip_by_norm: Callable[[Any, float], None]) -> None:
        self._ours, self._clip_by_norm = precision, clip_by_norm
        self.precision: Any = precision.name

    def convert_input(self, data: Any) -> Any:
        """Each slice is converted when its turn comes."""
        return data

    def clip_grad_by_norm(self, optimizer: Any, clip_val: float) -> None:
        self._clip_by_norm(optimizer, clip_val)

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self._ours.scale, "good_steps": self._ours.good_steps} if self._ours.scales else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._ours.scale, self._ours.good_steps = state_dict["scale"], state_dict["good_steps"]


def as_stored(checkpoint: Checkpoint) -> Checkpoint:
    checkpoint = with_plain_configs(checkpoint)
    # NumPy's numbers would not load with weights_only=True.
    states = {key: checkpoint[key] for key in ("callbacks", "lr_schedulers") if key in checkpoint}
    return {**checkpoint, **apply_to_collection(states, np.generic, lambda number: number.item())}


class AtomicIO(plugins.CheckpointIO):
    """Also serves a user's own ModelCheckpoint."""

    def save_checkpoint(self, checkpoint: Checkpoint, path: Any, storage_options: Any = None) -> None:
        save(as_stored(checkpoint), Path(path))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> Checkpoint:
        return load(Path(path), checked=False)

    def remove_checkpoint(self, path: Any) -> None:
        if relay.is_needed(Path(path)):
            return relay.remove(Path(path))
        Path(path).unlink(missing_ok=True)
