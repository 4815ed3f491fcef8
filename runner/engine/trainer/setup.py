"""The Lightning Trainer of a run, and the module's methods that it must call differently."""

from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import Checkpoint, ModelSummary
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.utilities import rank_zero_only

from runner.engine.lightning.replacements import replace
from runner.engine.lightning.task_learner import TaskModule
from runner.engine.trainer.strategy import SlicedStrategy
from runner.internals import lightning


def _users_loaders(kind: str, ours: Any) -> Any:
    def get(trainer: Any) -> Any:
        planned = ours.fget(trainer)
        return None if planned is None else getattr(trainer.strategy.experiment.source, "given", {}).get(kind, planned)

    return property(get)


def _users_batches(splits: str, ours: Any) -> Any:
    """A property with the user's numbers of batches, since Lightning's loop may see a whole split as one batch."""

    def get(trainer: Any) -> list[int]:
        plans, names = trainer.strategy.experiment.evaluator.plans, getattr(trainer.strategy.evaluation, splits)
        return [plans[name].count for name, _ in zip(names, ours.fget(trainer), strict=False)]

    return property(get)


class Trainer(pl.Trainer):
    """Shows hooks the user's own loaders and their lengths, in place of the plan's."""

    train_dataloader = _users_loaders("train", pl.Trainer.train_dataloader)
    val_dataloaders = _users_loaders("val", pl.Trainer.val_dataloaders)
    test_dataloaders = _users_loaders("test", pl.Trainer.test_dataloaders)
    num_val_batches = _users_batches("validated", pl.Trainer.num_val_batches)
    num_test_batches = _users_batches("tested", pl.Trainer.num_test_batches)

    @property
    def world_size(self) -> int:
        strategy: Any = self.strategy
        return 1 if strategy.acts_as_one_device else strategy.world_size


def make_trainer(strategy: SlicedStrategy, is_resumed: bool) -> pl.Trainer:
    experiment = strategy.experiment
    settings, device, callbacks = experiment.config["trainer"], experiment.device, experiment.all_callbacks
    rank_zero_only.rank = strategy.global_rank  # type: ignore[attr-defined]
    _replace_methods(strategy)
    # Under manual optimization, Lightning counts each optimizer's steps.
    counts_steps = (experiment.module.automatic_optimization and not experiment.live) or not experiment.total_steps
    counts_steps |= bool(experiment.process.assignment.mode.traced_steps and experiment.live)
    trainer = Trainer(
        strategy=strategy,
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" else 1,
        plugins=[LightningEnvironment()],  # Otherwise Lightning reads Slurm's and torchrun's variables itself.
        max_steps=experiment.total_steps if counts_steps else settings["max_steps"] or -1,
        max_epochs=experiment.epochs,
        min_epochs=settings["min_epochs"],
        accumulate_grad_batches=settings["accumulate_grad_batches"],
        gradient_clip_val=settings["gradient_clip_val"],
        # Lightning refuses a module's own choice if the Trainer has one.
        gradient_clip_algorithm="value" if settings["gradient_clip_algorithm"] == "value" else None,
        log_every_n_steps=settings["log_every_n_steps"],
        limit_val_batches=None if strategy.evaluation.validated else 0,
        num_sanity_val_steps=0 if is_resumed else settings["num_sanity_val_steps"],
        callbacks=list(experiment.callbacks),
        logger=strategy.recorder,
        default_root_dir=strategy.recorder.save_dir,
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
        enable_model_summary=any(isinstance(callback, ModelSummary) for callback in callbacks),
        enable_progress_bar=False,
        use_distributed_sampler=False,
        inference_mode=False,
    )
    # By these two, ModelCheckpoint and EarlyStopping choose between the ends of epochs and those of validations.
    interval = settings["validate_every_n_steps"] or settings["val_check_interval"] or 1.0
    crosses_epochs = settings["validate_every_n_steps"] or interval > experiment.accumulation_schedule.batches_per_epoch
    trainer.val_check_interval = interval
    trainer.check_val_every_n_epoch = None if crosses_epochs else settings["check_val_every_n_epoch"]
    if experiment.live:
        experiment.live.attach(trainer, experiment.learner, strategy.recorder)
    return trainer


def _replace_methods(strategy: SlicedStrategy) -> None:
    module, log = strategy.experiment.module, strategy.experiment.module.log

    def log_from_a_hook(*arguments: Any, batch_size: int | None = None, sync_dist: bool = False, **more: Any) -> None:
        # A user's module logs the same value on every replica.
        sync_dist &= isinstance(module, TaskModule)
        log(*arguments, batch_size=batch_size or strategy.recorder.batch_rows, sync_dist=sync_dist, **more)

    def then_share(hook: Callable[[], None]) -> Callable[[], None]:
        """Wrap a hook to broadcast what replica 0 alone has logged, before the callbacks that monitor it run."""

        def call_and_share() -> None:
            hook()
            metrics = module.trainer.callback_metrics
            metrics.update(strategy.broadcast(dict(metrics)))

        return call_and_share

    replace(module, "log", log_from_a_hook)
    # This turns an evaluation index into its batch. The learner calls the module's transfer hooks itself.
    replace(module, lightning.FIRST_TO_SEE_A_BATCH, strategy.evaluation.fetch)
    if (strategy.world_size > 1 or strategy.process.regroups) and strategy.experiment.has_hooks:
        for name in ("on_train_epoch_end", "on_validation_epoch_end"):
            replace(module, name, then_share(getattr(module, name)))
