"""Passes that are no part of training: trials, audits and generated samples."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from runner.engine.device.randomness import own_randomness
from runner.engine.state.saved import SavedState
from runner.engine.state.snapshot import Snapshot
from runner.engine.step.contribution import Contributor
from runner.engine.step.logger_calls import SliceCalls


@contextmanager
def dry_run(contributor: Contributor, attributes: Snapshot | None = None) -> Iterator[None]:
    """Leaves the weights, buffers, gradients and generators as they were, and any `attributes`. Nothing is logged."""
    saved = SavedState(contributor.learner.module, attributes)
    contributor.begin_step()
    try:
        with torch.enable_grad(), own_randomness(), SliceCalls(counts=False):
            yield
    finally:
        contributor.buffers.take()
        contributor.rewrites.take(0)
        saved.restore()
