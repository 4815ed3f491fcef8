"""Dry runs: passes that are not part of training, such as trials, audits and sample generation."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from runner.engine.device.randomness import own_randomness
from runner.engine.state.saved import SavedState
from runner.engine.state.snapshot import Snapshot
from runner.engine.state.tracked import TrackedState
from runner.engine.step.learner import Learner
from runner.engine.step.logger_calls import SliceCalls
from runner.engine.step.slice_runner import SliceRunner
from runner.internals.torch import default_group


@contextmanager
def dry_run(slice_runner: SliceRunner, attributes: Snapshot | None = None) -> Iterator[None]:
    """Run the block without logging, then restore the weights, buffers, gradients, generators and `attributes`."""
    saved = SavedState(slice_runner.learner.module, attributes)
    slice_runner.begin_step()
    try:
        with torch.enable_grad(), own_randomness(), SliceCalls(counts=False):
            yield
    finally:
        slice_runner.buffers.take()
        slice_runner.mutations.take(0)
        saved.restore()


@contextmanager
def evaluation_dry_run(learner: Learner, device: torch.device, **more_roots: Any) -> Iterator[None]:
    """A dry run in evaluation mode without gradients, for use before a `SliceRunner` exists. It copies all weights."""
    module = learner.module
    state = TrackedState({**learner.roots(), **more_roots}, learner.untracked, module, device)
    saved = SavedState(module, state.snapshot(), [*module.parameters(), *module.buffers()])
    try:
        with evaluation_mode(module), own_randomness(), SliceCalls(counts=False), default_group(None):
            yield
    finally:
        saved.restore()


@contextmanager
def evaluation_mode(module: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Each layer gets its own mode back afterwards."""
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, training in modes.items():
            layer.training = training
