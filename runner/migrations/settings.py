"""Settings that were added after the first release, and that a stored config may therefore lack."""

from copy import deepcopy
from functools import cache
from importlib.resources import files

import yaml

from runner.contracts import Config

# Each added setting, with the value that reproduces the behaviour from before it existed. At that value the setting
# counts as absent, so adding it changes neither a stored run's identity nor how the run resumes.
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


def counts_as_absent(key: str, settings: Config) -> bool:
    """Whether a key of these flattened settings is an added one that is left at its earlier behaviour."""
    if key not in ADDED or settings[key] != ADDED[key]:
        return False
    # A user's own model or data may always have had a setting of the same name.
    group = key.partition(".")[0]
    return group not in ("model", "data") or str(settings.get(f"{group}._target_")).startswith("runner.")


def earlier_defaults(prefix: str, defaults: Config) -> Config:
    """Today's `defaults` of the node at `prefix`, with each added setting put back to its earlier behaviour."""
    return {
        key: earlier_defaults(f"{prefix}{key}.", one) if isinstance(one, dict) else ADDED.get(f"{prefix}{key}", one)
        for key, one in defaults.items()
    }


def with_missing_settings(config: Config) -> Config:
    """`config`, with every top-level, `batch`, `trainer` and `debug` setting that it lacks."""
    defaults = deepcopy(earlier_defaults("", primary_defaults()))
    added = {key: value for key, value in defaults.items() if key not in config}
    for key in ("batch", "trainer", "debug"):
        if isinstance(config.get(key), dict):
            added[key] = defaults[key] | config[key]
    return config | added


@cache
def primary_defaults() -> Config:
    """The settings in conf/lockstep.yaml. The result is shared, so do not change it."""
    content = yaml.safe_load((files("runner.conf") / "lockstep.yaml").read_bytes())
    return {key: value for key, value in content.items() if key not in ("defaults", "hydra")}
