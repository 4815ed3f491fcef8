"""Our precision and our checkpoint files, as Lightning's plugins."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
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


class WholePrecision(plugins.Precision):
    """Under batch.slicing=networks. The step converts its own batch, and Lightning clips as it usually does."""

    def __init__(self, precision: Precision) -> None:
        self.precision: Any = precision.name


class WholeMixedPrecision(plugins.MixedPrecision):
    """The same with a loss scale. Every replica has the same gradients, and so the same scale."""

    def __init__(self, precision: Precision) -> None:
        super().__init__("16-mixed", precision.device.type, torch.amp.GradScaler(precision.device.type))
        self._ours = precision

    def forward_context(self) -> Any:
        return nullcontext()

    def optimizer_step(self, *arguments: Any, **named: Any) -> Any:
        assert self.scaler
        self._ours.scale = self.scaler.get_scale()
        return super().optimizer_step(*arguments, **named)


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
