"""Letting a repeated command or sweep continue a stored run, although some defaults have changed since it began.

Settings that the user has set are never touched here, so they are still compared with the stored run's.
"""

from collections.abc import Collection
from importlib.resources import files
from typing import Any

import yaml

from runner.config.identity import is_layout, key_of
from runner.config.job import Job
from runner.contracts import Config

GROUPS_WITH_NEW_DEFAULTS = ("data", "task", "callbacks")


def keep_earlier_recipe(job: Job, earlier: Config) -> None:
    """Restore the optimizer and loss defaults of a run that began on pretrained weights before they had their own."""
    optimizer, model = job.config["optimizer"], job.config["model"]
    if job.recipe and earlier["optimizer"]["_target_"] == "torch.optim.SGD":
        own = {key: value for key, value in optimizer.items() if key not in job.recipe}
        job.config["optimizer"], job.recipe = earlier["optimizer"] | own, {}
        job.choices["optimizer"] = "sgd"
    is_default = model["_target_"].startswith("runner.") and "model.balancing_loss" not in map(key_of, job.overrides)
    if is_default and "balancing_loss" in model:
        model["balancing_loss"] = earlier["model"].get("balancing_loss", False)


def keep_earlier_defaults(job: Job, config: Config, summary: Config) -> None:
    """Restore the data, task and callback defaults of a sweep's job. `config` and `summary` are the stored run's."""
    if "variables" in summary:  # Only a run that began in release 0.3 or later has this key, even after a resume.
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
