"""What the engine must know of the callbacks that Lightning ships. All others only need their hooks called."""

from collections.abc import Mapping, Sequence
from typing import Any

from pytorch_lightning import Callback, LightningModule, callbacks

from runner.contracts import Config
from runner.engine.lightning.hooks import names_in, overrides
from runner.errors import InputError
from runner.internals.torch import BatchNorm

REFUSED = {
    callbacks.ProgressBar: "is a progress bar, and a run has its own. Leave it out.",
    callbacks.BatchSizeFinder: "would choose the batch by this machine's memory. Set batch.size.",
    callbacks.LearningRateFinder: "runs extra training steps. Sweep the learning rate with -m instead.",
    callbacks.OnExceptionCheckpoint: "would wait for replicas that have failed. A run keeps checkpoints of its own.",
}
# They would replace the weights that are to be evaluated, or write over the run's files.
FOR_TRAINING = (
    *(callbacks.Checkpoint, callbacks.EarlyStopping, callbacks.Timer, callbacks.BaseFinetuning),
    *(callbacks.WeightAveraging, callbacks.StochasticWeightAveraging, callbacks.ModelPruning),
)


def serves_training(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, FOR_TRAINING)


def keep_for_evaluation(callback: Any) -> bool:
    """Whether `evaluate` should run this callback: it has validation or test hooks. Its on_fit_end is disabled."""
    hooks = [name for name in dir(Callback) if name.startswith(("on_validation_", "on_test_"))]
    if serves_training(type(callback)) or not any(
        n in vars(callback) or overrides(callback, n, Callback) for n in hooks
    ):
        return False
    callback.on_fit_end = lambda *_: None
    return True


def refuse_unservable(named: Mapping[str, Any]) -> None:
    for name, callback in named.items():
        if not isinstance(callback, Callback):
            raise InputError(f"{name} is a {type(callback).__name__}. Name a pytorch_lightning.Callback.")
        for kind, reason in REFUSED.items():
            if isinstance(callback, kind):
                raise InputError(f"{name} {reason}")


def with_numbered_epochs(node: Config) -> Config:
    """Convert GradientAccumulationScheduler's epochs to ints, since a config's keys arrive as strings."""
    if not isinstance(schedule := node.get("scheduling"), dict) or not all(str(key).isdecimal() for key in schedule):
        return node
    return {**node, "scheduling": {int(epoch): batches for epoch, batches in schedule.items()}}


def of_kind(everyone: Sequence[Any], kind: type) -> Any:
    """The last callback of this class, since a module's own callback overrides the config's."""
    return next((one for one in reversed(everyone) if isinstance(one, kind)), None)


def accumulation(everyone: Sequence[Any], batches: int) -> dict[int, int]:
    """Map each epoch at which gradient accumulation changes to the batches per step from then on."""
    if (scheduler := of_kind(everyone, callbacks.GradientAccumulationScheduler)) is None:
        return {0: batches}
    if batches != 1:
        raise InputError(
            f"GradientAccumulationScheduler and trainer.accumulate_grad_batches={batches} both set the batches of a "
            "step. Leave one out."
        )
    return dict(scheduler.scheduling)


def adds_an_epoch(everyone: Sequence[Any], module: LightningModule) -> bool:
    """Whether StochasticWeightAveraging adds an epoch of one step, to recompute BatchNorm's statistics."""
    has_batch_norm = any(isinstance(layer, BatchNorm) for layer in module.modules())
    return has_batch_norm and of_kind(everyone, callbacks.StochasticWeightAveraging) is not None


def planned_for_length(everyone: Sequence[Any], module: LightningModule) -> str | None:
    """The reason why this run's steps are not the first steps of a longer run, or None if they are."""
    if of_kind(everyone, callbacks.StochasticWeightAveraging):
        return "StochasticWeightAveraging averages the weights for the end that the run was given"
    for method in ("configure_optimizers", "training_step", "optimizer_step"):
        read = names_in([module], [method])
        if "trainer" in read and (names := read & {"max_epochs", "max_steps", "estimated_stepping_batches"}):
            return f"{method} has followed trainer.{min(names)}, which was lower"
    return None


def keep_checkpoint_folders(trainer: Any, checkpoint: Mapping[str, Any]) -> None:
    """Restore each ModelCheckpoint's folder. In a restarted script's new folder it would forget its best score."""
    for one in trainer.checkpoint_callbacks:
        if isinstance(one, callbacks.ModelCheckpoint) and (state := checkpoint["callbacks"].get(one.state_key)):
            one.dirpath = state["dirpath"]
