"""Passes that are no part of training: trials, audits and generated samples."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from runner.engine.device.randomness import own_randomness
from runner.engine.state.saved import SavedState
from runner.engine.state.snapshot import Snapshot
from runner.engine.step.contribution import SliceRunner
from runner.engine.step.logger_calls import SliceCalls


@contextmanager
def dry_run(slice_runner: SliceRunner, attributes: Snapshot | None = None) -> Iterator[None]:
    """Leaves the weights, buffers, gradients and generators as they were, and any `attributes`. Nothing is logged."""
    saved = SavedState(slice_runner.learner.module, attributes)
    slice_runner.begin_step()
    try:
        with torch.enable_grad(), own_randomness(), SliceCalls(counts=False):
            yield
    finally:
        slice_runner.buffers.take()
        slice_runner.mutations.take(0)
        saved.restore()
