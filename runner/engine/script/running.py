"""Running the script in one process: its start, each call of `Trainer.fit`, and its end."""

import gc
import io
import itertools
import logging
import os
import queue
import runpy
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import pytorch_lightning as pl
import torch
from hydra.core.hydra_config import HydraConfig
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.utilities import rank_zero_only

from runner.comm import Message
from runner.config.script import left_to_the_script
from runner.contracts import Config
from runner.engine.assembly.live import deals_rows
from runner.engine.checkpoint.files import save
from runner.engine.device import machine
from runner.engine.device.randomness import seed_all
from runner.engine.lightning.learner import is_lightning
from runner.engine.script import settings
from runner.engine.script.handover import Handover, OneDevice, pass_through
from runner.engine.trainer.strategy import SlicedStrategy
from runner.errors import InputError
from runner.files import ours
from runner.internals import scripts
from runner.internals.python import finish_interpreter
from runner.records.folder import END_OF_FIT, WEIGHTS
from runner.runtime.assignment import Assignment
from runner.runtime.heartbeat import LOADING, SCRIPT
from runner.runtime.process import Process


class Script:
    """Runs the script. Only the leader continues after a fit; the others catch up if it reaches another fit.

    `train` runs one fit as an experiment. `stop` reports how the process ended, in a way that the script cannot catch.
    """

    def __init__(
        self, process: Process, train: Callable[..., None], stop: Callable[[BaseException | None], NoReturn]
    ) -> None:
        self._process, self._train, self._stop = process, train, stop
        self._fits, self._is_in_fit, self._has_used_a_trainer = 0, False, False
        self._ended: dict[str, Any] = {}
        self._next: queue.SimpleQueue[Message] = queue.SimpleQueue()
        process.handlers["next"] = self._next.put

    def run(self) -> None:
        process, config = self._process, self._process.assignment.config
        path, arguments = config["model"]["path"], [str(one) for one in config["model"]["arguments"]]
        if config["model"]["fit"] > 1 and not process.assignment.script:
            raise InputError("This command can only take a script's first fit. To check a later one, use rerun.")
        if not (process.is_leader and process.assignment.script):
            os.environ["WANDB_MODE"] = "disabled"
        if not process.is_leader:  # As under Lightning's DDP, the leader is the first to download and to make folders.
            arguments += process.shared("script", "waiting for the script to reach its fit")["arguments"]
        process.at(SCRIPT)
        machine.set_kernels(config, process)
        scripts.intercept_hardware(self._on_one_device)
        scripts.intercept_runs(self._on_run)
        scripts.intercept_fit(self._on_fit)
        scripts.intercept_device_count(_requested_devices)
        rank_zero_only.rank = process.assignment.members.index(process.member)  # type: ignore[attr-defined]
        seed = 0 if "seed" in left_to_the_script(config) else config["seed"] % settings.SEEDS
        os.environ["PL_GLOBAL_SEED"] = str(seed)  # For a seed_everything() without a number, as in LightningCLI.
        os.environ["WORLD_SIZE"] = "1"  # What the script works out must not depend on the layout.
        seed_all(seed)
        torch.manual_seed(seed)
        if "seed" not in left_to_the_script(config):
            _override_seed(seed)
        if (first_id := process.assignment.script.get("id")) and "WANDB_RUN_ID" not in os.environ:
            numbers = itertools.count(1)  # A restart goes on in the same wandb runs.
            scripts.name_wandb_runs(lambda: f"{first_id}-{next(numbers)}")
        try:
            _run_as_main(path, arguments)
        except SystemExit as error:
            if error.code:
                raise InputError(f"{path} exited with {error.code}.") from error
        if self._fits < config["model"]["fit"]:
            if not (process.is_leader and self._has_used_a_trainer and process.assignment.script) or self._fits:
                raise InputError(
                    f"{path} ended without {'another' if self._fits else 'a'} call of a Lightning Trainer's fit, so "
                    "there is nothing to train.\nRun it with python, or name a script that trains with a Trainer."
                )
            process.emit("result", complete=True, summary={})  # It has only evaluated, which makes no run.
        finish_interpreter()

    def _on_one_device(self, asked: Config) -> Config:
        """The hardware arguments that the script's Trainer gets, in place of those that it `asked` for."""
        if isinstance(asked["strategy"], SlicedStrategy):
            return asked
        process, config = self._process, self._process.assignment.config
        chosen = {name: config["trainer"][name] for name in ("accelerator", "precision")}
        asked = asked | {
            name: value for name, value in chosen.items() if f"trainer.{name}" not in left_to_the_script(config)
        }
        try:
            settings.refuse_unserved(asked)
            device = machine.choose_device(str(asked["accelerator"]), process)
        except InputError as error:
            self._stop(error)
        return asked | {
            "strategy": OneDevice(device, process.assignment.members.index(process.member), asked),
            "accelerator": device.type,
            "devices": [device.index] if device.type == "cuda" else 1,
            "num_nodes": 1,
            "plugins": [LightningEnvironment()],
            "sync_batchnorm": False,
            **({"deterministic": None, "benchmark": None} if config["parity"] == "exact" else {}),
        }

    def _on_run(self, trainer: pl.Trainer, run: Callable[[], Any]) -> Any:
        """Wrap what Lightning runs by itself, such as `test`. Test scores are added to the last fit's run."""
        self._has_used_a_trainer, is_test = True, trainer.testing
        results = run()
        if is_test and self._ended and not self._is_in_fit:
            self._process.emit("tested", metrics={name: float(value) for one in results for name, value in one.items()})
        return results

    def _on_fit(
        self,
        usual: Callable[..., None],
        trainer: Any,
        /,
        model: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
        ckpt_path: Any = None,
        **named: Any,
    ) -> None:
        """Replaces `Trainer.fit`. The original, `usual`, handles a fit that is invalid, empty or the engine's own."""
        stock = partial(usual, trainer, model, train_dataloaders, val_dataloaders, datamodule, **named)
        if isinstance(train_dataloaders, pl.LightningDataModule):
            train_dataloaders, datamodule = None, train_dataloaders
        is_ours = self._is_in_fit or not isinstance(trainer.strategy, OneDevice)
        has_two_sources = datamodule is not None and (train_dataloaders, val_dataloaders) != (None, None)
        if is_ours or has_two_sources or not is_lightning(module := scripts.unwrapped(model)):
            return stock(ckpt_path=ckpt_path)
        if ckpt_path is None and scripts.has_nothing_to_fit(trainer):
            return stock()
        self._is_in_fit, self._fits = True, self._fits + 1
        try:
            if self._fits < self._process.assignment.config["model"]["fit"]:
                pass_through(trainer, stock, {**self._stored(END_OF_FIT), "state_dict": self._stored(WEIGHTS)})
            else:
                loaders = {"train": train_dataloaders, "val": val_dataloaders}
                self._fit(trainer, module, datamodule, loaders, {"ckpt_path": ckpt_path, **named})
        except BaseException as error:  # The script must not catch it, and go on with weights that are not trained.
            self._stop(error)
        self._is_in_fit = False
        self._process.at(SCRIPT, step=0)

    def _fit(self, trainer: Any, module: Any, datamodule: Any, loaders: Config, start: Config) -> None:
        process = self._process
        if self._fits > process.assignment.config["model"]["fit"]:
            save(self._ended, ours(Path(str(process.assignment.folder), END_OF_FIT)))
            process.emit("next_fit")
            self._await_the_next_run()
        process.at(LOADING)
        assignment = process.assignment
        self._agree_on_folders(trainer)
        if not assignment.mode.evaluates:
            is_settled = assignment.script.get("is_settled", False)
            assignment.config = settings.with_settings_of(trainer, assignment.config, is_settled)
        handover = Handover(process, trainer, module, datamodule, loaders, start)
        has_wandb_logger = any(isinstance(one, WandbLogger) for one in trainer.loggers)
        (log := logging.getLogger("pytorch_lightning.utilities.rank_zero")).addFilter(_is_warning)
        self._train(handover, has_wandb_run=has_wandb_logger or bool(getattr(sys.modules.get("wandb"), "run", None)))
        log.removeFilter(_is_warning)
        if not process.is_leader:
            self._await_the_next_run()
        elif handover.ended is None or not handover.is_training:  # It was asked to stop, or this is only a check.
            finish_interpreter()
            self._stop(None)
        self._ended = handover.ended or {}
        handover.hand_back()
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
        del handover
        gc.collect()

    def _await_the_next_run(self) -> None:
        """Wait for the next fit's assignment. If the strategy cannot reuse processes, new ones are started."""
        process = self._process
        with process.waiting("waiting for the script to reach its next fit"):
            given = Assignment(**self._next.get()["assignment"])
        of_the_run = ("config", "tasks", "folder", "sources", "logger_client", "unset", "monitor", "script")
        process.begin_again(replace(process.assignment, **{name: getattr(given, name) for name in of_the_run}))

    def _agree_on_folders(self, trainer: pl.Trainer) -> None:
        """All replicas take the leader's numbered and dated folders."""
        process = self._process
        numbered = [one for one in trainer.loggers if isinstance(one, CSVLogger | TensorBoardLogger)]
        if not process.is_leader:
            versions = process.shared("script", "waiting for the script to reach its fit")["versions"]
            return scripts.set_versions(numbered, versions)
        arguments = []
        if HydraConfig.initialized():
            arguments = [f'hydra.run.dir="{HydraConfig.get().runtime.output_dir}"', "hydra.output_subdir=null"]
            arguments += ["hydra/job_logging=none"]
        process.share("script", {"arguments": arguments, "versions": [one.version for one in numbered]})

    def _stored(self, name: str) -> Any:
        """Read a file of an earlier fit through the supervisor, since this host may not have that run folder."""
        content, ask = io.BytesIO(), partial(self._process.ask, "read", "reading an earlier fit")
        while piece := ask(fit=self._fits, name=name, start=content.tell())["data"]:
            content.write(piece)
        content.seek(0)
        return torch.load(content, weights_only=True)


def _is_warning(record: logging.LogRecord) -> bool:
    """A logging filter that drops Lightning's notes on hardware, already shown for the script's own Trainer."""
    return record.levelno >= logging.WARNING


def _requested_devices(trainer: Any, names_in_caller: set[str]) -> int | None:
    """Before `fit`, a script may derive its batch size or learning rate from the devices that it has requested."""
    is_before_fit = isinstance(strategy := trainer.strategy, OneDevice) and not strategy.ended
    if not is_before_fit or trainer.state.status == "running" or deals_rows(names_in_caller):
        return None
    return settings.asked_devices(strategy.asked)


def _override_seed(first: int) -> None:
    """Replace the script's first seed. Later ones keep their offset from it, so an ensemble's members still differ."""
    requested: list[int] = []

    def choose(seed: Any) -> int:
        if seed is not None:
            requested.append(int(seed))
        return (first + (requested[-1] - requested[0] if requested else 0)) % settings.SEEDS

    scripts.intercept_seed(choose)


def _run_as_main(path: str, arguments: list[str]) -> None:
    """Run the script as `python path arguments` would. The path may be -m."""
    sys.argv = [path, *arguments] if path != "-m" else arguments
    if path == "-m":
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
        return
    sys.path.insert(0, str(Path(path).resolve().parent))
    sys.modules["__main__"] = main = ModuleType("__main__")
    main.__file__ = os.path.abspath(path)
    try:
        exec(SourceFileLoader("__main__", main.__file__).get_code("__main__") or "", vars(main))
    finally:
        for file in [one for one in vars(main).values() if isinstance(one, io.IOBase) and not one.closed]:
            file.flush()
