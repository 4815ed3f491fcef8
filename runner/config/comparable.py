"""An experiment in resolved values, so that two ways of writing the same one compare as equal.

Nothing is built from the config: a stored run may name plugins that are gone, and reading it must run no code.
"""

import hashlib
import json
import re

from runner.config.batching import with_defaults
from runner.config.identity import VALIDATION_TIMES, flattened, is_layout, is_template_place
from runner.contracts import Config

# The same experiment can give other bits under these, which is how a comparison explains a difference.
ARITHMETIC_KEYS = ("parity", "trainer.threads", "trainer.compile")
BASE_HASH = "model (hash)"
REPEATS = {"seeds": "seed", "folds": "data.fold"}
RESOLVED_AWAY = ("scaling._target_", "scaling.factor", "sharding.", "trainer.max_epochs")
# Only through a callback can these reach the weights.
OBSERVING = ("task.metrics.", "task.monitor", "batch.eval_rows", "debug.eval_slices", *VALIDATION_TIMES)


def names_a_setting(key: str) -> bool:
    """Not so a key by which a setting's runs differ, or one that says where a run is recorded."""
    return key not in REPEATS.values() and not re.match(r"(hydra|logger|resume)\b|resume_", key)


def resolved_experiment(config: Config, summary: Config) -> Config:
    """By dotted key. The batch and the learning rate are those after scaling, and the data is known by its hashes."""
    exact = with_defaults({**config, "parity": "exact"})
    ignored = (*ARITHMETIC_KEYS, *RESOLVED_AWAY, *(() if config["callbacks"] else OBSERVING))
    settings = {
        key: value for key, value in flattened(exact).items() if not (is_layout(key, config) or key.startswith(ignored))
    }
    size, slices, lr = summary["global_batch"], summary["slices"], summary["lr"]
    if config["batch"]["slices"] is None:
        # Under parity=fast the slices follow the layout unless set, so count those that parity=exact would take.
        slices = exact["batch"]["slices"] * max(1, size // config["batch"]["size"])
    # A warm-up leads from the written rate to the scaled one, so it does nothing if they are equal.
    warmup_steps = 0 if lr == config["optimizer"]["lr"] else config["scaling"].get("warmup_steps", 0)
    settings |= {"batch.size": size, "batch.slices": slices, "optimizer.lr": float(lr)}
    settings["scaling.warmup_steps"] = warmup_steps
    for key in ("batch.slicing", "batch.collate"):
        if settings.get(key) == "auto":  # The run ended before it chose.
            del settings[key]
    settings["sharding"] = summary.get("plan")
    settings["trainer.max_steps"] = summary.get("total_steps")
    if summary.get("virtual_ranks"):  # Such a stored run keeps its hash.
        settings.pop("batch.slicing", None)
        settings["trainer.virtual_ranks"] = True
    settings["init_from"] = summary.get("init_fingerprint")
    if base := summary.get("base_model"):
        settings[BASE_HASH] = base["hash"]
    settings |= {f"${name} (hash)": checksum for name, checksum in summary.get("variables", {}).items()}
    return settings | {f"data.{name} (hash)": split["hash"] for name, split in summary.get("data", {}).items()}


def experiment_hash(config: Config, summary: Config, as_released: bool = False) -> str:
    settings = resolved_experiment(config, summary)
    settings.pop(BASE_HASH, None)  # Release 0.1 recorded none, and its runs keep their hashes.
    if as_released:  # Release 0.1 counted these as part of the experiment.
        settings |= {key: value for key, value in flattened(config).items() if is_template_place(key, config)}
    text = json.dumps(settings, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]
