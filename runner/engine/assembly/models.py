"""Building a model, and checking before training that slices suit it."""

import itertools
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from runner.config.build import build
from runner.contracts import Config, Recipe
from runner.engine.data.loader import Batches
from runner.engine.data.rows import forward, is_pair
from runner.engine.data.splits import Data
from runner.engine.device.randomness import own_randomness
from runner.engine.lightning.hooks import overrides
from runner.engine.lightning.learner import is_lightning
from runner.engine.state.saved import SavedState
from runner.engine.state.snapshot import Snapshot
from runner.engine.state.tracked import TrackedState
from runner.engine.step.contribution import SliceRunner
from runner.engine.step.dry_run import dry_run
from runner.engine.step.learner import Learner
from runner.engine.step.logger_calls import SliceCalls
from runner.engine.step.precision import Precision
from runner.errors import InputError, first_line
from runner.internals.torch import BatchNorm, default_group

FEW_ROWS = 8


def build_model(node: Config, data: Data, slicing: str, **offered: Any) -> nn.Module:
    model = build("model", node, **offered)
    if not isinstance(model, nn.Module):
        raise InputError(f"model._target_={node['_target_']} returned a {type(model).__name__}. Return an nn.Module.")
    waits_for_a_step = is_lightning(model) and not (slicing == "step" and overrides(model, "forward"))
    if lazy_layers(model) and not waits_for_a_step:
        modes = {part: part.training for part in model.modules()}
        with torch.no_grad():
            forward(model.eval(), Precision(32, torch.device("cpu")).prepare(data.train.row(0)))
        for part, training in modes.items():
            part.training = training
    return model


def lazy_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {
        name: layer
        for name, layer in model.named_modules()
        if any(map(is_lazy, (*layer.parameters(recurse=False), *layer.buffers(recurse=False))))
    }


def materialize(learner: Learner, batch: Any, rows: int, precision: Precision) -> None:
    """Give a LightningModule's lazy layers their shapes, by trying its steps. Nothing else is changed."""
    module, lazy = learner.module, list(lazy_layers(learner.module).values())
    others = Snapshot(learner.roots(), lambda _: None, lambda one: vars(one) if one in lazy else learner.untracked(one))
    saved = SavedState(module, others, [one for one in (*module.parameters(), *module.buffers()) if not is_lazy(one)])
    modes, cause = {layer: layer.training for layer in module.modules()}, "no step calls it"
    module.eval()
    for step in (learner.measure, partial(learner.evaluate, split="val"), lambda batch, *_: module(batch[0])):
        try:
            with torch.no_grad(), precision.computing(), SliceCalls(counts=False):
                lazy_layers(module) and step(batch, 0, rows)
        except Exception as error:
            cause = f"a trial raised an error ({first_line(error)})"
    if names := list(lazy_layers(module)):
        raise InputError(f"The lazy layer {names[0]} has no shape, since {cause}.\nGive the layer its input size.")
    saved.restore()
    for layer, training in modes.items():
        layer.training = training


def show_output_to_task(learner: Any, data: Data, config: Config, precision: Precision) -> None:
    """From a trial on a few rows, a task that has `adapt` learns what the user's model returns."""
    if not hasattr(learner.task, "adapt"):
        return
    module, modes = learner.module, {layer: layer.training for layer in learner.module.modules()}
    with own_randomness():
        batch = data.train.fetch(np.arange(rows := min(FEW_ROWS, data.train.rows)), seed=0)
        data.rewind()
    if config["batch"]["slicing"] == "step" and is_pair(batch) and not learner.task.takes_any_output:
        return  # This spares a model that is to be sharded the copy of its weights.
    state = TrackedState(learner.roots(), learner.untracked, module, precision.device)
    saved = SavedState(module, state.snapshot(), [*module.parameters(), *module.buffers()])
    try:
        with torch.no_grad(), own_randomness(), SliceCalls(counts=False), default_group(None), precision.computing():
            output, target = forward(learner.model.eval(), precision.prepare(batch))
    except InputError:
        raise
    except Exception:  # It may need what a hook has yet to set up. A real fault is raised again by the first step.
        return
    finally:
        saved.restore()
        for layer, training in modes.items():
            layer.training = training
    learner.task.adapt(output, target, rows, data.has_targets)


def described_base(model: Any) -> Config | None:
    """A model that starts from a pretrained one may give that one's name, revision and hash."""
    return model.describe_base() if hasattr(model, "describe_base") else None


def convert(model: nn.Module, precision: Precision, channels_last: bool) -> None:
    """To the run's dtype and device."""
    if precision.dtype != torch.float32:
        model.double() if precision.dtype == torch.float64 else model.bfloat16()
    model.to(precision.device)
    # A convolution follows its input's layout. The weights keep theirs, and so do their sums and checkpoints.
    for part in model.modules() if channels_last else ():
        if isinstance(part, nn.Conv2d | nn.ConvTranspose2d):
            part.register_forward_pre_hook(_channels_last)


def _channels_last(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        part.to(memory_format=torch.channels_last) if getattr(part, "ndim", 0) == 4 else part for part in inputs
    )


def max_norm_weights(module: nn.Module) -> list[str]:
    """An embedding writes to these in evaluation too, which may come before any step has shown it."""
    embeddings = (nn.Embedding, nn.EmbeddingBag)
    limited = {
        id(part.weight) for part in module.modules() if isinstance(part, embeddings) and part.max_norm is not None
    }
    return [name for name, weight in module.named_parameters() if id(weight) in limited]


def batch_norm_warnings(slice_runner: SliceRunner, batches: Batches, recipe: Recipe, is_whole: bool) -> list[str]:
    """Refuse a slice that BatchNorm cannot normalise, and return a warning for one that it normalises badly."""
    layers = [part for part in slice_runner.learner.model.modules() if not isinstance(part, nn.SyncBatchNorm)]
    if not any(isinstance(part, BatchNorm) and part.training for part in layers):
        return []
    usual, plan = recipe.size // recipe.slices, batches.plan
    if plan.smallest_slice == 1 and not is_whole and not _normalises_one_row(slice_runner, batches):
        if plan.rows_per_epoch == 1:
            cause, remedy = "An epoch has only 1 row", "Add training rows, or use a model without BatchNorm."
        elif usual > 1:
            works = next(size for size in itertools.count(recipe.size + 1) if plan.rows_per_epoch % size != 1)
            cause = f"An epoch of {plan.rows_per_epoch} rows ends with a slice of 1 row"
            remedy = f"Choose another batch.size, such as {works} after scaling."
        else:
            cause = f"{recipe.size} rows in {recipe.slices} slices leave a slice of 1 row"
            remedy = f"Lower batch.slices, to {max(1, recipe.size // FEW_ROWS)} for one, or raise batch.size."
        raise InputError(f"{cause}, which the model's BatchNorm cannot normalise.\n{remedy}")
    if usual >= FEW_ROWS or recipe.slices == 1:
        return []
    return [
        f"BatchNorm normalises within a slice, and a slice has only {usual} rows. Below {FEW_ROWS} that costs "
        "accuracy: lower batch.slices, raise batch.size, or set trainer.sync_batchnorm=true."
    ]


def _normalises_one_row(slice_runner: SliceRunner, batches: Batches) -> bool:
    """BatchNorm needs two values per channel, which one image has and one vector has not."""
    try:
        with dry_run(slice_runner), torch.no_grad(), slice_runner.precision.computing():
            slice_runner.learner.measure(slice_runner.precision.prepare(batches.split.fetch(np.array([0]), 0)), 0, 1)
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        return False
    return True
