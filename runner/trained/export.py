"""Writing a run's weights as the files that its model's own ecosystem loads."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from runner.config.build import locate
from runner.contracts import Config, Export
from runner.errors import InputError
from runner.records.checks.provenance import edited
from runner.records.folder import ENCODING, StoredRun
from runner.resume.edits import edits
from runner.text import first_few
from runner.trained.rebuild import checked_weights, in_working_folder, trained_model

TENSORS = "model.safetensors"
OTHER_STATE = "other_state.pt"
UNITS = ("mean", "scale")


def export(stored: StoredRun, weights: Path, folder: Path, merge: bool, warn: Callable[[str], None]) -> str:
    """Fill the empty `folder`, and return a description of its contents."""
    encoding = _encoding(stored)
    target = encoding.get("target")
    units = {key: target[key] for key in UNITS} if isinstance(target, dict) and set(UNITS) <= target.keys() else {}
    task = stored.summary.get("choices", {}).get("task")
    asked = Export(folder, merge, stored.summary.get("class_names"), encoding, task, units)
    written = _write(stored, weights, asked, warn)
    if units:
        warn(
            "Warning: the model's output is standardised. For the target's own units, "
            f"multiply it by {units['scale']!r} and add {units['mean']!r}."
        )
    return written


def _write(stored: StoredRun, weights: Path, asked: Export, warn: Callable[[str], None]) -> str:
    if _exports_itself(stored, warn):
        if (changes := edits(stored)) is not None:  # An edited model.lora.alpha would fit the weights, and be wrong.
            raise InputError(edited(stored.shown, changes))
        model: Any = trained_model(stored, weights)
        return str(model.save_for_export(asked))
    if asked.merge:
        raise InputError(f"{stored.shown} trained no adapter, so there is nothing to merge. Leave out --merge.")
    state = checked_weights(stored, weights)
    # Copies, since safetensors refuses tied weights, and load_state_dict wants each of their names.
    tensors = {name: one.clone(memory_format=torch.contiguous_format) for name, one in state.items() if _is_dense(one)}
    save_file(tensors, asked.folder / TENSORS, metadata={"format": "pt"})
    if others := {name: value for name, value in state.items() if name not in tensors}:
        torch.save(others, asked.folder / OTHER_STATE)
        warn(f"Warning: safetensors cannot hold {first_few(list(others))}, so {OTHER_STATE} does.")
    return "safetensors"


def _exports_itself(stored: StoredRun, warn: Callable[[str], None]) -> bool:
    try:
        with in_working_folder(stored):
            return hasattr(locate("model", stored.config["model"]), "save_for_export")
    except InputError as error:  # The weights are whole without their code.
        warn(f"Warning: {str(error).splitlines()[0]}\nIts weights are exported as they are.")
        return False


def _is_dense(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return False
    return value.layout == torch.strided and not value.is_quantized and value.dtype != torch.complex128


def _encoding(stored: StoredRun) -> Config:
    path = stored.path / ENCODING
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}. Restore it.") from error
