"""Finding out what the user has chosen: each group's option, the settings they set, and those that ${…} reads."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra.core.default_element import GroupDefault
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from runner.config.identity import key_of, leaves
from runner.config.job import Job
from runner.config.validate import GROUPS, schemas
from runner.contracts import Config
from runner.internals.hydra import Loader
from runner.migrations.runs import upgraded_monitor
from runner.text import shown

# The groups whose settings a LightningModule may ignore, because it has its own.
REPLACEABLE = ("optimizer", "scheduler", "task")
DEFAULT_OPTIMIZER = "sgd"
REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?\.*([\w.]+)\s*[,}]")


def choices_of(composed: DictConfig, config: Config, loader: Loader) -> dict[str, str]:
    """The option in each config group. Hydra knows none if the primary config holds the node, as a stored one does."""
    known = {group: name for group, name in composed.hydra.runtime.choices.items() if "/" not in group}
    return known | {group: _option(group, config[group], loader) for group in GROUPS if not known.get(group)}


def _option(group: str, node: Config, loader: Loader) -> str:
    """The group's first option with the node's `_target_`, or else that target."""
    for name in loader.get_group_options(group):
        option = loader.repository.load_config(f"{group}/{name}")
        if node and option and OmegaConf.select(option.config, "_target_") == node["_target_"]:
            return name
    return node.get("_target_", "none")


def is_read(key: str, references: Collection[str]) -> bool:
    """Whether `key` is one of the `references`, or a parent or child of one."""
    return any(_is_under(key, other) or _is_under(other, key) for other in references)


def references(composed: DictConfig, without: Collection[str]) -> set[str]:
    """The keys that are interpolated outside the top-level nodes `without`."""
    nodes: Any = OmegaConf.to_container(OmegaConf.masked_copy(composed, [str(k) for k in composed if k not in without]))
    return set(REFERENCE.findall(str(nodes)))


def interpolations(unresolved: Any) -> Config:
    """The settings that have a ${…}, as they were written, by dotted key."""
    settings = dict(leaves(unresolved))
    return {key: value for key, value in settings.items() if re.search(r"(?<!\\)\$\{", str(value))}


def chosen_settings(job: Job, composed: DictConfig, loader: Loader, primary: str, built_in: Path) -> dict[str, str]:
    """The user's settings in the `REPLACEABLE` groups, for `Job.chosen`."""
    keys = [key_of(item) for item in job.overrides if not item.startswith("~")]
    for path, package, file in loader.latest_user_files():
        keys += [
            str(one.group).lstrip("/")
            for one in file.defaults_list or ()
            if isinstance(one, GroupDefault) and one.override
        ]
        settings = dict(leaves(OmegaConf.to_container(file.config), package))
        # A primary config may have to repeat our defaults.
        if path.removesuffix(".yaml") == primary.removesuffix(".yaml"):
            usual = [item for group in REPLACEABLE for item in _options(built_in, group)]
            settings = {key: value for key, value in settings.items() if (key, value) not in usual}
        keys += settings
    if not (keys := [key for key in keys if key.partition(".")[0] in REPLACEABLE]):
        return {}
    # A value that is only used in a run's name or folder still has no effect.
    read = references(composed, ("hydra", "logger", *REPLACEABLE))
    return {key: shown(job.choices.get(key) or _value(job.config, key)) for key in keys if not is_read(key, read)}


def apply_recipe(composed: DictConfig, overrides: Sequence[str], loader: Loader, built_in: Path) -> Config:
    """Use the model's `default_optimizer`, unless the user has chosen one. Returns the settings that it supplied."""
    target = OmegaConf.select(composed, "model._target_", throw_on_resolution_failure=False)
    default = getattr(schemas().get(str(target)), "default_optimizer", None)
    if default is None or composed.hydra.runtime.choices.get("optimizer") != DEFAULT_OPTIMIZER:
        return {}
    keys = list(map(key_of, overrides))
    for _, package, file in loader.latest_user_files():
        keys += [str(one.group).lstrip("/") for one in file.defaults_list or () if isinstance(one, GroupDefault)]
        keys += dict(leaves(OmegaConf.to_container(file.config), package))
    own = {f"{key}.".split(".")[1] for key in keys if _is_under(key, "optimizer")}
    name, settings = default(composed.model)
    recipe = yaml.safe_load((built_in / "optimizer" / f"{name}.yaml").read_bytes()) | settings
    if "_target_" in own or not own <= recipe.keys() | {"groups"}:  # Setting a momentum, for example, implies SGD.
        return {}
    current: Any = OmegaConf.to_container(composed.optimizer)
    with open_dict(composed), read_write(composed.hydra):
        composed.optimizer = recipe | {key: value for key, value in current.items() if key in own}
        composed.hydra.runtime.choices.optimizer = name
    return {key: value for key, value in recipe.items() if key not in own}


def keep_stored_monitor(job: Job, summary: Config, overrides: Sequence[str]) -> None:
    """Give the job a stored run's monitored metric and direction, unless the overrides choose another."""
    if {"task", "task.monitor"} & set(map(key_of, overrides)):
        return
    if "monitor" in summary:
        job.monitor = upgraded_monitor(summary, job.config)
    else:  # The run ended before its model was built.
        was_typed = "task.monitor" in map(key_of, summary["overrides"])
        job.monitor = {"name": job.config["task"]["monitor"]} if was_typed else None


def unused_settings_error(job: Job, facts: Config) -> str | None:
    """An error message, if the model is a LightningModule that ignores some of `job.chosen`."""
    unused = facts.get("unused_settings", ())
    void = {key: value for key, value in job.chosen.items() if any(_is_under(key, one) for one in unused)}
    lines = [
        f"{key}={value} would have no effect, since {job.config['model']['_target_']} "
        + ("computes its own loss and metrics." if key.startswith("task") else "has its own configure_optimizers.")
        for key, value in void.items()
    ]
    if not lines:
        return None
    example = next((key for key in void if "." in key and not key.endswith("_target_")), "optimizer.lr")
    return "\n".join(lines) + (
        "\nRemove it and set the module's own arguments under model, or pass it on to one of them, as in "
        f"'++model.{example.rpartition('.')[2]}=${{{example}}}'."
    )


def _is_under(key: str, node: str) -> bool:
    return f"{key}.".startswith(f"{node}.")


def _options(built_in: Path, group: str) -> Iterator[tuple[str, Any]]:
    for file in (built_in / group).glob("*.yaml"):
        yield from leaves(OmegaConf.to_container(OmegaConf.load(file)), group)


def _value(node: Any, key: str) -> Any:
    for name in key.split("."):
        node = node.get(name) if isinstance(node, dict) else node
    return node
