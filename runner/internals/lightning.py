"""Lightning's private names: its fit loop, with the step, validation and a resume placed by the plan.

This is why Lightning's version range is narrow.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NoReturn, ParamSpec, Protocol, TypeVar

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import StochasticWeightAveraging, WeightAveraging
from pytorch_lightning.core.optimizer import _configure_optimizers
from pytorch_lightning.loops import _FitLoop, _TrainingEpochLoop
from pytorch_lightning.trainer.call import _call_callback_hooks, _call_lightning_module_hook
from pytorch_lightning.utilities import CombinedLoader
from torch.optim import Optimizer

P = ParamSpec("P")
T = TypeVar("T")

parse_optimizers = _configure_optimizers
HPARAMS = "_hparams"
# Lightning passes each evaluation batch through this method of the module, ahead of all hooks.
FIRST_TO_SEE_A_BATCH = "_on_before_batch_transfer"


class Driver(Protocol):
    """What the loops call."""

    def after_restore(self) -> None:
        """Called once Lightning has restored a checkpoint, if there is one."""

    def after_start_hooks(self) -> None: ...

    def train_batch(self, batch: Any, index: int) -> None:
        """Train with hooks.

        It calls `optimize`, `optimizer_step` or `count_update`, and then `step_schedulers` and `count_batch`.
        """

    def validates(self) -> bool:
        """Whether validation follows the batch that was just trained on."""

    def after_validation(self) -> None:
        """Called after the validation hooks, and before the schedulers that depend on validation."""

    def end_step(self) -> None:
        """Called when a batch, its validation and any hooks for the end of its epoch are over."""


def failing_on_stop(function: Callable[P, T]) -> Callable[P, T]:
    """Turn a StopIteration from the user's code into an error, or Lightning would take it for the end of the data."""

    @wraps(function)
    def guarded(*arguments: P.args, **named: P.kwargs) -> T:
        try:
            return function(*arguments, **named)
        except EpochEnded:
            raise
        except StopIteration as error:
            raise RuntimeError("The code above raised StopIteration. Is an iterator exhausted?") from error

    return guarded


class EpochEnded(StopIteration):
    """A hook has asked to end the epoch."""


def install(trainer: pl.Trainer, driver: Driver) -> None:
    loop = EpochLoop(trainer, min_epochs=trainer.min_epochs, max_epochs=trainer.max_epochs)
    loop.epoch_loop = StepLoop(trainer, min_steps=trainer.min_steps, max_steps=trainer.max_steps)
    loop.driver = loop.epoch_loop.driver = driver
    trainer.fit_loop = loop
    for evaluation in (loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        evaluation._evaluation_step = failing_on_stop(evaluation._evaluation_step)  # type: ignore[method-assign]
    # The supervisor handles signals.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]


def trainer_of(module: pl.LightningModule) -> Any:
    """The module's Trainer, or None where `module.trainer` would raise."""
    return module._trainer


def call_hook(trainer: pl.Trainer, name: str, *arguments: Any, callbacks: bool = True) -> Any:
    """Call a hook on the callbacks and then on the module, whose result is returned."""
    if callbacks:
        _call_callback_hooks(trainer, name, *arguments)
    return _call_lightning_module_hook(trainer, name, *arguments)


def begin_logging(trainer: pl.Trainer, batch: Any) -> None:
    trainer._logger_connector.on_batch_start(batch)


def count_batch(trainer: pl.Trainer) -> None:
    """Count the batch as processed. Call it before on_train_batch_end, where ModelCheckpoint saves the progress."""
    trainer.fit_loop.epoch_loop.batch_progress.increment_processed()


def end_logging(trainer: pl.Trainer) -> None:
    trainer._logger_connector.on_batch_end()
    trainer._logger_connector.update_train_step_metrics()


def optimizer_step(trainer: pl.Trainer, index: int, closure: Callable[[], Any]) -> None:
    """Step the optimizer through the module's `optimizer_step` hook and its clipping hooks."""
    trainer.fit_loop.epoch_loop.automatic_optimization._optimizer_step(index, closure)


def zero_grad(trainer: pl.Trainer, index: int, optimizer: Optimizer) -> None:
    call_hook(trainer, "on_before_zero_grad", optimizer)
    call_hook(trainer, "optimizer_zero_grad", trainer.current_epoch, index, optimizer, callbacks=False)


def count_update(trainer: pl.Trainer, updates: int = 1) -> None:
    loop = trainer.fit_loop.epoch_loop
    if trainer.lightning_module.automatic_optimization:
        loop.automatic_optimization.optim_progress.optimizer.step.total.increment_by(updates)
    else:
        loop.manual_optimization.optim_step_progress.total.increment_by(updates)


def optimize(trainer: pl.Trainer, batch: Any, index: int) -> Any:
    """Lightning's whole step, automatic or manual, around the strategy's `training_step`. Returns its outputs."""
    loop, arguments = trainer.fit_loop.epoch_loop, OrderedDict(batch=batch, batch_idx=index)
    if trainer.lightning_module.automatic_optimization:
        return loop.automatic_optimization.run(trainer.optimizers[0], index, arguments)
    return loop.manual_optimization.run(arguments)


def watch_gradients(trainer: pl.Trainer, look: Callable[[Optimizer, bool], None]) -> None:
    """Call `look` before each update's hooks and clipping, and tell it whether the gradients are still scaled."""
    plugin = trainer.precision_plugin
    after_closure = plugin._after_closure

    def looking(model: pl.LightningModule, optimizer: Any) -> None:
        look(optimizer, getattr(optimizer, "_step_supports_amp_scaling", False))
        after_closure(model, optimizer)

    plugin._after_closure = looking  # type: ignore[method-assign]


def skips_backward(trainer: pl.Trainer) -> bool:
    """Whether this is the epoch that StochasticWeightAveraging adds for BatchNorm, which has no backward pass."""
    return trainer.fit_loop._skip_backward


def may_stop(trainer: pl.Trainer) -> bool:
    return trainer.fit_loop._can_stop_early


def resume_pruning(trainer: Any) -> None:
    """Repeat ModelPruning's rewind, which makes weights share memory with its copies. Call it before loading them."""
    for callback in (one for one in trainer.callbacks if isinstance(one, pl.callbacks.ModelPruning)):
        rewinds = vars(callback)["_use_lottery_ticket_hypothesis"]
        if any(map(rewinds, range(trainer.current_epoch))) if callable(rewinds) else rewinds:
            callback.apply_lottery_ticket_hypothesis()


def averaged_modules(trainer: Any) -> list[torch.nn.Module]:
    """The averaging callbacks' copies of the module."""
    copies = [one._average_model for one in trainer.callbacks if isinstance(one, StochasticWeightAveraging)]
    wrapped = [one._average_model for one in trainer.callbacks if isinstance(one, WeightAveraging)]
    return [one for one in copies if one is not None] + [one.module for one in wrapped if one is not None]


def average_without_drift(trainer: Any) -> None:
    """Rounding moves the exponential average of a tensor that never changes. Keep such a tensor as it is."""

    def steady(average: Any, old: torch.Tensor, new: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
        return torch.where((old == new).all(), old, average(old, new, count))

    for callback in trainer.callbacks:
        if isinstance(callback, WeightAveraging) and (model := callback._average_model) and model.avg_fn:
            model.avg_fn = partial(steady, model.avg_fn)


def resume_averaging(callback: StochasticWeightAveraging, trainer: pl.Trainer) -> None:
    """Rebuild StochasticWeightAveraging's schedule in mid-epoch, without changing the restored learning rates."""
    vars(callback).setdefault("_accumulate_grad_batches", trainer.accumulate_grad_batches)
    if callback._scheduler_state is not None and trainer.current_epoch <= callback.swa_end:
        groups = trainer.optimizers[0].param_groups
        restored = [dict(group) for group in groups]
        latest, callback._latest_update_epoch = callback._latest_update_epoch, trainer.current_epoch
        callback.on_train_epoch_start(trainer, trainer.lightning_module)
        callback._latest_update_epoch = latest
        for group, settings in zip(groups, restored, strict=True):
            group.update(settings)


def combination_mode(loader: CombinedLoader) -> str:
    return loader._mode


def step_schedulers(trainer: pl.Trainer) -> None:
    """Step the schedulers, except those that depend on a validation, which the loop steps."""
    loop = trainer.fit_loop.epoch_loop
    loop.update_lr_schedulers("step", update_plateau_schedulers=False)
    if loop._num_ready_batches_reached():
        loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)


def end_epoch_early(trainer: pl.Trainer) -> NoReturn:
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True
    step_schedulers(trainer)
    raise EpochEnded


def dump(trainer: pl.Trainer) -> dict[str, Any]:
    """Lightning's checkpoint of this moment."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def batches_behind(checkpoint: dict[str, Any], batches_per_epoch: int) -> int:
    """The number of batches that one of Lightning's own checkpoints has trained, in epochs of this length."""
    loop = checkpoint["loops"]["fit_loop"]
    epochs, batches = loop["epoch_progress"]["current"]["started"], loop["epoch_loop.batch_progress"]
    left = 0 if batches["is_last_batch"] else max(0, batches_per_epoch - batches["current"]["processed"])
    return int(max(0, epochs * batches_per_epoch - left))


def move_to(trainer: pl.Trainer, batches: int, batches_per_epoch: int, updates: int) -> None:
    """Set the loops' counters as these batches and updates would have."""
    epochs, steps = trainer.fit_loop.epoch_progress, trainer.fit_loop.epoch_loop
    assert isinstance(steps, StepLoop)
    epoch, steps.offset = divmod(batches, batches_per_epoch)
    steps.batch_progress.total.increment_by(batches)
    # Until an epoch begins. A fit that has nothing left to train saves these in its last.ckpt.
    steps.batch_progress.current.increment_by(steps.offset)
    steps.batch_progress.is_last_batch = bool(batches) and not steps.offset
    steps._batches_that_stepped = updates
    count_update(trainer, updates)
    for tracker in (epochs.total, epochs.current):
        tracker.increment_by(epoch)
        if steps.offset:
            tracker.ready += 1
            tracker.started += 1  # type: ignore[attr-defined]


class StepLoop(_TrainingEpochLoop):
    driver: Driver
    offset = 0
    """The batches of the first epoch that were done before the checkpoint."""

    def reset(self) -> None:
        super().reset()
        self.batch_progress.current.increment_by(self.offset)
        self.offset = 0

    def advance(self, data_fetcher: Any) -> None:
        batch, *_ = next(data_fetcher)
        progress = self.batch_progress
        progress.is_last_batch = data_fetcher.done
        progress.increment_ready()
        progress.increment_started()
        failing_on_stop(self.driver.train_batch)(batch, self.batch_idx)
        progress.increment_completed()

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        return self.driver.validates()

    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        if interval == "step" and update_plateau_schedulers:  # Lightning's first call after any validation.
            self.driver.after_validation()
        super().update_lr_schedulers(interval, update_plateau_schedulers)

    @failing_on_stop
    def on_advance_end(self, data_fetcher: Any) -> None:
        super().on_advance_end(data_fetcher)
        if not self._num_ready_batches_reached():
            self.driver.end_step()


class EpochLoop(_FitLoop):
    driver: Driver

    @property
    def skip(self) -> bool:
        """Skip only a fit of no steps. One that resumes after its last step must still call the final hooks."""
        return self.max_steps == 0

    @property
    def restarted_mid_epoch(self) -> bool:
        return isinstance(self.epoch_loop, StepLoop) and self.epoch_loop.offset > 0

    def on_run_start(self) -> None:
        super().on_run_start()
        self.driver.after_start_hooks()

    def run(self) -> None:
        self.driver.after_restore()
        super().run()

    @failing_on_stop
    def on_advance_start(self) -> None:
        super().on_advance_start()

    @failing_on_stop
    def on_advance_end(self) -> None:
        whole = self.epoch_loop._num_ready_batches_reached()
        super().on_advance_end()
        if whole:
            self.driver.end_step()
