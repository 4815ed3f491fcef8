"""batch.slicing=auto, which slices the whole step only where its loss is known to be a sum over independent rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from pytorch_lightning.callbacks import ModelPruning
from pytorch_lightning.core.hooks import DataHooks
from torch import nn
from torch.utils.data import default_collate, default_convert

from runner.config.batching import Batching
from runner.contracts import Config, Strategy
from runner.engine.data.cutting import NotRows, find_cut
from runner.engine.data.loader import Batches, Work
from runner.engine.data.rows import arguments_for
from runner.engine.device.randomness import own_randomness
from runner.engine.lightning.datamodule import Loaded
from runner.engine.lightning.hooks import TRANSFER_HOOKS, names_in, overrides
from runner.engine.networks.network import Call
from runner.engine.networks.probe import CHAINED, HOOKS, NAN, probe
from runner.engine.state.calls import replace_tensors
from runner.engine.state.code import comes_from, texts
from runner.engine.state.tracked import TrackedState
from runner.engine.step.dry_run import dry_run
from runner.engine.step.learner import Learner
from runner.engine.step.slice_runner import SliceRunner
from runner.errors import InputError, first_line
from runner.internals.torch import BatchNorm
from runner.shares import even_ranges

PROBED_ROWS = 8


class Choice(NamedTuple):
    slicing: str
    cause: str | None
    """Why the step must run whole."""
    probes_model: bool
    is_known_sum: bool
    """Whether `auto` has found a standard loss, which needs no trial of the objective."""


def choose(
    config: Config,
    slice_runner: SliceRunner,
    batches: Batches,
    source: Any,
    state: TrackedState,
    callbacks: Sequence[Any],
    refuses: bool,
) -> Choice:
    """Resolve batch.slicing, whatever the layout. With `refuses`, a strategy that cannot run the choice is an error."""
    learner: Any = slice_runner.learner
    requirement, setting = requires_whole_step(learner.module, config, callbacks), config["batch"]["slicing"]
    choice = Choice(setting, requirement, False, False)
    has_standard_loss = getattr(getattr(learner, "task", None), "is_sum_over_rows", False)  # Before any trial.
    if setting == "auto" and (cause := requirement or _why_not_a_row_sum(slice_runner, batches, source, state)):
        choice = Choice("networks", cause, False, False)
    elif setting == "auto":
        choice = Choice("step", None, has_own_model(learner), has_standard_loss)
    if refuses:
        _check_supported(choice.slicing, requirement, choice.cause, Batching.of(config).strategy)
    return choice


def choose_collation(config: Config, batches: Batches, source: Any, state: TrackedState) -> list[str]:
    """Resolve batch.collate, which matters only for a custom collate function under `step`. Returns warnings."""
    batch, warnings = config["batch"], []
    if batch["collate"] != "slices" and batch["slicing"] == "step" and _has_own_collate(batches.split.dataset, source):
        before = state.snapshot()
        try:
            batches.cut = find_cut(batches.split)
        except Exception as error:  # The first step raises it again if it is a fault in the user's code.
            cause = "cannot be cut into rows" if isinstance(error, NotRows) else f"failed ({first_line(error)})"
            text = f"A trial batch of your collate function {cause}, so it can only be given one slice at a time."
            if batch["collate"] == "whole":
                raise InputError(f"{text}\nSet batch.collate=slices or batch.slicing=networks.") from error
            warnings = [f"{text}\nIf it mixes rows, set batch.slicing=networks. Otherwise set batch.collate=slices."]
        before.restore()
    config["batch"] = batch | {"collate": "whole" if batches.cut else "slices"}
    return warnings


def requires_whole_step(module: Any, config: Config, callbacks: Sequence[Any]) -> str | None:
    """The reason why the step must run on the whole batch, or None if it could run on each slice."""
    if not module.automatic_optimization:
        return "the step uses manual optimization"
    synced = BatchNorm if config["trainer"]["sync_batchnorm"] else nn.SyncBatchNorm
    if any(isinstance(layer, synced) for layer in module.modules()):
        return "BatchNorm is synchronised over the whole batch"
    if any(isinstance(callback, ModelPruning) for callback in callbacks):
        return "ModelPruning replaces parameters during training"
    return None


def _why_not_a_row_sum(slice_runner: SliceRunner, batches: Batches, source: Any, state: TrackedState) -> str | None:
    """Why the step is not known to be a sum over rows."""
    learner: Any = slice_runner.learner
    is_lightning = learner.model is learner.module
    if is_lightning and "loss_weight" not in names_in([learner.module], ["training_step"], texts):
        return "training_step does not return a loss_weight"
    if not is_lightning and _has_own_collate(batches.split.dataset, source):
        return "the data has its own collate function, which may pad or mix a batch's rows"
    if not is_lightning and getattr(learner.task, "takes_models_loss", False):
        return "the model returns its own loss"
    is_built_in = not has_own_model(learner)
    if not is_lightning and is_built_in and getattr(learner.task, "is_sum_over_rows", True):
        return None
    rows = np.concatenate(batches.work(0).slices)[:PROBED_ROWS]
    try:
        with dry_run(slice_runner, state.snapshot()), slice_runner.precision.computing():
            batch = slice_runner.precision.prepare(batches.split.fetch(rows, seed=0))
            if not is_built_in and (obstacle := model_obstacle(learner.model, batch)):
                return f"the model {obstacle}"
            if not is_lightning and getattr(learner.task, "is_sum_over_rows", True):
                return None
            with torch.compiler.set_stance("force_eager"), slice_runner.mutations.discovering():
                learner.measure(batch, 0, len(rows))
    except InputError:
        raise
    except Exception as error:  # The first step raises it again if it is a fault in the user's code.
        return f"a trial of the step raised an error ({first_line(error)})"
    if is_lightning:
        return None if learner.gave_loss_weight else "training_step does not return a loss_weight"
    return (
        None if learner.task.is_sum_over_rows else "task.loss is not a standard loss, and does not return (sum, weight)"
    )


def has_own_model(learner: Learner) -> bool:
    """Whether the model is a plain nn.Module written by the user."""
    return learner.model is not learner.module and not comes_from(type(learner.model), "runner")


def later_obstacle(slice_runner: SliceRunner, batches: Batches, work: Work) -> str | None:
    """Check again during training whether the model mixes rows, after `auto` chose `step`. Returns the reason.

    Hooks that a callback has added, and outputs that are not finite, are no evidence of mixing.
    """
    with own_randomness(), slice_runner.precision.computing():
        batch = replace_tensors(batches.whole(work), lambda one: one[:PROBED_ROWS] if one.ndim else one)
        obstacle = model_obstacle(slice_runner.learner.model, slice_runner.precision.prepare(batch))
    return None if obstacle in (HOOKS, NAN) else obstacle


def model_obstacle(model: nn.Module, batch: Any) -> str | None:
    call = Call(model, model, *arguments_for(model, batch))
    if not call.rows:
        return "takes no tensor that holds the rows"
    obstacle = probe(call, even_ranges(call.rows, 2)).obstacle if call.rows > 1 else None
    return None if obstacle == CHAINED else obstacle  # A slice that runs the whole step joins no outputs.


def _check_supported(slicing: str, requirement: str | None, cause: str | None, strategy: Strategy) -> None:
    if slicing == "step" and requirement:
        raise InputError(
            f"batch.slicing=step runs each slice's step by itself, and {requirement}.\n"
            "Set batch.slicing=networks, with strategy=ddp or strategy=single."
        )
    if slicing == "networks" and not strategy.lets_slices_meet:
        remedy = "Set strategy=ddp or strategy=single."
        if not requirement:
            remedy += (
                " Or set batch.slicing=step, which assumes that the loss is a weighted sum over independent rows, "
                "and that the step keeps no state."
            )
        raise InputError(
            f"This strategy runs each slice's step by itself, and this step must see the whole batch, because "
            f"{requirement or cause or 'of batch.slicing=networks'}.\n{remedy}"
        )


def _has_own_collate(dataset: Any, source: Any) -> bool:
    if isinstance(source, Loaded):
        transfers = any(overrides(source.source, name, DataHooks) for name in TRANSFER_HOOKS)
        return transfers or source.loaders["train"].collate_fn not in (default_collate, default_convert)
    is_built_in = comes_from(type(dataset), "runner")
    return not is_built_in and getattr(dataset, "collate_fn", default_collate) is not default_collate
