"""Training and loading from Python. `import runner` imports this, so all that is slow is imported on first use."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

from runner.errors import InputError, RunError, suggest

if TYPE_CHECKING:
    from pathlib import Path

    from torch import nn

    from runner.engine.data import Data
    from runner.launch.spawner import Spawner
    from runner.records.folder import StoredRun

MODEL_ARGUMENTS = ("input_shape", "num_outputs", "configured_task")

# Hydra's state and the import path belong to the whole process.
_turn = threading.RLock()


def run(
    overrides: str | Sequence[str] = (),
    *,
    config_dir: str | os.PathLike[str] | None = None,
    config_name: str | None = None,
) -> dict[str, Any]:
    """Train as `python -m runner OVERRIDES` does, and return the summary, with the run folder under "folder".

    Raises InputError for a wrong config or input, and RunError for a run that fails.
    """
    import json
    import signal

    from hydra.types import RunMode

    from runner.commands.train import prepare, train
    from runner.config.compose import Composer
    from runner.records.console import Console
    from runner.records.files import to_json

    opened: list[Path] = []

    class Noting(Console):
        def opened(self, folder: Path) -> None:
            opened.append(folder)  # A default name gets a number if it is taken.

    items = _overrides(overrides)
    with _turn, _spawner(os.getpid()).following(), own_import_path(), ExitStack() as hydra:
        hydra.enter_context(own_hydra())
        composer = Composer([os.fspath(config_dir)] if config_dir else [], config_name)
        composed, job = prepare(composer, items)
        if composed.hydra.mode == RunMode.MULTIRUN:
            raise InputError("hydra.mode=MULTIRUN is a sweep. Call runner.run in a loop, or use python -m runner -m.")
        _refuse_main(job.config, "")
        if not composed.hydra.callbacks:  # Nothing else reads Hydra's state, and other threads may want theirs.
            hydra.close()
        ended = train(composer, composed, job, Noting())
    folder = str(opened[-1] if opened else job.folder)
    if ended.code == 128 + signal.SIGINT:
        raise KeyboardInterrupt  # A loop that catches RunError must still stop at Ctrl-C.
    if ended.code:
        message = ended.summary.get("error") or f"The run in {folder} ended with exit status {ended.code}."
        raise (InputError if ended.code == 2 else RunError)(message)
    return {**json.loads(to_json(ended.summary)), "folder": folder}


def load(folder: str | os.PathLike[str], weights: Literal["final", "best"] = "final") -> nn.Module:
    """A run's trained model, on the CPU and in evaluation mode. This imports the code that its config names."""
    from runner.records.folder import StoredRun

    stored = StoredRun(os.fspath(folder), os.fspath(folder))
    path = _weights_file(stored, weights)

    from runner.engine.digests import fingerprint
    from runner.engine.origin import read_weights

    state = read_weights(str(path))
    if weights == "final" and fingerprint(state) != stored.summary["fingerprint"]:
        raise InputError(
            f"{path} has the fingerprint {fingerprint(state)}, and the run ended with {stored.summary['fingerprint']}."
            "\nPut the run's own file back."
        )
    with _turn, own_import_path(), _own_randomness():
        model = _untrained(stored)
        if stored.config["trainer"]["precision"] == 64:
            model.double()
        try:
            model.cpu().load_state_dict(state)
        except RuntimeError as error:
            raise InputError(
                f"The weights in {path} no longer fit {stored.config['model']['_target_']}: {error}\n"
                "Use the code that the run was trained with."
            ) from error
    return model.eval()


@contextmanager
def own_hydra() -> Iterator[None]:
    """Set the caller's Hydra aside for the block."""
    import logging

    from hydra.core.global_hydra import GlobalHydra
    from hydra.core.hydra_config import HydraConfig
    from hydra.core.singleton import Singleton
    from hydra.core.utils import JobRuntime
    from hydra.version import VersionBase
    from omegaconf.basecontainer import BaseContainer

    instances, logger = Singleton._instances, logging.getLogger("hydra.utils")
    theirs = {kind: instances.pop(kind, None) for kind in (GlobalHydra, HydraConfig, JobRuntime, VersionBase)}
    resolvers, disabled = dict(BaseContainer._resolvers), logger.disabled
    try:
        yield
    finally:
        for kind, instance in theirs.items():
            instances.pop(kind, None)
            if instance is not None:
                instances[kind] = instance
        BaseContainer._resolvers.update(resolvers)
        logger.disabled = disabled


@contextmanager
def own_import_path() -> Iterator[None]:
    """Take back the entries that we add, or this working folder's modules would hide those of the next."""
    before = list(sys.path)
    try:
        yield
    finally:
        sys.path[:] = [entry for entry in sys.path if entry in before]


@cache
def _spawner(pid: int) -> Spawner:
    """By process, since a forked copy of the caller must neither use its parent's zygote nor end it."""
    from runner.launch.spawner import Spawner

    spawner = Spawner()
    atexit.register(lambda: spawner.close() if os.getpid() == pid else None)
    return spawner


def _overrides(overrides: str | Sequence[str]) -> list[str]:
    import shlex

    try:
        items = shlex.split(overrides) if isinstance(overrides, str) else overrides
    except ValueError as error:
        raise InputError(f"{overrides!r} cannot be split as a shell would: {error}. Pass a list.") from error
    if not isinstance(items, Sequence) or not all(isinstance(item, str) for item in items):
        raise InputError(f"{overrides!r} are no overrides. Pass strings, as in ['seed=1', 'model=cnn'].")
    for item in items:
        if item.startswith("-") or item.isalpha():
            raise InputError(
                f"runner.run takes key=value overrides for one run, and {item} is none.\n"
                "For sweeps, flags and other commands, use python -m runner."
            )
    return list(items)


def _refuse_main(node: Any, key: str) -> None:
    if isinstance(node, dict) and str(node.get("_target_")).startswith("__main__."):
        raise InputError(
            f"{key}_target_={node['_target_']} lies in the calling script or notebook, which the training processes "
            "cannot import.\nMove it to a file such as parts.py in the working folder, and set "
            f"{key}_target_=parts.{node['_target_'].removeprefix('__main__.')}."
        )
    for name, value in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        _refuse_main(value, f"{key}{name}.")


def _weights_file(stored: StoredRun, which: str) -> Path:
    from runner.records.folder import BEST, CHECKPOINTS, WEIGHTS

    files = {"final": stored.path / WEIGHTS, "best": stored.path / CHECKPOINTS / BEST}
    if which not in files:
        raise InputError(f"weights={which!r} is not a choice. {suggest(str(which), files)}")
    if which == "final" and (status := stored.summary["status"]) != "finished":
        raise InputError(f"{stored.shown} has no final weights: it is {status}. Resume it first.")
    if not files[which].is_file():
        if which == "best" and not stored.summary.get("best"):
            raise InputError(f"{stored.shown} has no validation score to pick the best weights by. Load the final.")
        raise InputError(f"{stored.shown} has no {which} weights: {files[which]} is missing. Put it back.")
    return files[which]


@contextmanager
def _own_randomness() -> Iterator[None]:
    import random

    import numpy as np
    import torch

    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _untrained(stored: StoredRun) -> nn.Module:
    """Seeded as in the run, so that values outside the state_dict come out the same too."""
    from runner.config.build import build, locate, parameters
    from runner.engine.randomness import seed_all

    node, home = stored.config["model"], stored.summary["working_folder"]
    home = home if os.path.isdir(home) else os.getcwd()
    sys.path[:0] = [home] * (home not in sys.path)
    sys.path.append(os.getcwd())
    with chdir(home):
        arguments = dict(stored.summary.get("model_arguments") or {})
        if arguments.get("input_shape") is not None:
            arguments["input_shape"] = tuple(arguments["input_shape"])
        wanted = parameters(locate("model", node)).keys() & set(MODEL_ARGUMENTS)
        if missing := {name for name in wanted if node.get(name) is None and name not in arguments}:
            arguments |= _rebuilt_arguments(stored.config, missing)
        seed_all(stored.config["seed"])
        return build("model", node, **arguments)


def _rebuilt_arguments(config: dict[str, Any], names: set[str]) -> dict[str, Any]:
    from runner.config.build import build
    from runner.engine.randomness import seed_all

    data = rebuilt_data(config)
    arguments: dict[str, Any] = {"input_shape": data.input_shape} if "input_shape" in names else {}
    if names - {"input_shape"}:  # A LightningModule's rows may suit no task.
        seed_all(config["seed"])
        task = build("task", config["task"], data=data)
        arguments |= {"num_outputs": task.num_outputs, "configured_task": task}
    return arguments


def rebuilt_data(config: dict[str, Any]) -> Data:
    """The data as a training process builds it."""
    from runner.engine.data import Data
    from runner.engine.randomness import seed_all
    from runner.engine.sources import datasets

    seed_all(config["seed"])
    return Data(datasets(config, task_is_chosen=True))
