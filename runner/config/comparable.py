"""An experiment in resolved values, so that two ways of writing the same one compare as equal."""

import hashlib
import json

from runner.config.arithmetic import Arithmetic, with_defaults
from runner.config.identity import experiment_settings
from runner.contracts import Config

# The same experiment can give other bits under these, which is how a comparison explains a difference.
ARITHMETIC_KEYS = ("parity", "trainer.threads", "trainer.compile")
RESOLVED_AWAY = ("scaling.", "sharding.", "trainer.max_epochs", "trainer.max_steps", "init_from")
# Only through a callback can these reach the weights.
OBSERVING = ("task.metrics.", "task.monitor", "batch.eval_rows", "debug.eval_slices")


def resolved_experiment(config: Config, summary: Config) -> Config:
    """By dotted key. The batch and the rate are those after scaling, and the data is known by its hashes."""
    # Under parity=fast the slices follow the layout unless set, so count those that parity=exact would take.
    exact = with_defaults({**config, "parity": "exact"})
    recipe = Arithmetic.of(exact).recipe
    ignored = (*ARITHMETIC_KEYS, *RESOLVED_AWAY, *(() if config["callbacks"] else OBSERVING))
    settings = {key: value for key, value in experiment_settings(exact).items() if not key.startswith(ignored)}
    settings |= {"batch.size": recipe.size, "batch.slices": recipe.slices, "optimizer.lr": float(recipe.lr)}
    settings["scaling.warmup_steps"] = recipe.warmup_steps
    settings["sharding"] = summary.get("plan")
    settings["trainer.max_steps"] = summary.get("total_steps")
    settings["init_from"] = summary.get("init_fingerprint")
    return settings | {f"data.{name} (hash)": split["hash"] for name, split in summary.get("data", {}).items()}


def experiment_hash(config: Config, summary: Config) -> str:
    text = json.dumps(resolved_experiment(config, summary), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]
