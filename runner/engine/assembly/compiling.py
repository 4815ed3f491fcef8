"""trainer.compile: torch.compile, set up so that a slice gets the same kernels in every process."""

import torch
from torch import nn

from runner.engine.data.splits import Data
from runner.engine.step.learner import Learner
from runner.internals.torch import configure_compiler

# Each shape is compiled for itself. A run has a handful: full and short slices, in training and in evaluation.
MAX_SHAPES = 64


def compile_model(learner: Learner, data: Data, device: torch.device) -> list[str]:
    """Compile in place, which keeps the tensors' names. Returns the reasons why bits may then follow the layout."""
    is_deterministic = configure_compiler(MAX_SHAPES)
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
    if not all(split.is_read_in_bulk for split in data.splits.values()):
        return [f"trainer.compile stops compiling after {MAX_SHAPES} shapes, and this data's rows may have many"]
    return []
