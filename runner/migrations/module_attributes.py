"""Attributes of a module that earlier releases saved in a checkpoint in another form."""

from collections.abc import Callable, Mapping
from typing import Any

import torch


def restore_format_1(module: torch.nn.Module, captured: Mapping[str, Any], device: torch.device) -> None:
    """Format 1 lists what hooks changed as (submodule, attribute, value)."""
    for owner, name, value in captured.get("attributes", ()):
        layer: Any = module.get_submodule(owner)
        holder = layer.hparams if name.startswith("hparams.") else vars(layer)
        holder[name.removeprefix("hparams.")] = value.to(device) if isinstance(value, torch.Tensor) else value


def restore_kept_schedulers(ours: Mapping[str, Any], schedulers: Callable[[], Mapping[str, Any]]) -> None:
    """Runs with virtual ranks saved the schedulers that a module keeps in its attributes, by their paths."""
    for path, state in ours.get("kept_schedulers", {}).items():
        schedulers()[path].load_state_dict(state)
