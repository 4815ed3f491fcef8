"""The command that began a run on pretrained weights continues it, although the defaults for such weights are new."""

from collections.abc import Collection
from importlib.resources import files
from typing import Any

import yaml

from runner.config.identity import is_layout, key_of
from runner.config.job import Job
from runner.contracts import Config

GROUPS_WITH_NEW_DEFAULTS = ("data", "task", "callbacks")


def keep_earlier_recipe(job: Job, earlier: Config) -> None:
    """What the user has set stays, and so is still compared."""
    optimizer, model = job.config["optimizer"], job.config["model"]
    if job.recipe and earlier["optimizer"]["_target_"] == "torch.optim.SGD":
        own = {key: value for key, value in optimizer.items() if key not in job.recipe}
        job.config["optimizer"], job.recipe = earlier["optimizer"] | own, {}
        job.choices["optimizer"] = "sgd"
    is_default = model["_target_"].startswith("runner.") and "model.balancing_loss" not in map(key_of, job.overrides)
    if is_default and "balancing_loss" in model:
        model["balancing_loss"] = earlier["model"].get("balancing_loss", False)


def keep_earlier_defaults(job: Job, config: Config, summary: Config) -> None:
    """`config` and `summary` are the stored run's. What the user has set stays, and so is still compared."""
    if "variables" in summary:  # Only a run that began in this release has them, however often it was resumed.
        return
    summary["unset"] = job.unset
    typed = set(map(key_of, job.overrides))
    for group in GROUPS_WITH_NEW_DEFAULTS:
        choice = summary["choices"].get(group)
        if (file := files("runner.conf") / group / f"{choice}.yaml").is_file():
            node = job.tasks.get(choice, job.config[group]) if group == "task" else job.config[group]
            kept = typed | {f"{group}.{name}" for name in config[group] if is_layout(f"{group}.{name}", config)}
            _restore(node, config[group], yaml.safe_load(file.read_bytes()), group, kept)


def _restore(node: Any, stored: Any, defaults: Any, prefix: str, kept: Collection[str]) -> None:
    if all(isinstance(one, dict) for one in (node, stored, defaults)):
        for name in node.keys() & stored.keys() & defaults.keys():
            if isinstance(defaults[name], dict):
                _restore(node[name], stored[name], defaults[name], f"{prefix}.{name}", kept)
            elif node[name] == defaults[name] and f"{prefix}.{name}" not in kept:
                node[name] = stored[name]
