"""Which settings make the experiment, and which only say where and how it runs."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from runner.config.batching import Batching
from runner.config.schema import DataSchema
from runner.config.validate import GROUPS, schema_of, schemas, validated_group
from runner.contracts import Config
from runner.errors import InputError
from runner.files import to_json

LAYOUT_GROUPS = ("strategy", "cluster", "logger")
LAYOUT_KEYS = (
    "trainer.nodes",
    "trainer.devices",
    "trainer.accelerator",
    "trainer.loader_workers",
    "trainer.graphs",
    "trainer.rewritten_parameters",
    "trainer.concurrent_slices",
    "trainer.activation_checkpointing",
    "trainer.log_every_n_steps",
    "trainer.checkpoint_every_n_steps",
    "trainer.keep_checkpoints",
    "trainer.max_restarts",
    "trainer.timeout",
    "trainer.generation.samples",
    "trainer.generation.tokens",
    "trainer.generation.temperature",
    "resume",
    "resume_step",
    "resume_changed_code",
    "debug.profile",
    "debug.pdb",
)
TEMPLATE_PLACES = re.compile(r"paths\..+|data\.data_dir|callbacks\.[^.]+\.dirpath")
LENGTH = ("trainer.max_steps", "trainer.max_epochs")
VALIDATION_TIMES = ("trainer.validate_every_n_steps", "trainer.val_check_interval", "trainer.check_val_every_n_epoch")
ABSENT = "(not set)"
# Settings that the first release lacked, each with the value that does what it did. At that value one counts as absent,
# so that it changes neither the identity of a stored run nor its resume.
ADDED: Config = {
    "trainer.matmul_precision": "highest",
    "trainer.channels_last": False,
    "trainer.sync_batchnorm": False,
    "batch.slicing": "step",
    "batch.collate": "slices",
    "trainer.min_epochs": None,
    "trainer.max_time": None,
    "trainer.accumulate_grad_batches": 1,
    "trainer.limit_train_batches": None,
    "trainer.limit_val_batches": None,
    "trainer.limit_test_batches": None,
    "trainer.num_sanity_val_steps": 0,
    "trainer.gradient_clip_algorithm": "norm",
    "trainer.check_val_every_n_epoch": 1,
    "trainer.val_check_interval": None,
    "task.monitor_mode": None,
    "optimizer.fused": None,
    "data._recursive_": False,
    "data.labels": None,
    "data.target": None,
    "data.transform": None,
    "data.folds": None,
    "data.fold": None,
    "data.group": None,
    "data.sheet": None,
    "data.numeric": [],
    "model.balancing_loss": False,
    "model.lora.r": 0,
    "model.lora.alpha": 8,
    "model.lora.dropout": 0.0,
    "model.lora.target_modules": None,
}


def flattened(config: Config) -> Config:
    def leaves(node: Config, prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in node.items():
            if isinstance(value, dict):
                yield from leaves(value, f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}", value

    settings = dict(leaves(config, ""))

    def is_absent(key: str) -> bool:
        # A user's own model or data may always have had a setting of the same name.
        group = key.partition(".")[0]
        is_users = group in ("model", "data") and not str(settings.get(f"{group}._target_")).startswith("runner.")
        return key in ADDED and settings[key] == ADDED[key] and not is_users

    return {key: value for key, value in settings.items() if not is_absent(key)}


def as_released(prefix: str, defaults: Config) -> Config:
    """The defaults for a config that lacks them. Today's default of an added setting may do something new."""
    return {
        key: as_released(f"{prefix}{key}.", value) if isinstance(value, dict) else ADDED.get(f"{prefix}{key}", value)
        for key, value in defaults.items()
    }


def steps_overrule_epochs(summary: Config, trainer: Any) -> bool:
    """Until release 0.3, a run that had trainer.max_steps ignored trainer.max_epochs."""
    return "ends_at_first_limit" not in summary and isinstance(trainer, dict) and trainer.get("max_steps") is not None


def stored_monitor(summary: Config, config: Config) -> Config | None:
    """A run keeps its monitor and direction. Until release 0.3, ReduceLROnPlateau was fed val/loss at each epoch."""
    if "monitor" not in summary:  # It ended before its model was built.
        return {"name": config["task"]["monitor"]} if "task.monitor" in map(key_of, summary["overrides"]) else None
    feeds_loss = "ends_at_first_limit" not in summary and "Plateau" in config["scheduler"]["_target_"]
    return dict(summary["monitor"]) | ({"plateau_reads_loss": True} if feeds_loss else {})


def add_slicing(summary: Config, config: Any) -> None:
    """Until release 0.3 there was no batch.slicing. A step was sliced whole, or else ran as virtual ranks."""
    if "trainer" in config and "batch" in config and "slicing" not in config["batch"]:
        config["trainer"].pop("virtual_ranks", None)
        config["batch"]["slicing"] = "networks" if summary.get("virtual_ranks") else "step"


def is_layout(key: str, config: Config) -> bool:
    group, _, name = key.partition(".")
    is_listed = key in LAYOUT_KEYS or group in LAYOUT_GROUPS
    return is_listed or name in declared("layout", group, config) or is_template_place(key, config)


def is_template_place(key: str, config: Config) -> bool:
    """lightning-hydra-template's `paths`, and the settings that it derives from them, differ by host and by run."""
    return isinstance(config.get("paths"), dict) and bool(TEMPLATE_PLACES.fullmatch(key))


def declared(kind: str, group: str, config: Config) -> frozenset[str]:
    """The settings that the schema of a group's choice lists under `kind`, such as "layout" or "paths"."""
    node = config.get(group)
    return _declared(kind, group, node.get("_target_") if isinstance(node, dict) and group in GROUPS else None)


@cache
def _declared(kind: str, group: str, target: str | None) -> frozenset[str]:
    # A user's own data has no schema, and its settings mean what those of the same names do in the built-in data.
    found: list[Any] = [one for one in schemas().values() if issubclass(one, DataSchema)] if group == "data" else []
    with suppress(InputError):  # A stored run's plugin may be broken by now.
        found.append(schema_of(target) if target else None)
    return frozenset(name for schema in found for name in getattr(schema, kind, ()))


def key_of(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def experiment_settings(config: Config) -> Config:
    """The settings that can change the result, by dotted key."""
    ignored = set()
    batching = Batching.of(config)
    if (batching.recipe.size, batching.recipe.lr) == (batching.base.size, batching.base.lr):
        ignored.add("scaling.factor")  # It changed nothing, and by default it follows the layout.
    if not config["callbacks"]:
        ignored.update(VALIDATION_TIMES)
    if config["parity"] == "fast":
        ignored.add("trainer.threads")
    return {key: value for key, value in flattened(config).items() if key not in ignored and not is_layout(key, config)}


def fixed_settings(config: Config) -> Config:
    """Those that stay the same for the whole of a run, in the form in which JSON keeps them."""
    settings: Config = json.loads(to_json(experiment_settings(config)))
    return {key: value for key, value in settings.items() if key not in LENGTH}


def changed_settings(fixed: Config, config: Config, summary: Config) -> dict[str, tuple[Any, Any]]:
    """Against `fixed_settings` as they were stored. A plugin may since have declared one of them layout."""
    fixed = {"batch.slicing": "networks", **fixed} if summary.get("virtual_ranks") else fixed
    kept = {key: value for key, value in fixed.items() if not is_layout(key, config)}
    return differences(kept, fixed_settings(config))


def with_own_places(config: Config, own: Config) -> Config:
    """The leader's config, with the places where this host keeps the data."""
    known = own["data"].keys() & config["data"].keys()
    places = {name: own["data"][name] for name in known if is_layout(f"data.{name}", config)}
    places.pop("read_as_release", None)  # It follows from the stored run, which only the leader has.
    data = {**config["data"], **places}
    with suppress(InputError):  # A follower's values have met no schema yet. A wrong one fails as the data is read.
        data = validated_group("data", data)
    return {**config, "data": data}


def differences(ours: Config, theirs: Config) -> dict[str, tuple[Any, Any]]:
    """For flat settings. Where a group's `_target_` differs, its other keys are beside the point and are left out."""
    found = {
        key: (ours.get(key, ADDED.get(key, ABSENT)), theirs.get(key, ADDED.get(key, ABSENT)))
        for key in {**ours, **theirs}
        if ours.get(key, ABSENT) != theirs.get(key, ABSENT)
    }
    replaced = tuple(key.removesuffix("_target_") for key in found if key.endswith("._target_"))
    return {key: pair for key, pair in found.items() if key.endswith("._target_") or not key.startswith(replaced)}
