"""`runner.run` and `runner.load`. `import runner` imports this module, so slow imports are inside the functions."""

from __future__ import annotations

import atexit
import json
import os
import shlex
import signal
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

from runner.errors import InputError, error_for
from runner.text import url_of

if TYPE_CHECKING:
    from torch import nn

    from runner.launch.local.spawner import Spawner


def run(
    overrides: str | Sequence[str] = (),
    *,
    config_dir: str | os.PathLike[str] | None = None,
    config_name: str | None = None,
) -> dict[str, Any]:
    """Train as `python -m runner OVERRIDES` does, and return the summary, with the run folder under "folder".

    Raises InputError for a wrong config or input, and RunError for a run that fails.
    """
    from hydra.types import RunMode

    from runner.commands.train import prepare, train
    from runner.config.composition.compose import Composer
    from runner.files import to_json
    from runner.launch.dry_run import ask_loader
    from runner.records.terminal.console import Console
    from runner.records.terminal.streams import quiet_loggers
    from runner.trained.isolation import api_lock, own_hydra, own_import_path

    items, console = _overrides(overrides), Console()
    with api_lock, _spawner(os.getpid()).following(), own_import_path(), quiet_loggers(), ExitStack() as hydra:
        hydra.enter_context(own_hydra())
        composer = Composer([os.fspath(config_dir)] if config_dir else [], config_name, ask_loader)
        composed, job = prepare(composer, items)
        if composed.hydra.mode == RunMode.MULTIRUN:
            raise InputError("hydra.mode=MULTIRUN is a sweep. Call runner.run in a loop, or use lockstep -m.")
        _refuse_main(job.config)
        if not composed.hydra.callbacks:  # Nothing else reads Hydra's state, and other threads may want theirs.
            hydra.close()
        ended = train(composer, composed, job, console)
    folder = url_of(path := console.run_folder or job.folder) or str(path)
    if ended.code == 128 + signal.SIGINT:
        raise KeyboardInterrupt  # A loop that catches RunError must still stop at Ctrl-C.
    if ended.code:
        message = ended.summary.get("error") or f"The run in {folder} ended with exit status {ended.code}."
        raise error_for(ended.code, message)
    return {**json.loads(to_json(ended.summary)), "folder": folder}


def load(folder: str | os.PathLike[str], weights: Literal["final", "best"] = "final") -> nn.Module:
    """A run's trained model, on the CPU and in evaluation mode. This imports the code that its config names."""
    from runner.records.remote.fetching import stored_run
    from runner.records.weights import weights_file
    from runner.trained.isolation import api_lock

    stored = stored_run(os.fspath(folder), os.fspath(folder))
    path = weights_file(stored, weights, ("final", "best"), option="weights=")

    # Only now, so that a wrong folder is refused without waiting for torch.
    from runner.trained.rebuild import trained_model

    with api_lock:
        return trained_model(stored, path)


@cache
def _spawner(pid: int) -> Spawner:
    """By process, since a forked copy of the caller must neither use its parent's zygote nor end it."""
    from runner.launch.local.spawner import Spawner

    spawner = Spawner()
    atexit.register(lambda: spawner.close() if os.getpid() == pid else None)
    return spawner


def _overrides(overrides: str | Sequence[str]) -> list[str]:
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
                "For sweeps, flags and other commands, use the lockstep command."
            )
    return list(items)


def _refuse_main(node: object, prefix: str = "") -> None:
    """Look through a config for a `_target_` in `__main__`. `prefix` is the node's dotted key, with its last dot."""
    if isinstance(node, list):
        node = dict(enumerate(node))
    if not isinstance(node, dict):
        return
    if (target := str(node.get("_target_"))).startswith("__main__."):
        raise InputError(
            f"{prefix}_target_={target} lies in the calling script or notebook, which the training processes "
            "cannot import.\nMove it to a file such as parts.py in the working folder, and set "
            f"{prefix}_target_=parts.{target.removeprefix('__main__.')}."
        )
    for name, child in node.items():
        _refuse_main(child, f"{prefix}{name}.")
