"""What `self.trainer` is inside a step, where the answers must be the same in every process."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from pytorch_lightning import LightningModule

from runner.contracts import Config
from runner.engine.data.accumulation import AccumulationSchedule
from runner.engine.device.capture import prevent_capture
from runner.engine.lightning.logging.logger import RunLogger
from runner.engine.lightning.logging.logger_link import Unavailable
from runner.engine.state.optimizers import SavedParamGroups
from runner.runtime.process import Process


class TrainerProxy:
    """Answers as a Trainer on one device would, and forwards other attributes to the real Trainer, if there is one."""

    predicting = fast_dev_run = barebones = False
    num_nodes = num_devices = world_size = 1
    node_rank = global_rank = local_rank = 0
    is_global_zero = True
    is_in_slice = False
    wants_to_stop = False
    """Whether the present slice has set `should_stop`."""
    progress_bar_callback = None
    logger = RunLogger()
    datamodule: Any = None
    loggers: tuple[Any, ...] = (logger,)

    def __init__(self, module: LightningModule | None = None, script: Any = None) -> None:
        """`script` is a script's own Trainer, which answers until the engine has one."""
        self._script, self._limits = script, dict[str, Any]()
        if script is not None:
            self._limits = {name: getattr(script, name) for name in ("max_epochs", "max_steps")}
            self.logger, self.loggers, self.fast_dev_run = script.logger, script.loggers, script.fast_dev_run
        self.set_length(0, AccumulationSchedule(1, {}))
        self.split = "train"
        self.place: tuple[int, int] | None = None
        """The step and the epoch, where they are not those that the process has reached."""
        self.real: Any = None
        """The Trainer, in a process that has one."""
        self.rates: SavedParamGroups | None = None
        """As they were when a slice first reached the Trainer."""
        self._module = module
        self.strategy = StrategyProxy(self, module)

    def describe(self, settings: Config, loaders: Mapping[str, Any], folder: str | None) -> None:
        """Set the attributes that follow from the config and the data, before the real Trainer exists."""
        known = {name: settings[name] for name in ("min_epochs", "gradient_clip_val", "check_val_every_n_epoch")}
        for name in ("val_check_interval", "limit_train_batches", "limit_val_batches", "limit_test_batches"):
            known[name] = 1.0 if settings[name] is None else settings[name]
        for kind, name in {"train": "train_dataloader", "val": "val_dataloaders", "test": "test_dataloaders"}.items():
            known[name] = loaders.get(kind)
        precision = f"{settings['precision']}-true" if isinstance(settings["precision"], int) else settings["precision"]
        limits = {name: settings[name] for name in ("max_epochs", "max_steps") if settings[name] is not None}
        self._limits |= limits
        vars(self).update(known | limits, precision=precision)
        for name in ("default_root_dir", "log_dir"):
            vars(self)[name] = getattr(self._script, name) if self._script else folder or "."

    def show_devices(self, count: int) -> None:
        """Set the device count seen outside steps, from which a script may derive its batch size or schedule."""
        self.world_size = self.num_devices = count

    def set_length(self, total_steps: int, accumulation_schedule: AccumulationSchedule) -> None:
        self.max_steps = self.estimated_stepping_batches = total_steps
        self.accumulation_schedule, self.num_training_batches = (
            accumulation_schedule,
            accumulation_schedule.batches_per_epoch,
        )
        self.max_epochs = math.ceil(
            accumulation_schedule.batches_in(total_steps) / accumulation_schedule.batches_per_epoch
        )
        vars(self).update(self._limits)

    @property
    def global_step(self) -> int:
        prevent_capture("the step reads global_step")
        # Under manual optimization, the Trainer counts each optimizer's steps.
        return self.real.global_step if self.real else self._place()[0]

    @property
    def current_epoch(self) -> int:
        prevent_capture("the step reads current_epoch")
        return self._place()[1]

    @property
    def accumulate_grad_batches(self) -> int:
        return self.accumulation_schedule.place(self._place()[1] * self.num_training_batches).accumulation

    @property
    def training(self) -> bool:
        return self.split == "train"

    @property
    def validating(self) -> bool:
        return self.split == "val"

    @property
    def sanity_checking(self) -> bool:
        return self.split == "sanity"

    @property
    def testing(self) -> bool:
        return self.split == "test"

    @property
    def should_stop(self) -> bool:
        return self.of_the_trainer("should_stop")

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        prevent_capture("the step sets trainer.should_stop")
        self.wants_to_stop |= bool(value)

    def of_the_trainer(self, name: str) -> Any:
        if self.real is None and self._script is not None:
            return getattr(self._script, name)
        if self.real is None:
            raise Unavailable(
                f"trainer.{name} is not available while the model is built, nor on a parameter server's workers.\n"
                "Use it in a hook such as on_train_start, or pass the value as a setting."
            )
        prevent_capture(f"the step reads trainer.{name}")
        if self.is_in_slice and not self.rates:
            self.rates = SavedParamGroups(self.real.optimizers)
        return getattr(self.real, name)

    def _place(self) -> tuple[int, int]:
        step = Process.current.step if Process.current else 0
        return self.place or (step, self.accumulation_schedule.epoch_of(step))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "real" not in vars(self):
            raise AttributeError(name)
        return self.of_the_trainer(name)


class StrategyProxy:
    """Its collectives do what they do on one device."""

    def __init__(self, trainer: TrainerProxy, module: LightningModule | None) -> None:
        self._trainer, self._module = trainer, module

    def all_gather(self, tensor: Any, *_: Any, **__: Any) -> Any:
        return tensor

    reduce = all_gather

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision

    def barrier(self, name: str | None = None) -> None:
        pass

    @property
    def root_device(self) -> torch.device:
        return self._module.device if self._module else torch.device("cpu")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_trainer" not in vars(self):
            raise AttributeError(name)
        if name in ("world_size", "global_rank", "local_rank", "is_global_zero"):
            return getattr(self._trainer, name)
        return getattr(self._trainer.of_the_trainer("strategy"), name)
