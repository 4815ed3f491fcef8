"""Computing a slice as a dry run, and telling where two such passes part."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from runner.engine.data.loader import Work
from runner.engine.device.determinism import strictly
from runner.engine.device.digests import digest_on_device
from runner.engine.device.randomness import seed_all
from runner.engine.step.contribution import SliceRunner
from runner.engine.step.dry_run import dry_run


class Replay(NamedTuple):
    """Checksums of what reaches the weights. Logged values are left out, since a step may log the time."""

    rows: str
    result: str
    appended: list[str]
    """The lists of a LightningModule that the step appended to."""


def replay(slice_runner: SliceRunner, work: Work, index: int) -> Replay:
    """Fetch included. It leaves the weights, the buffers and the gradients as they were."""

    def compute() -> Replay:
        batch, rows = slice_runner.precision.prepare(work.fetch(index)), len(work.slices[index])
        fetched = digest_on_device(batch)
        with dry_run(slice_runner):
            seed_all(slice_runner.slice_seed(work, index), slice_runner.precision.device)
            multiplier = slice_runner.loss_multiplier(work.rows)
            measure, gradients = slice_runner.differentiate(batch, work.index_in_epoch, rows, multiplier)
            left = [slice_runner.buffers.changed_by(slice_runner.buffers.take()), slice_runner.mutations.take(rows)]
        result = digest_on_device([measure.loss, measure.weight, gradients, left])
        return Replay(fetched, result, list(measure.extra.get("items", ())))

    return strictly(compute)


def replay_rows(slice_runner: SliceRunner, work: Work, index: int) -> Replay:
    return Replay(digest_on_device(work.fetch(index)), "", [])


@contextmanager
def layer_outputs(model: nn.Module) -> Iterator[list[tuple[str, str]]]:
    """Each layer's name with a checksum of its output, in the order in which they finish."""
    found: list[tuple[str, str]] = []

    def keep(name: str, _: nn.Module, __: Any, output: Any) -> None:
        found.append((name, digest_on_device(output)))

    layers = [(name, layer) for name, layer in model.named_modules() if not isinstance(layer, torch.jit.ScriptModule)]
    handles = [layer.register_forward_hook(partial(keep, name or type(layer).__name__)) for name, layer in layers]
    try:
        with torch.compiler.set_stance("force_eager"):
            yield found
    finally:
        for handle in handles:
            handle.remove()
