"""The identity of an experiment: which settings decide the result, and how two configs differ in them.

Every other setting is layout, which says only where and how a run is computed. There are two views of an experiment:

`experiment_settings` gives the settings as written. Resuming, rerunning and joining a cluster compare these.

`resolved_experiment` gives the values that a run ended up using, so that two ways of writing one experiment are equal.
`compare` and the experiment hash use it. It builds nothing, since a stored run's plugins may be gone.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from runner.config.batching import Batching, with_defaults
from runner.config.schema import DataSchema
from runner.config.secrets import with_spelling_of
from runner.config.validate import GROUPS, schema_of, schemas, validated_group
from runner.contracts import Config
from runner.errors import InputError
from runner.files import to_json
from runner.migrations.runs import keep_earlier_hash, upgraded_settings
from runner.migrations.settings import ADDED, counts_as_absent
from runner.text import shown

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

Changes = dict[str, tuple[Any, Any]]
"""The old and the new value of each setting that differs, by dotted key."""
# These can change the bits of one experiment, so a comparison reports them as causes of a difference.
ARITHMETIC_KEYS = ("parity", "trainer.threads", "trainer.compile")
BASE_HASH = "model (hash)"
REPEATS = {"seeds": "seed", "folds": "data.fold"}
RESOLVED_AWAY = ("scaling._target_", "scaling.factor", "trainer.max_epochs")
# These can affect the weights only through a callback.
EVALUATION_KEYS = ("task.metrics.", "task.monitor", "batch.eval_rows", "debug.eval_slices", *VALIDATION_TIMES)


def leaves(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each value in nested dicts, with its dotted key. `key` is that of `node` itself."""
    if isinstance(node, dict):
        for name, value in node.items():
            yield from leaves(value, f"{key}.{name}" if key else str(name))
    else:
        yield key, node


def flattened(config: Config) -> Config:
    """The config by dotted key, without added settings that are left at their earlier behaviour."""
    settings = dict(leaves(config))
    return {key: value for key, value in settings.items() if not counts_as_absent(key, settings)}


def is_layout(key: str, config: Config) -> bool:
    group, _, name = key.partition(".")
    is_listed = key in LAYOUT_KEYS or group in LAYOUT_GROUPS
    return is_listed or name in declared("layout", group, config) or is_template_place(key, config)


def is_template_place(key: str, config: Config) -> bool:
    """Whether a key is one of lightning-hydra-template's `paths` or derives from them. Those vary by host."""
    return isinstance(config.get("paths"), dict) and bool(TEMPLATE_PLACES.fullmatch(key))


def declared(kind: str, group: str, config: Config) -> frozenset[str]:
    """The settings that the schema of a group's choice lists under `kind`, such as "layout" or "paths"."""
    node = config.get(group)
    return _declared(kind, group, node.get("_target_") if isinstance(node, dict) and group in GROUPS else None)


@cache
def _declared(kind: str, group: str, target: str | None) -> frozenset[str]:
    # A user's own data has no schema, so its settings are classed like built-in settings of the same name.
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
    """The experiment settings that cannot change during a run (all but its length), as JSON would store them."""
    settings: Config = json.loads(to_json(experiment_settings(config)))
    return {key: value for key, value in settings.items() if key not in LENGTH}


def experiment_changes(earlier: Config, config: Config) -> Changes:
    """How `config` differs from `earlier` as an experiment. A variable's reference and its text count as equal."""
    return differences(experiment_settings(earlier), experiment_settings(with_spelling_of(earlier, config)))


def changed_settings(fixed: Config, config: Config, summary: Config) -> Changes:
    """How `config` differs from stored `fixed_settings`. Keys that have since become layout are ignored."""
    kept = {key: value for key, value in upgraded_settings(fixed, summary).items() if not is_layout(key, config)}
    return differences(kept, fixed_settings(config))


def with_own_places(config: Config, own: Config) -> Config:
    """The leader's config, with the data paths of this host's config `own`."""
    known = own["data"].keys() & config["data"].keys()
    places = {name: own["data"][name] for name in known if is_layout(f"data.{name}", config)}
    places.pop("read_as_release", None)  # It follows from the stored run, which only the leader has.
    data = {**config["data"], **places}
    with suppress(InputError):  # A follower's values are not validated yet. A wrong one fails when the data is read.
        data = validated_group("data", data)
    return {**config, "data": data}


def differences(ours: Config, theirs: Config) -> Changes:
    """Compare two flattened configs. If a group's `_target_` differs, its other keys are left out."""
    found = {
        key: (ours.get(key, ADDED.get(key, ABSENT)), theirs.get(key, ADDED.get(key, ABSENT)))
        for key in {**ours, **theirs}
        if ours.get(key, ABSENT) != theirs.get(key, ABSENT)
    }
    replaced = tuple(key.removesuffix("_target_") for key in found if key.endswith("._target_"))
    return {key: pair for key, pair in found.items() if key.endswith("._target_") or not key.startswith(replaced)}


def change_lines(changes: Changes, verb: str = "is") -> list[str]:
    """One phrase for each change, such as "seed was 0, and is 1"."""
    return [f"{key} was {shown(old)}, and {verb} {shown(new)}" for key, (old, new) in changes.items()]


def is_setting_key(key: str) -> bool:
    """Whether a key distinguishes a sweep's settings. The seed, the fold and keys about logging or resuming do not."""
    return key not in REPEATS.values() and not re.match(r"(hydra|logger|resume)\b|resume_", key)


def resolved_experiment(config: Config, summary: Config) -> Config:
    """The experiment by dotted key, with the batch and learning rate after scaling, and hashes for the data."""
    exact = with_defaults({**config, "parity": "exact"})
    ignored = (*ARITHMETIC_KEYS, *RESOLVED_AWAY, *(() if config["callbacks"] else EVALUATION_KEYS))
    if config["sharding"]["_target_"].startswith("runner.plugins."):
        ignored += ("sharding.",)  # A built-in plan's name stands for its settings. A plugin's may omit them.
    settings = {
        key: value for key, value in flattened(exact).items() if not (is_layout(key, config) or key.startswith(ignored))
    }
    size, slices, lr = summary["global_batch"], summary["slices"], summary["lr"]
    if config["batch"]["slices"] is None:
        # Under parity=fast the slices follow the layout unless set, so count those that parity=exact would take.
        slices = exact["batch"]["slices"] * max(1, size // config["batch"]["size"])
    # A warm-up goes from the configured learning rate to the scaled one, so it does nothing if they are equal.
    warmup_steps = 0 if lr == config["optimizer"]["lr"] else config["scaling"].get("warmup_steps", 0)
    settings |= {"batch.size": size, "batch.slices": slices, "optimizer.lr": float(lr)}
    settings["scaling.warmup_steps"] = warmup_steps
    for key in ("batch.slicing", "batch.collate"):
        if settings.get(key) == "auto":  # The run ended before it chose.
            del settings[key]
    settings["sharding"] = summary.get("plan")
    settings["trainer.max_steps"] = summary.get("total_steps")
    keep_earlier_hash(settings, summary)
    settings["init_from"] = summary.get("init_fingerprint")
    if base := summary.get("base_model"):
        settings[BASE_HASH] = base["hash"]
    settings |= {f"${name} (hash)": checksum for name, checksum in summary.get("variables", {}).items()}
    return settings | {f"data.{name} (hash)": split["hash"] for name, split in summary.get("data", {}).items()}


def experiment_hash(config: Config, summary: Config, as_first_release: bool = False) -> str:
    # Stored hashes cover neither a base model nor a sharding plugin's settings, and runs keep their hashes.
    resolved = resolved_experiment(config, summary).items()
    settings = {key: value for key, value in resolved if not key.startswith((BASE_HASH, "sharding."))}
    if as_first_release:  # Release 0.1 counted these as part of the experiment.
        settings |= {key: value for key, value in flattened(config).items() if is_template_place(key, config)}
    text = json.dumps(settings, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]
