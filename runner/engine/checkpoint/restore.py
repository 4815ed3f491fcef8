"""What a run starts from: its newest whole checkpoint, the weights of `init_from`, or the seed. The leader reads it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor, nn

from runner.contracts import Config
from runner.engine.checkpoint.archives import OURS, Checkpoint, Damaged
from runner.engine.checkpoint.files import load
from runner.engine.checkpoint.pickles import unpacked
from runner.engine.checkpoint.shard_files import read_all
from runner.engine.device.digests import fingerprint
from runner.errors import InputError
from runner.records.checks.provenance import of_another_run
from runner.records.folder import BEST, CHECKPOINTS, WEIGHTS, step_checkpoints
from runner.records.remote.fetching import fetched_weights
from runner.runtime.process import Process
from runner.text import url_of

MAX_MISFITS_SHOWN = 12


@dataclass
class Origin:
    checkpoint: Checkpoint | None = None
    step: int = 0
    weights: dict[str, Tensor] | None = None
    """The fingerprint of these is the experiment's, as its data's hash is."""
    best: Config | None = None
    """That of best.ckpt. A crashed attempt may have saved it after its last checkpoint, and we may never pass there."""
    found: dict[str, Config] = field(default_factory=dict)
    """What each of the two files says of the run that saved it, by path."""

    @property
    def facts(self) -> dict[str, Any]:
        first_weights = fingerprint(self.weights) if self.weights else None
        return {"first_step": self.step, "init_fingerprint": first_weights, "checkpoints": self.found}


def find(process: Process, init_from: str | None, model: nn.Module, mapped: bool = False) -> Origin:
    """Find what the run starts from. A `mapped` checkpoint is read later, one tensor at a time."""
    origin = Origin()
    if process.assignment.folder is None:
        return origin
    folder = Path(process.assignment.folder)
    _find_best(origin, folder / CHECKPOINTS / BEST, process)
    for path in reversed(step_checkpoints(folder)):
        try:
            origin.checkpoint = checkpoint = _read_checkpoint(path, mapped)
        except Damaged as error:
            process.note(f"The checkpoint {path} is damaged: {error}. Falling back to the one before it, or to step 0.")
        else:
            origin.step = step_of(checkpoint)
            origin.found[str(path)] = {"run": checkpoint[OURS].get("run"), "step": origin.step}
            return origin
    if init_from:
        origin.weights = _fitting(read_weights(init_from, process.assignment.mode.run_id), model, init_from)
    return origin


def step_of(checkpoint: Checkpoint) -> int:
    """The checkpoint's step. Under manual optimization it counts batches, while global_step counts optimizer steps."""
    return int(checkpoint[OURS].get("step", checkpoint["global_step"]))


def _find_best(origin: Origin, path: Path, process: Process) -> None:
    if not path.exists():
        return
    try:
        ours = _read_checkpoint(path, mapped=True)[OURS]
    except Damaged as error:
        process.note(
            f"The checkpoint {path} is damaged: {error}. The best weights so far are lost, unless you restore it. "
            "A better score will replace it."
        )
    else:
        origin.best, origin.found[str(path)] = ours["best"], {"run": ours.get("run")}


def _read_checkpoint(path: Path, mapped: bool = False) -> Checkpoint:
    loaded = load(path, mapped)
    if not isinstance(loaded, dict) or OURS not in loaded:
        raise InputError(of_another_run(path, "no run has saved it as a checkpoint"))
    return loaded


def read_weights(init_from: str, run_id: str | None = None) -> Mapping[str, Any]:
    """Read the weights that `init_from` names. With a `run_id`, a checkpoint of another run is refused."""
    path = fetched_weights(init_from, "init_from", WEIGHTS)
    if path.is_dir():
        if not (path / WEIGHTS).exists():
            raise InputError(
                f"init_from={init_from} has no {WEIGHTS}, so it is not a finished run.\n"
                "Name a finished run's folder, or a file such as one of its checkpoints."
            )
        path /= WEIGHTS
    remedy = "Name a run folder or a saved state_dict."
    if not (path.is_file() and os.access(path, os.R_OK)):
        raise InputError(
            f"{url_of(path) or path} cannot be read as weights: there is no such file that you may read.\n{remedy}"
        )
    try:
        loaded = load(path, mapped=path.suffix == ".ckpt", checked=False)  # Its optimizer's state stays on disk.
    except Damaged as error:
        fault = f"{error}.\n{remedy} If it was one, it is damaged: restore an undamaged copy."
        raise InputError(f"{path} cannot be read as weights: {fault}") from error
    if isinstance(loaded, Mapping) and isinstance(loaded.get("state_dict"), Mapping):
        if run_id and (run := loaded.get(OURS, {}).get("run")) and not run_id.startswith(run["id"]):
            raise InputError(of_another_run(path, f"the run {run['id']} saved it, and this is {run_id}"))
        prefix = loaded[OURS]["model_prefix"] if OURS in loaded else ""
        loaded = {
            name.removeprefix(prefix): value for name, value in loaded["state_dict"].items() if name.startswith(prefix)
        }
    if not isinstance(loaded, Mapping):
        raise InputError(f"{path} holds a {type(loaded).__name__}. Save the model's state_dict there.")

    def refuse(_: bytes) -> NoReturn:
        raise InputError(f"The state_dict in {path} holds objects, and loading those could run code.\n{remedy}")

    return read_all(unpacked(loaded, refuse))


def state_dict_mismatches(saved: Mapping[str, Any], model: nn.Module, prefix: str = "") -> str:
    """An indented line for each tensor that does not fit, with its name after `prefix`."""
    # A model may leave a frozen parameter out of its state_dict, and still take it from one.
    ours = {name: one for name, one in model.named_parameters(remove_duplicate=False) if name in saved}
    ours |= model.state_dict()
    found = [f"{name} is missing there" for name in ours if name not in saved]
    found += [f"{name} is not in this model" for name in saved if name not in ours]
    found += [
        f"{name} has the shape {tuple(getattr(saved[name], 'shape', ()))} there, and {tuple(value.shape)} here"
        for name, value in ours.items()
        if name in saved and isinstance(value, Tensor) and getattr(saved[name], "shape", None) != value.shape
    ]
    if (more := len(found) - MAX_MISFITS_SHOWN) > 0:
        found[MAX_MISFITS_SHOWN:] = [f"and {more} more"]
    return "".join(f"  {line.removeprefix(prefix)}\n" for line in found)


def _fitting(saved: Mapping[str, Any], model: nn.Module, source: str) -> dict[str, Tensor]:
    if listed := state_dict_mismatches(saved, model):
        raise InputError(
            f"The weights in {source} do not fit the model:\n{listed}"
            "Use the model settings that they were trained with."
        )
    return dict(saved)
