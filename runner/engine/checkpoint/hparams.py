"""What `save_hyperparameters` adds to a checkpoint, in a form that loads with weights_only=True."""

from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning_fabric.utilities.data import AttributeDict
from lightning_utilities import apply_to_collection
from omegaconf import DictConfig, ListConfig

from runner.config.secrets import concealed, is_in
from runner.engine.checkpoint.archives import OURS, Checkpoint
from runner.engine.checkpoint.files import save
from runner.engine.checkpoint.pickles import packed
from runner.errors import RunError
from runner.files import ours, remove
from runner.progress import warn
from runner.records.folder import BEST

WITH_OBJECTS = "with_objects"
OWNERS = ("", "datamodule_")
FOR_RESUMING = (OURS, "optimizer_states", "lr_schedulers", "callbacks", "loops")


def as_stored(checkpoint: Checkpoint) -> Checkpoint:
    """Convert NumPy scalars and configs to plain data. Configs keep attribute access after `load_from_checkpoint`."""
    states = {key: checkpoint[key] for key in ("callbacks", "lr_schedulers") if key in checkpoint}
    changed: Checkpoint = apply_to_collection(states, np.generic, lambda number: number.item())
    for owner in OWNERS:
        if (key := f"{owner}hyper_parameters") in checkpoint:
            plain = {name: _plain_config(value) for name, value in checkpoint[key].items()}
            # An object that holds a secret is for the caller of load_from_checkpoint to give.
            changed[key] = {name: value for name, value in plain.items() if _is_plain(value) or not is_in(value)}
            if checkpoint.get(f"{owner}hparams_name") != "kwargs" or f"{owner}hparams_type" in checkpoint:
                # They are one argument, a config. Lightning takes any text here to mean this class.
                changed[f"{owner}hparams_type"] = AttributeDict.__name__
    return checkpoint | changed


def split_objects(checkpoint: Checkpoint) -> tuple[Checkpoint, Checkpoint | None]:
    """Return the checkpoint without Python objects, and a copy with them if rebuilding the module needs any.

    Objects among the hyperparameters are left out, since a resume builds them again. Any others are `packed`.
    """
    whole = as_stored(checkpoint)
    keys = whole.keys() & {f"{owner}hyper_parameters" for owner in OWNERS}
    plain = {key: {name: value for name, value in whole[key].items() if _is_plain(value)} for key in keys}
    stored, with_objects = packed(whole | plain)
    if all(len(plain[key]) == len(whole[key]) for key in keys) and set(with_objects) <= set(FOR_RESUMING):
        return stored, None
    return stored, {key: value for key, value in whole.items() if key not in FOR_RESUMING}


def save_beside(with_objects: Checkpoint, checkpoint: Path) -> None:
    """Save the copy that holds Python objects. A resume does not need it, so a pickling error is only a warning."""
    path = checkpoint.parent / WITH_OBJECTS / (BEST if checkpoint.name == BEST else "last.ckpt")
    try:
        save(with_objects, ours(path))
    except RunError:
        raise
    except Exception as error:  # Pickling an object may raise any exception.
        remove([path])
        warn(
            f"An object among the hyperparameters cannot be saved ({error}). "
            "Pass it to load_from_checkpoint yourself, or use runner.load."
        )


def _plain_config(value: Any) -> Any:
    if type(value) in (list, ListConfig):
        return [_plain_config(item) for item in value]
    if not isinstance(value, AttributeDict | DictConfig):
        return concealed(value)
    # The only mapping whose attributes torch restores under weights_only=True.
    config = OrderedDict((name, _plain_config(item)) for name, item in value.items())
    vars(config).update(
        {name: item for name, item in config.items() if type(name) is str and not hasattr(config, name)}
    )
    return config


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, OrderedDict):
        return _is_plain([*value.keys(), *value.values()])
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str, torch.Tensor)
