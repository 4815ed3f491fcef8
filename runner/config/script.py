"""Describing a user's Lightning script as an experiment. Each of its calls to `Trainer.fit` is one run."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from runner.contracts import Config
from runner.errors import InputError

TARGET = "runner.engine.script.module"
TRAINER_ARGUMENTS = (
    *("accelerator", "precision", "sync_batchnorm", "max_epochs", "max_steps", "min_epochs", "accumulate_grad_batches"),
    *("limit_train_batches", "limit_val_batches", "limit_test_batches", "num_sanity_val_steps", "log_every_n_steps"),
    *("gradient_clip_val", "gradient_clip_algorithm", "check_val_every_n_epoch", "val_check_interval"),
)
# Each fit decides these again, starting from these values, which mean "not set".
OF_ONE_FIT: Config = {
    "batch.size": 64,
    "batch.shuffle": True,
    "batch.slices": None,
    "batch.slicing": "auto",
    "batch.collate": "auto",
    "batch.eval_rows": None,
    "scaling.warmup_steps": None,
    "scheduler.total_steps": None,
}
DECIDED = ("seed", *OF_ONE_FIT, *(f"trainer.{name}" for name in TRAINER_ARGUMENTS))


def is_script(config: Mapping[Any, Any]) -> bool:
    return bool(config.get("model", {}).get("_target_") == TARGET)


def script_overrides(arguments: Sequence[str]) -> list[str]:
    """The command line, with `-- SCRIPT [its arguments]` written as overrides."""
    place = arguments.index("--")
    ours, command = arguments[:place], arguments[place + 1 :]
    if not command or not (command[0] == "-m" or Path(command[0]).is_file()):
        found = f"There is no file {command[0]}" if command else "Nothing follows --"
        raise InputError(f"{found}. Write the script's path there, or -m and its module, and then its arguments.")
    keys = {item.lstrip("+~").partition("=")[0] for item in ours}
    if chosen := keys & {"model", "data"}:
        raise InputError(f"The script builds its own {min(chosen)}. Give the script's arguments after its path.")

    def quoted(text: str) -> str:
        # Any other ${…} is the script's own, which may use Hydra too.
        text = re.sub(r"\$\{([^{}]*\})?", lambda found: "\\" * (found[0][2:-1] not in {*keys, "seed"}) + found[0], text)
        return QuotedString(text, Quote.single).with_quotes()

    listed = ",".join(map(quoted, command[1:]))
    return [*ours, "model=script", "data=script", f"model.path={quoted(command[0])}", f"model.arguments=[{listed}]"]


def decided_settings(config: Any) -> Config:
    """The values that a config has for `DECIDED`, by dotted key."""
    nodes = {key: config.get(key.partition(".")[0]) if "." in key else config for key in DECIDED}
    return {key: node.get(key.rpartition(".")[2]) for key, node in nodes.items() if hasattr(node, "get")}


def note_overridden(config: Config, before: Mapping[str, Any], now: Mapping[str, Any], typed: Collection[str]) -> None:
    """Record which settings override the script's: those typed, and those changed by a user's config file."""
    chosen = [key for key in DECIDED if key in typed or before.get(key) != now.get(key)]
    config["model"]["overridden"] = sorted({*(config["model"]["overridden"] or ()), *chosen})


def left_to_the_script(config: Config) -> list[str]:
    """The settings that the script decides, because the user has not overridden them."""
    return [key for key in DECIDED if key not in config["model"]["overridden"]] if is_script(config) else []


def fit_folder(first: Path, fit: int) -> Path:
    """The run folder of a script's `fit`-th fit. Later fits are stored inside the folder of the first."""
    return first if fit == 1 else first / f"fit-{fit}"
