"""From the arguments of a script's Trainer to our settings."""

import math
from typing import Any

import torch
from pytorch_lightning.plugins.environments import ClusterEnvironment
from pytorch_lightning.strategies import DDPStrategy, FSDPStrategy, SingleDeviceStrategy

from runner.config.script import TRAINER_ARGUMENTS, left_to_the_script
from runner.config.trainer_keys import EQUIVALENTS
from runner.config.validate import validated
from runner.contracts import Config
from runner.errors import InputError
from runner.internals.scripts import validates_by_the_clock

# Lightning's own limit where none is given, and one that stands for max_epochs=-1.
USUAL_EPOCHS, ENDLESS_EPOCHS = 1000, 10**6
# As many as seed_everything takes. Above that, a run's seed counts the fits before it.
SEEDS = 2**32


def refuse_unserved(asked: Config) -> None:
    """Refuse the strategies and plugins in `asked` that the engine cannot honour. DDP and FSDP are replaced."""
    strategy, plugins = asked["strategy"], asked["plugins"] or []
    only_spreads = str(strategy).startswith(("auto", "ddp", "fsdp", "single_device"))
    if not (only_spreads or type(strategy) in (DDPStrategy, FSDPStrategy, SingleDeviceStrategy)):
        raise _refusal("strategy", strategy if isinstance(strategy, str) else type(strategy).__name__)
    for plugin in plugins if isinstance(plugins, list | tuple) else [plugins]:
        if not isinstance(plugin, ClusterEnvironment):
            raise _refusal("plugins", type(plugin).__name__)


def asked_devices(asked: Config) -> int:
    """On how many devices Lightning would give each its loader's batch. `auto` and -1 count as one."""
    devices = asked["devices"]
    if isinstance(devices, str) and "," in devices:
        devices = [one for one in devices.split(",") if one.strip()]
    count = 1 if devices == "auto" else len(devices) if hasattr(devices, "pop") else int(devices)
    return max(1, count) * int(asked["num_nodes"])


def with_settings_of(trainer: Any, config: Config, is_settled: bool) -> Config:
    """Fill in `config` from the script's Trainer. For a stored run, `is_settled`, the values must not have changed."""
    for name in ("overfit_batches", "reload_dataloaders_every_n_epochs"):
        if getattr(trainer, name):
            raise _refusal(name, getattr(trainer, name))
    if validates_by_the_clock(trainer):
        raise InputError("The script's val_check_interval is a time, so no two runs would agree. Give it in batches.")
    decided, left = _settings(trainer, trainer.strategy.asked), left_to_the_script(config)
    merged = config["trainer"] | {name: value for name, value in decided.items() if f"trainer.{name}" in left}
    try:
        merged = validated({**config, "trainer": merged})["trainer"]
    except InputError as error:
        raise InputError(f"The script's Trainer has an argument that a run cannot honour:\n{error}") from error
    for name in (name for name in TRAINER_ARGUMENTS if is_settled and merged[name] != config["trainer"][name]):
        if name not in ("accelerator", "log_every_n_steps"):
            raise InputError(
                f"The script's Trainer now has {name}={merged[name]}, and this run began with "
                f"{config['trainer'][name]}.\nRestore that, or set trainer.{name} yourself."
            )
    # As under Lightning, the order of the rows follows the seed that the script has set, and is another in each fit.
    seed = (torch.initial_seed() if "seed" in left else config["seed"]) % SEEDS + SEEDS * (config["model"]["fit"] - 1)
    return {**config, "trainer": merged, "seed": config["seed"] if is_settled else seed}


def _settings(trainer: Any, asked: Config) -> Config:
    found = {name: asked[name] if name in asked else getattr(trainer, name) for name in TRAINER_ARGUMENTS}
    found = {name: None if type(value) is float and value == 1 else value for name, value in found.items()}
    steps, epochs = None if trainer.max_steps == -1 else trainer.max_steps, trainer.max_epochs
    if epochs in (None, -1):
        is_timed = any(type(callback).__name__ == "Timer" for callback in trainer.callbacks)
        epochs = None if steps else ENDLESS_EPOCHS if epochs == -1 or is_timed else USUAL_EPOCHS
    return found | {
        "max_epochs": epochs,
        "max_steps": steps,
        "precision": trainer.precision,
        "num_sanity_val_steps": -1 if math.isinf(trainer.num_sanity_val_steps) else trainer.num_sanity_val_steps,
        "log_every_n_steps": trainer.log_every_n_steps or 50,
        "gradient_clip_val": trainer.gradient_clip_val,
        "gradient_clip_algorithm": getattr(trainer.gradient_clip_algorithm, "value", "norm"),
    }


def _refusal(name: str, value: Any) -> InputError:
    return InputError(f"The script's Trainer has {name}={value}, which a run cannot honour. {EQUIVALENTS[name]}")
