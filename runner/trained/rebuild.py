"""Building a run's model and data in the calling process, as a training process built them."""

import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from torch import nn

from runner.config.build import build, locate, parameters
from runner.contracts import Config
from runner.engine.assembly.models import described_base
from runner.engine.assembly.sources import datasets
from runner.engine.checkpoint.restore import read_weights
from runner.engine.checkpoint.source_files import found_again
from runner.engine.data.splits import Data
from runner.engine.device.digests import fingerprint
from runner.engine.device.randomness import own_randomness, seed_all
from runner.errors import InputError
from runner.records.checks.facts import base_difference, changed_files, listed, pinned
from runner.records.folder import WEIGHTS, StoredRun
from runner.resume.changes import migrated_data
from runner.trained.isolation import own_import_path, without_hub_kernels

MODEL_ARGUMENTS = {"input_shape", "num_outputs", "configured_task"}


def checked_weights(stored: StoredRun, weights: Path) -> Mapping[str, Any]:
    """Read the state_dict from a file of this run, and refuse it if it belongs to another run."""
    state = read_weights(str(weights), stored.summary["id"])
    if weights.name == WEIGHTS and (found := fingerprint(state)) != stored.summary["fingerprint"]:
        raise InputError(
            f"{weights} has the fingerprint {found}, and the run ended with {stored.summary['fingerprint']}.\n"
            "Restore the run's own file."
        )
    return state


def trained_model(stored: StoredRun, weights: Path) -> nn.Module:
    """The model on the CPU, in evaluation mode. The caller's import path and random state are left unchanged."""
    state = checked_weights(stored, weights)
    with in_working_folder(stored), own_randomness(), without_hub_kernels():
        arguments = _model_arguments(stored)
        seed_all(stored.config["seed"])  # As in the run, so that values outside the state_dict come out the same too.
        model = build("model", pinned(stored.config["model"], stored.summary), **arguments)
        _warn_of_changed_code(stored.summary.get("sources", {}))
        if stored.config["trainer"]["precision"] == 64:
            model.double()
        elif stored.config["trainer"]["precision"] == "bf16-true":
            model.bfloat16()
        try:
            model.cpu().load_state_dict(state)
        except RuntimeError as error:
            raise InputError(
                f"The weights in {weights} no longer fit {stored.config['model']['_target_']}: {error}\n"
                "Use the code that the run was trained with."
            ) from error
    # An adapter has refused by now. Whole weights still fit, but the base's config or vocabulary may be another.
    if difference := base_difference(stored.summary, {"base_model": described_base(model)}):
        warnings.warn(f"The base model has changed since the run: {difference}.", stacklevel=1)
    return model.eval()


def rebuilt_data(config: Config) -> Data:
    """Build the run's data. This seeds the global generators."""
    seed_all(config["seed"])
    return Data(datasets(config, task_is_chosen=True))


def _model_arguments(stored: StoredRun) -> Config:
    """What the engine passed to the model. The data is read only for an argument that the summary lacks."""
    config, node = stored.config, stored.config["model"]
    arguments = dict(stored.summary.get("model_arguments") or {})
    if arguments.get("input_shape") is not None:
        arguments["input_shape"] = tuple(arguments["input_shape"])
    kind = locate("model", node)
    if getattr(kind, "__dict__", {}).get("loads_without_task"):  # Not inherited, since a subclass may use the task.
        arguments["configured_task"] = None
    wanted = MODEL_ARGUMENTS & parameters(kind).keys()
    missing = {name for name in wanted if node.get(name) is None and name not in arguments}
    if not missing:
        return arguments
    data = rebuilt_data(
        {**config, "model": pinned(node, stored.summary), "data": migrated_data(config["data"], stored, os.getcwd())}
    )
    if "input_shape" in missing:
        arguments["input_shape"] = data.input_shape
    if missing != {"input_shape"}:  # A LightningModule's rows may suit no task, so build one only if it is needed.
        seed_all(config["seed"])
        task = build("task", config["task"], data=data)
        arguments |= {"num_outputs": task.num_outputs, "configured_task": task}
    return arguments


@contextmanager
def in_working_folder(stored: StoredRun) -> Iterator[None]:
    """The user's modules and relative paths are found from the run's working folder, if that still exists."""
    here, home = os.getcwd(), stored.summary["working_folder"]
    if not os.path.isdir(home):
        home = here
    with own_import_path(), chdir(home):
        if home not in sys.path:
            sys.path.insert(0, home)
        sys.path.append(here)
        _warn_of_shadowed_module(stored.config["model"]["_target_"].partition(".")[0], home)
        yield


def _warn_of_changed_code(recorded: Config) -> None:
    used = {module: one for module, one in recorded.items() if module in sys.modules}
    if files := changed_files(used, found_again(used, Path.cwd())):
        warnings.warn(f"The model is built from code that differs from the run's, in {listed(files)}.", stacklevel=1)


def _warn_of_shadowed_module(module: str, home: str) -> None:
    """Warn if a module of the same name is already imported, as when two projects both have a model.py."""
    imported, own = getattr(sys.modules.get(module), "__file__", None), PathFinder.find_spec(module, [home])
    if imported and own and own.origin and Path(imported).resolve() != Path(own.origin).resolve():
        warnings.warn(
            f"The model is built from {imported}, which is already imported, and the run used {own.origin}. "
            "If they differ, load this run in another process.",
            stacklevel=1,
        )
