"""Our precision and our checkpoint files, as Lightning's plugins."""

import io
import posixpath
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from pytorch_lightning import plugins

from runner.engine.checkpoint import relay
from runner.engine.checkpoint.archives import Checkpoint
from runner.engine.checkpoint.files import load, save
from runner.engine.checkpoint.hparams import as_stored
from runner.engine.step.precision import Precision
from runner.errors import unwritable


class SlicedPrecision(plugins.Precision):
    """The precision plugin under batch.slicing=step. Checkpoints hold the loss scale under this class's name."""

    def __init__(self, precision: Precision, clip_by_norm: Callable[[Any, float], None]) -> None:
        self._ours, self._clip_by_norm = precision, clip_by_norm
        self.precision: Any = precision.name

    def convert_input(self, data: Any) -> Any:
        """Do nothing: each slice is converted just before it runs."""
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


class AtomicIO(plugins.TorchCheckpointIO):
    """Atomic writes for a user's own ModelCheckpoint, to a local path or any fsspec URL."""

    def save_checkpoint(self, checkpoint: Checkpoint, path: Any, storage_options: Any = None) -> None:
        system, inner = url_to_fs(str(path))
        if isinstance(system, LocalFileSystem):
            return save(as_stored(checkpoint), Path(inner))
        torch.save(as_stored(checkpoint), content := io.BytesIO())
        try:  # Lightning's own save silently ignores a PermissionError.
            system.makedirs(posixpath.dirname(inner), exist_ok=True)
            system.pipe_file(inner, content.getvalue())
        except OSError as error:
            raise unwritable(system.unstrip_protocol(inner), error) from error

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> Checkpoint:
        system, inner = url_to_fs(str(path))
        if isinstance(system, LocalFileSystem):
            return load(Path(inner), checked=False)
        return super().load_checkpoint(path, "cpu", weights_only=True)  # type: ignore[arg-type]

    def remove_checkpoint(self, path: Any) -> None:
        if relay.is_needed(Path(path)):
            return relay.remove(Path(path))
        super().remove_checkpoint(path)
