"""Lending a script's Trainer to the engine for one fit, and leaving it and the module as Lightning would."""

import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import Checkpoint, ProgressBar
from pytorch_lightning.loggers.logger import DummyLogger
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch import Tensor, nn

from runner.contracts import Config
from runner.engine.assembly.live import Live
from runner.engine.checkpoint import pickles
from runner.engine.checkpoint.archives import OURS
from runner.engine.device.transfer import to_host
from runner.engine.lightning.callbacks import keep_checkpoint_folders
from runner.engine.lightning.effects.attributes import engine_attributes
from runner.engine.lightning.effects.logged import RESERVED
from runner.engine.lightning.replacements import put_back
from runner.engine.script.settings import asked_devices
from runner.engine.state.code import comes_from
from runner.engine.state.tracked import TrackedState
from runner.engine.trainer.between_steps import BetweenSteps
from runner.engine.trainer.checkpoints import restore_unstored_buffers
from runner.internals import scripts
from runner.internals.torch import MODULE_HOOKS, own_parameters
from runner.progress import still_working
from runner.runtime.process import Process

ENDED = "the end of the fit"
UNASKED = re.compile(r"(train|val(_\d+)?)/(loss|samples)")
RENAMED = {f"logged/{name}": name for name in RESERVED}


class OneDevice(SingleDeviceStrategy):
    """The strategy of a script's Trainer outside `fit`. Each replica then computes everything by itself."""

    def __init__(self, device: torch.device, rank: int, asked: Config) -> None:
        super().__init__(device)
        self.global_rank = self.local_rank = rank
        self.asked = asked
        """The Trainer's arguments about hardware, as the script gave them."""
        self.ended: dict[str, Any] = {}
        """The checkpoint of the last fit's end. Another process, or several, may have held its optimizers' state."""

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    def batch_to_device(self, *arguments: Any, **named: Any) -> Any:
        still_working()
        return super().batch_to_device(*arguments, **named)

    def load_checkpoint(self, checkpoint_path: Any, *arguments: Any, **named: Any) -> dict[str, Any]:
        if checkpoint_path != ENDED:
            return super().load_checkpoint(checkpoint_path, *arguments, **named)
        keep_checkpoint_folders(self.lightning_module.trainer, self.ended)  # type: ignore[union-attr]
        return dict(self.ended)

    def save_checkpoint(self, checkpoint: dict[str, Any], *arguments: Any, **named: Any) -> None:
        kept = {key: self.ended[key] for key in ("optimizer_states",) if key in checkpoint and key in self.ended}
        super().save_checkpoint(checkpoint | kept, *arguments, **named)


class Handover(Live):
    """One `fit` of a script. Under commands such as verify, `is_training` is false and the script writes no files."""

    def __init__(
        self, process: Process, trainer: Any, module: Any, datamodule: Any, loaders: Config, start: Config
    ) -> None:
        """`start` has the other arguments of `fit`."""
        self._process, self.is_training = process, "id" in process.assignment.script
        self._bars = [one for one in trainer.callbacks if isinstance(one, ProgressBar)]
        writers = [one for one in trainer.callbacks if isinstance(one, Checkpoint) or saves_config(one)]
        callbacks = [one for one in trainer.callbacks if one not in self._bars + writers * (not self.is_training)]
        if not self.is_training:
            trainer.loggers = [DummyLogger() for _ in trainer.loggers]
        for callback in filter(saves_config, callbacks):  # It would refuse the file that this run has written before.
            callback.overwrite |= process.assignment.script.get("is_settled", False)
        devices = asked_devices(trainer.strategy.asked)
        path, read = scripts.begin_fit(trainer, module, datamodule, **start)
        super().__init__(trainer, module, datamodule, loaders, callbacks, devices, path, read)
        self.ended: dict[str, Any] | None = None
        self._own = vars(trainer)
        self._unsent: dict[tuple[bool, bool], dict[str, Any]] = {}
        """What steps have logged and the script's loggers have yet to get, by (in training, for one step)."""
        self._logged: set[str] = set()

    def attach(self, trainer: Any, learner: Any, logger: Any) -> None:
        """Make the script's Trainer share the engine's state, since the script's closures may read it in training."""
        self._ours, self._usual, self._learner, self._logger = trainer, set(vars(trainer)), learner, logger
        self._layers = {layer: (type(layer), dict(own_parameters(layer))) for layer in self.module.modules()}
        learner.on_logged = self._keep_logged
        scripts.lend(self.trainer, trainer, self._with_logged)
        vars(trainer).update({name: value for name, value in self._own.items() if name not in self._usual})
        self.trainer.__dict__ = vars(trainer)

    def _keep_logged(self, training: bool, of_step: dict[str, Any], of_epoch: dict[str, Any]) -> None:
        self._logged |= {*of_step, *of_epoch}
        self._unsent[training, True] = self._delivered(of_step)
        self._unsent.setdefault((training, False), {}).update(self._delivered(of_epoch))

    def _delivered(self, values: dict[str, Any]) -> dict[str, Tensor]:
        """Route values to the callback metrics and the progress bar, and return those meant for the loggers."""
        for_loggers = {}
        for name in (name for name, value in values.items() if isinstance(value, int | float)):
            how, given_name = self._learner.effects.hows.get(name), RENAMED.get(name, name)
            if name in RENAMED:
                self._ours.callback_metrics[given_name] = torch.tensor(values[name], dtype=torch.float64)
            if how and how.prog_bar:
                self._ours.progress_bar_metrics[given_name] = values[name]
            if how.logger if how else f"{name}_epoch" not in values:
                for_loggers[given_name] = torch.tensor(values[name], dtype=torch.float64)
        self._ours.logged_metrics.update(for_loggers)
        return for_loggers

    def _with_logged(self, of_hooks: Mapping[str, Any], is_of_step: bool) -> dict[str, Any]:
        """Add the steps' logged values to the hooks', each time that Lightning passes values to the loggers."""
        self._logger.log_metrics(of_hooks)
        of_steps = self._unsent.pop((self._ours.training, is_of_step), {})
        self._logged |= of_hooks.keys()
        return {**of_steps, **of_hooks}

    def end(self, checkpoint: Any, weights: Mapping[str, Any] | None, fingerprint: str | None) -> None:
        self.ended, self._weights = to_host(checkpoint or {}), weights
        unasked = set(filter(UNASKED.fullmatch, self._ours.callback_metrics)) - self._logged | RENAMED.keys()
        self._metrics = {name: value for name, value in self._ours.callback_metrics.items() if name not in unasked}
        if checkpoint:
            self.ended[OURS]["callback_metrics"] = self._metrics
        if fingerprint and (run := getattr(sys.modules.get("wandb"), "run", None)):
            config = self._process.assignment.config
            layout = {name: config["trainer"][name] for name in ("nodes", "devices")}
            layout["strategy"] = config["strategy"]["_target_"].rpartition(".")[2]
            run.config.update({"lockstep": layout}, allow_val_change=True)
            run.summary["fingerprint"] = fingerprint

    def hand_back(self) -> None:
        trainer, ours, module = self.trainer, self._ours, self.module
        trainer.__dict__ = self._own
        self._own.update({name: value for name, value in vars(ours).items() if name not in self._usual})
        for owner in (self.datamodule, *module.modules()):
            if owner is not None:
                put_back(owner)
        is_sharded = any(type(layer) is not kind for layer, (kind, _) in self._layers.items())
        for layer in module.modules():
            _remove_our_hooks(layer)
        if is_sharded:
            scripts.unshard(self._layers, module, self._weights or {})
        trainer.strategy.ended, trainer.callbacks = self.ended, [*self._bars, *ours.callbacks]
        scripts.take_over(trainer, ours, module, self.datamodule, self.loaders)
        _keep_metrics(trainer, self._metrics)
        source = module if self.datamodule is None else self.datamodule
        source.teardown("fit")
        module.cpu()


def pass_through(trainer: Any, fit: Callable[..., None], ended: dict[str, Any]) -> None:
    """Skip a fit that finished before a restart. Lightning's own `fit` restores its final state, without training."""
    ended = trainer.strategy.ended = pickles.unpacked(ended)
    for callback in filter(saves_config, trainer.callbacks):
        callback.already_saved = True
    scripts.without_training(trainer, partial(fit, ckpt_path=ENDED))
    module, ours = trainer.lightning_module, ended[OURS]
    module.load_state_dict(ended.pop("state_dict"), strict=False)  # The end-of-training hooks have already been called.
    restore_unstored_buffers(module, ours["unstored_buffers"], may_add=True)
    if ours["layer_settings"]:
        roots = {"self": module, "datamodule": trainer.datamodule}
        TrackedState(roots, engine_attributes, module, module.device).apply(ours["layer_settings"])
    BetweenSteps(trainer, module, module, engine_attributes).restore(ours["between_steps"])
    _keep_metrics(trainer, ours["callback_metrics"])


def saves_config(callback: Any) -> bool:
    """Whether it is LightningCLI's SaveConfigCallback. It is matched by name, to avoid importing jsonargparse."""
    return any(kind.__name__ == "SaveConfigCallback" for kind in type(callback).__mro__)


def _keep_metrics(trainer: pl.Trainer, metrics: Mapping[str, Any]) -> None:
    is_double = trainer.precision == "64-true"
    dtype = torch.float64 if is_double else torch.get_default_dtype()
    trainer.callback_metrics.clear()
    trainer.callback_metrics.update({name: torch.as_tensor(value).to("cpu", dtype) for name, value in metrics.items()})


def _remove_our_hooks(layer: nn.Module) -> None:
    attributes = vars(layer)
    for hooks in (attributes[name] for name in MODULE_HOOKS & attributes.keys()):
        for key, hook in list(hooks.items()):
            if comes_from(getattr(hook, "func", hook), "runner", "torch.distributed"):
                del hooks[key]
