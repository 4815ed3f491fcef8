"""Choosing slices that are large enough for BatchNorm, which normalises within each slice."""

import itertools
from collections.abc import Collection

import numpy as np
import torch
from torch import nn

from runner.config.batching import DEFAULT_SLICES
from runner.contracts import Config, Recipe
from runner.engine.data.loader import Batches
from runner.engine.step.dry_run import dry_run
from runner.engine.step.slice_runner import SliceRunner
from runner.errors import InputError
from runner.internals.torch import BatchNorm

# As in published DDP recipes. Normalising fewer rows together costs accuracy.
MIN_BATCH_NORM_ROWS = 32
# Slices with fewer rows than this get a warning.
FEW_ROWS = 8


def slices_for_batch_norm(module: nn.Module, config: Config, unset: Collection[str], batches: Batches) -> int | None:
    """The default of batch.slices for a model whose BatchNorm normalises within each slice, or else None."""
    is_unset = "slices" in unset and config["batch"]["slices"] and batches.plan.name != "file"
    if not is_unset or config["trainer"]["sync_batchnorm"] or not _normalises_per_slice(module):
        return None
    return int(max(1, min(DEFAULT_SLICES, config["batch"]["size"] // MIN_BATCH_NORM_ROWS)))


def batch_norm_rows(module: nn.Module, config: Config, recipe: Recipe) -> int | None:
    """The fewest rows that BatchNorm normalises together in a short batch, or once a hook has unfrozen it."""
    if config["trainer"]["sync_batchnorm"]:
        return None
    is_training = any(isinstance(layer, BatchNorm) and layer.training for layer in module.modules())
    return max(1, min(MIN_BATCH_NORM_ROWS, recipe.size // recipe.slices)) if is_training else MIN_BATCH_NORM_ROWS


def batch_norm_warnings(
    slice_runner: SliceRunner, batches: Batches, recipe: Recipe, runs_whole_step: bool
) -> list[str]:
    """Refuse a slice that BatchNorm cannot normalise, and return a warning for one that it normalises badly."""
    if not _normalises_per_slice(slice_runner.learner.model):
        return []
    usual, plan = recipe.size // recipe.slices, batches.plan
    if plan.smallest_slice == 1 and not runs_whole_step and not _normalises_one_row(slice_runner, batches):
        if plan.rows_per_epoch == 1:
            cause, remedy = "An epoch has only 1 row", "Add training rows, or use a model without BatchNorm."
        elif usual > 1:
            works = next(size for size in itertools.count(recipe.size + 1) if plan.rows_per_epoch % size != 1)
            cause = f"An epoch of {plan.rows_per_epoch} rows ends with a slice of 1 row"
            remedy = f"Choose another batch.size, such as {works} after scaling."
        else:
            cause = f"{recipe.size} rows in {recipe.slices} slices leave a slice of 1 row"
            remedy = f"Lower batch.slices, to {max(1, recipe.size // FEW_ROWS)} for example, or raise batch.size."
        raise InputError(f"{cause}, which the model's BatchNorm cannot normalise.\n{remedy}")
    if usual >= FEW_ROWS or recipe.slices == 1:
        return []
    return [
        f"BatchNorm normalises within a slice, and a slice has only {usual} rows. Below {FEW_ROWS} that costs "
        "accuracy: lower batch.slices, raise batch.size, or set trainer.sync_batchnorm=true."
    ]


def _normalises_per_slice(module: nn.Module) -> bool:
    layers = (one for one in module.modules() if not isinstance(one, nn.SyncBatchNorm))
    return any(isinstance(layer, BatchNorm) and layer.training for layer in layers)


def _normalises_one_row(slice_runner: SliceRunner, batches: Batches) -> bool:
    """Whether the model accepts a single row. BatchNorm needs two values per channel, which an image has."""
    try:
        with dry_run(slice_runner), torch.no_grad(), slice_runner.precision.computing():
            slice_runner.learner.measure(slice_runner.precision.prepare(batches.split.fetch(np.array([0]), 0)), 0, 1)
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        return False
    return True
