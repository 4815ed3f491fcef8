"""A script's objects at its call of `Trainer.fit`. They take the place of what a config's `_target_`s would build."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pytorch_lightning import LightningModule
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint

from runner.contracts import Config
from runner.engine.checkpoint import hparams, pickles
from runner.engine.checkpoint.archives import OURS, Checkpoint
from runner.engine.checkpoint.restore import Origin
from runner.engine.data.accumulation import AccumulationSchedule
from runner.errors import InputError
from runner.internals.lightning import batches_behind


def deals_rows(read: set[str]) -> bool:
    """Whether code that reads these names shards the rows by rank. With a world size of one it yields all rows."""
    return "DistributedSampler" in read or ("world_size" in read and bool(read & {"global_rank", "local_rank"}))


@dataclass(eq=False)
class Live:
    trainer: Any
    module: LightningModule
    datamodule: Any
    loaders: Mapping[str, Any]
    """Those that were passed to `fit`, by kind of split."""
    callbacks: list[Any]
    devices: int
    """How many the script asks for. Lightning would give each of them a batch of the loader's size."""
    ckpt_path: str | None
    read_checkpoint: Callable[[], Checkpoint] | None
    """Lightning's checkpoint from which the fit goes on, if it does."""

    def __post_init__(self) -> None:
        self._built_types = {
            name: weight.dtype for name, weight in (*self.module.named_parameters(), *self.module.named_buffers())
        }

    def attach(self, trainer: Any, learner: Any, logger: Any) -> None:
        """Called once the engine has built its Trainer. `logger` is the run's own."""

    def end(self, checkpoint: Checkpoint | None, weights: Mapping[str, Any] | None, fingerprint: str | None) -> None:
        """Called when training is complete. Only the leader gets the checkpoint, weights and fingerprint."""

    def monitor(self) -> Config | None:
        """The metric that the script's ModelCheckpoint or EarlyStopping monitors, if any."""
        kinds = (ModelCheckpoint, EarlyStopping)
        watchers = [one for kind in kinds for one in self.callbacks if isinstance(one, kind) and one.monitor]
        return {"name": watchers[0].monitor, "higher_is_better": watchers[0].mode == "max"} if watchers else None

    def begin(self, origin: Origin, accumulation_schedule: AccumulationSchedule, max_steps: int | None) -> None:
        """Start from the script's weights or `ckpt_path`. Called on the leader if the run has no checkpoint yet."""
        if self.read_checkpoint is None:
            origin.weights = origin.weights or self.module.state_dict()  # As Lightning's DDP, all take the leader's.
            return
        checkpoint = pickles.unpacked(self.read_checkpoint())
        # Lightning loads the weights into the module as it was built, and only then applies its precision.
        weights = checkpoint["state_dict"]
        for name in weights.keys() & self._built_types.keys():
            weights[name] = weights[name].to(self._built_types[name]).to(weights[name].dtype)
        batches = batches_behind(checkpoint, accumulation_schedule.batches_per_epoch)
        origin.step, origin.weights = accumulation_schedule.place(batches).step - 1, None
        if max_steps and origin.step != checkpoint["global_step"] and self.module.automatic_optimization:
            raise InputError(
                f"The fit goes on from global_step={checkpoint['global_step']}, which this loader would not have "
                f"reached in as many epochs, so max_steps={max_steps} cannot be placed.\nGive the Trainer max_epochs."
            )
        ours = {
            "step": origin.step,
            "batches_done": {"below": accumulation_schedule.batches_in(origin.step), "ahead": []},
            "samples": 0,
            "totals": {},
            "callback_metrics": {},
            "unstored_buffers": {},
            "layer_settings": None,
            "model_prefix": "",
            "best": None,
            "stopped_early": False,
        }
        scale = {"WholeMixedPrecision": checkpoint["MixedPrecision"]} if "MixedPrecision" in checkpoint else {}
        origin.checkpoint = hparams.split_objects({**checkpoint, **scale, OURS: ours})[0]
