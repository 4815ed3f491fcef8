"""The optimizer and its schedule."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import SparseAdam
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from runner.config.build import build, locate, parameters, prepare
from runner.contracts import Config, Recipe
from runner.errors import InputError


def with_horizon(node: Config, total_steps: int) -> Config:
    """Fix the schedule's length in the config, so that a longer run later keeps the rates of this one."""
    if "total_steps" in parameters(locate("scheduler", node)) and node.get("total_steps") is None:
        return {**node, "total_steps": total_steps}
    return node


def choose_sparsity(module: nn.Module, optimizers: Sequence[Any]) -> None:
    """Gradients are summed as dense tensors. Only SparseAdam must know which rows of an embedding were used."""
    if not any(isinstance(kind, type) and issubclass(kind, SparseAdam) for kind in optimizers):
        for part in module.modules():
            if isinstance(part, nn.Embedding | nn.EmbeddingBag):
                part.sparse = False


def configure(config: Config, recipe: Recipe, module: nn.Module) -> dict[str, Any]:
    """What `configure_optimizers` returns. The schedule moves once per step."""
    weights = list(module.parameters())
    if not weights:
        raise InputError("The model has no parameters to train. Check model._target_.")
    optimizer = prepare("optimizer", config["optimizer"])(weights, lr=recipe.lr)
    node = config["scheduler"]
    if "optimizer" in parameters(locate("scheduler", node)):
        scheduler = build("scheduler", node, optimizer=optimizer)
        if recipe.warmup_steps:
            raise InputError(
                f"scaling's warm-up cannot be combined with {node['_target_']}, which sets the rate itself.\n"
                "Set scaling.warmup_steps=0, or choose scheduler=constant, cosine or step."
            )
        if isinstance(scheduler, ReduceLROnPlateau):
            plateau = {"scheduler": scheduler, "monitor": "val/loss", "interval": "epoch", "strict": False}
            return {"optimizer": optimizer, "lr_scheduler": plateau}
    else:
        schedule = build("scheduler", node)
        scheduler = LambdaLR(optimizer, lambda step: schedule(step) * recipe.warm_up(step))
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
