"""The private names and patches of Lightning that are needed to intercept a script's Trainer."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, wraps
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loops.utilities import _parse_loop_limits
from pytorch_lightning.trainer.connectors.accelerator_connector import _AcceleratorConnector
from pytorch_lightning.trainer.states import TrainerFn, TrainerStatus
from pytorch_lightning.utilities.compile import _maybe_unwrap_optimized
from pytorch_lightning.utilities.migration.utils import _pl_migrate_checkpoint
from torch import nn

unwrapped = _maybe_unwrap_optimized
# The engine's Trainer takes these from the script's as they are.
LENT = ("_loggers", "_default_root_dir", "_detect_anomaly", "profiler", "fast_dev_run", "enable_autolog_hparams")


def intercept_hardware(choose: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """`choose` is given each new Trainer's arguments about hardware, and returns those that it is to have."""
    usual = _AcceleratorConnector.__init__
    _AcceleratorConnector.__init__ = lambda self, **asked: usual(self, **choose(asked))  # type: ignore[method-assign]


def intercept_runs(around: Callable[[pl.Trainer, Callable[[], Any]], Any]) -> None:
    """Wrap each Trainer's fit, validate, test and predict in `around`."""
    usual = pl.Trainer._run
    pl.Trainer._run = lambda self, *given, **named: around(self, partial(usual, self, *given, **named))  # type: ignore[method-assign]


def intercept_fit(replacement: Callable[..., None]) -> None:
    """Replace `Trainer.fit`. The replacement gets the original function, followed by the call's arguments."""
    usual = pl.Trainer.fit
    pl.Trainer.fit = wraps(usual)(lambda *given, **named: replacement(usual, *given, **named))  # type: ignore[method-assign]


def intercept_device_count(count: Callable[[pl.Trainer, set[str]], int | None]) -> None:
    """Let `count` answer `world_size` and `num_devices`, or return None. It gets the names that the caller uses."""

    def get(usual: property, trainer: pl.Trainer) -> int:
        return count(trainer, {*sys._getframe(1).f_code.co_names}) or int(usual.__get__(trainer))

    for name in ("world_size", "num_devices"):
        setattr(pl.Trainer, name, property(partial(get, getattr(pl.Trainer, name))))


def intercept_seed(choose: Callable[[Any], int]) -> None:
    """Make `seed_everything(seed)` use `choose(seed)`, in every module of Lightning that has imported it."""
    usual = pl.seed_everything

    def seed_everything(seed: Any = None, *arguments: Any, **named: Any) -> int:
        return usual(choose(seed), *arguments, **named)

    for name, module in list(sys.modules.items()):
        if name.startswith(("pytorch_lightning", "lightning")) and "seed_everything" in vars(module):
            vars(module)["seed_everything"] = seed_everything


def name_wandb_runs(name: Callable[[], str]) -> None:
    """Give each new WandbLogger that has no id the one that `name` returns."""
    usual = pl.loggers.WandbLogger.__init__

    @wraps(usual)
    def init(self: Any, *arguments: Any, **named: Any) -> None:
        usual(self, *arguments, **named)
        if self._id is None:
            self._id = self._wandb_init["id"] = name()

    pl.loggers.WandbLogger.__init__ = init  # type: ignore[method-assign]


def set_versions(loggers: Sequence[Any], versions: Sequence[Any]) -> None:
    for logger, version in zip(loggers, versions, strict=False):
        logger._version = version


def validates_by_the_clock(trainer: Any) -> bool:
    return trainer._val_check_time_interval is not None


def has_nothing_to_fit(trainer: Any) -> bool:
    epochs = trainer.fit_loop.epoch_progress.current.processed
    is_over = 0 <= trainer.max_steps <= trainer.global_step or 0 <= (trainer.max_epochs or -1) <= epochs
    return is_over or 0 in (trainer.limit_train_batches, trainer.max_epochs)


def begin_fit(
    trainer: Any, module: Any, datamodule: Any, ckpt_path: Any = None, weights_only: bool | None = None
) -> tuple[str | None, Callable[[], dict[str, Any]] | None]:
    """What `fit` does before the hooks. Returns the path of the checkpoint to go on from, and what reads it.

    A Trainer that has trained before goes on from its counters, with new optimizers.
    """
    trainer.strategy.connect(module)
    trainer.state.fn, trainer.training, trainer.datamodule = TrainerFn.FITTING, True, datamodule
    loop = trainer.fit_loop
    loop.min_epochs, loop.max_epochs = _parse_loop_limits(
        trainer.min_steps, trainer.max_steps, trainer.min_epochs, trainer.max_epochs, trainer
    )
    connector = trainer._checkpoint_connector
    if path := connector._select_ckpt_path(TrainerFn.FITTING, ckpt_path, True, True):
        load = partial(trainer.strategy.load_checkpoint, path, weights_only=weights_only)
        return str(path), cache(lambda: _pl_migrate_checkpoint(load(), path))
    if not trainer.global_step:
        return None, None

    def present() -> dict[str, Any]:
        checkpoint = connector.dump_checkpoint(weights_only=False)
        checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["is_last_batch"] = True
        return {**checkpoint, "optimizer_states": [], "lr_schedulers": []}

    return None, cache(present)


def lend(trainer: Any, ours: Any, with_logged: Callable[[Mapping[str, Any], bool], dict[str, Any]]) -> None:
    """Share the script's connectors with our Trainer. `with_logged` adds the steps' values to what is logged."""
    vars(ours).update({name: vars(trainer)[name] for name in LENT})
    ours.fit_loop.epoch_loop.min_steps = trainer.min_steps
    connector = ours._logger_connector
    usual = connector.log_metrics
    connector.log_metrics = lambda metrics, step=None: usual(
        with_logged(metrics, connector._first_loop_iter is not None), step
    )


def take_over(trainer: Any, ours: Any, module: Any, datamodule: Any, loaders: Mapping[str, Any]) -> None:
    """Leave the script's Trainer as if it had made the fit that `ours` has."""
    trainer._data_connector.attach_data(module, loaders["train"], loaders["val"], datamodule=datamodule)
    trainer.strategy.optimizers = ours.optimizers
    trainer.strategy.lr_scheduler_configs = ours.lr_scheduler_configs
    trainer.fit_loop.load_state_dict(ours.fit_loop.state_dict())
    trainer.fit_loop.max_batches = ours.fit_loop.max_batches
    trainer.fit_loop.epoch_loop.val_loop._max_batches = ours.num_val_batches
    trainer._logger_connector._logged_metrics = ours._logger_connector._logged_metrics
    trainer._logger_connector._progress_bar_metrics = ours._logger_connector._progress_bar_metrics
    trainer.should_stop = ours.should_stop
    trainer.state.status, trainer.state.stage = TrainerStatus.FINISHED, None
    _forget_restart(trainer.fit_loop)


def without_training(trainer: Any, fit: Callable[[], None]) -> None:
    """Call `fit`, which is to restore a checkpoint, and neither train nor log."""
    limits = {"limit_train_batches": 0, "num_sanity_val_steps": 0, "_loggers": []}
    before, epochs = {name: vars(trainer)[name] for name in limits}, trainer.max_epochs
    vars(trainer).update(limits)
    trainer.fit_loop.max_epochs = -1  # The user may have set more than the script.
    fit()
    vars(trainer).update(before)
    trainer.fit_loop.max_epochs = epochs
    _forget_restart(trainer.fit_loop)


def _forget_restart(loop: Any) -> None:
    loop.on_iteration_done()
    for inner in vars(loop).values():
        if inspect.ismethod(getattr(inner, "on_iteration_done", None)):
            _forget_restart(inner)


def unshard(built: Mapping[nn.Module, tuple[type, dict[str, Any]]], module: Any, weights: Mapping[str, Any]) -> None:
    """Give each layer the class and the parameters that it was `built` with, and those the final `weights`."""
    for layer, (kind, parameters) in built.items():
        layer.__class__ = kind
        layer._parameters.update(parameters)
        for name in [name for name in vars(layer) if name.startswith(("__composable_api", "_is_fsdp", "_fsdp"))]:
            del vars(layer)[name]
        for weight in filter(torch.is_tensor, parameters.values()):
            weight.__class__ = nn.Parameter
            vars(weight).pop("current", None)
    for name, weight in module.named_parameters():
        weight.data = weights[name]
