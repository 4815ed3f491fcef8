"""Building a model, and checking before training that slices suit it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from runner.config.build import build
from runner.contracts import Config
from runner.engine.data.rows import forward, is_pair
from runner.engine.data.splits import Data
from runner.engine.device.randomness import own_randomness
from runner.engine.lightning.hooks import overrides
from runner.engine.lightning.learner import is_lightning
from runner.engine.state.saved import SavedState
from runner.engine.state.snapshot import Snapshot
from runner.engine.step.dry_run import evaluation_dry_run, evaluation_mode
from runner.engine.step.learner import Learner
from runner.engine.step.logger_calls import SliceCalls
from runner.engine.step.precision import Precision
from runner.errors import InputError, first_line
from runner.internals.torch import configure_compiler

TRIAL_ROWS = 8
# Each shape is compiled for itself. A run has a handful: full and short slices, in training and in evaluation.
MAX_SHAPES = 64


def build_model(node: Config, data: Data, slicing: str, **offered: Any) -> nn.Module:
    model = build("model", node, **offered)
    if not isinstance(model, nn.Module):
        raise InputError(f"model._target_={node['_target_']} returned a {type(model).__name__}. Return an nn.Module.")
    waits_for_a_step = is_lightning(model) and not (slicing == "step" and overrides(model, "forward"))
    if lazy_layers(model) and not waits_for_a_step:
        with evaluation_mode(model):
            forward(model, Precision(32, torch.device("cpu")).prepare(data.train.row(0)))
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
    cause = "no step calls it"
    for step in (learner.measure, partial(learner.evaluate, split="val"), lambda batch, *_: module(batch[0])):
        try:
            with evaluation_mode(module), precision.computing(), SliceCalls(counts=False):
                lazy_layers(module) and step(batch, 0, rows)
        except Exception as error:
            cause = f"a trial raised an error ({first_line(error)})"
    if names := list(lazy_layers(module)):
        raise InputError(f"The lazy layer {names[0]} has no shape, since {cause}.\nGive the layer its input size.")
    saved.restore()


def show_output_to_task(learner: Any, data: Data, config: Config, precision: Precision) -> None:
    """Run the model on a few rows, so that a task with `adapt` can learn the form of its output."""
    if not hasattr(learner.task, "adapt"):
        return
    with own_randomness():
        batch = data.train.fetch(np.arange(rows := min(TRIAL_ROWS, data.train.rows)), seed=0)
        data.rewind()
    if config["batch"]["slicing"] == "step" and is_pair(batch) and not learner.task.takes_any_output:
        return  # This spares a model that is to be sharded the copy of its weights.
    with evaluation_dry_run(learner, precision.device), precision.computing():
        try:
            output, target = forward(learner.model, precision.prepare(batch))
        except InputError:
            raise
        except Exception:  # The model may need something that a hook sets up. Step 1 raises any real error again.
            return
    learner.task.adapt(output, target, rows, data.has_targets)


def described_base(model: Any) -> Config | None:
    """The name, revision and hash of the pretrained base model, if the model reports them."""
    return model.describe_base() if hasattr(model, "describe_base") else None


def convert(model: nn.Module, precision: Precision, channels_last: bool) -> None:
    """Move the model to the run's dtype and device."""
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
    """The weights of embeddings with `max_norm`. Evaluation mutates them too, perhaps before any training step."""
    embeddings = (nn.Embedding, nn.EmbeddingBag)
    limited = {
        id(part.weight) for part in module.modules() if isinstance(part, embeddings) and part.max_norm is not None
    }
    return [name for name, weight in module.named_parameters() if id(weight) in limited]


def compile_model(learner: Learner, device: torch.device, mark_inexact: Callable[[str], None]) -> list[str]:
    """Compile in place, which keeps the tensors' names. Returns any reasons why bits may depend on the layout."""
    # Past the limit, which shapes run uncompiled depends on the order in which this process met them.
    too_many = f"trainer.compile stopped compiling after {MAX_SHAPES} shapes or versions of one function"
    is_deterministic = configure_compiler(MAX_SHAPES, lambda: mark_inexact(too_many))
    # A LightningModule's steps call its layers, rather than its forward.
    parts: list[nn.Module] = [learner.model]
    if learner.model is learner.module:
        parts = [part for part in learner.model.children() if any(True for _ in part.parameters())]
    for part in parts:
        # With dynamic shapes, a kernel would depend on which shapes this process happened to see first.
        part.compile(dynamic=False)
    task = getattr(learner, "task", None)
    if device.type != "cpu" and task is not None and hasattr(task, "compile_loss"):
        task.compile_loss()
    if device.type != "cpu" and not is_deterministic:
        return [f"trainer.compile picks GPU kernels by timing them, since torch {torch.__version__} has no other way"]
    return []
