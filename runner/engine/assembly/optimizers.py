"""The optimizer and its schedule."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.optim import SparseAdam
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from runner.config.build import build, locate, parameters, prepare
from runner.contracts import Config, Recipe
from runner.engine.lightning.task_learner import TaskModule
from runner.errors import InputError, suggest
from runner.text import first_few


def with_horizon(node: Config, total_steps: int) -> Config:
    """Fix the schedule's length in the config, so that extending the run later keeps its learning rates."""
    if "total_steps" in parameters(locate("scheduler", node)) and node.get("total_steps") is None:
        return {**node, "total_steps": total_steps}
    return node


def choose_sparsity(module: nn.Module, optimizers: Sequence[Any]) -> None:
    """Make embeddings' gradients dense, as they are summed, unless SparseAdam needs to know the rows that were used."""
    if not any(isinstance(kind, type) and issubclass(kind, SparseAdam) for kind in optimizers):
        for part in module.modules():
            if isinstance(part, nn.Embedding | nn.EmbeddingBag):
                part.sparse = False


def parameter_groups(config: Config, recipe: Recipe, module: nn.Module) -> list[Any]:
    """What the optimizer is given. A parameter joins the first of optimizer.groups that matches one of its names."""
    if not (wanted := config["optimizer"].get("groups")):
        return list(module.parameters())
    prefix = "model." if isinstance(module, TaskModule) else ""
    named = {name.removeprefix(prefix): one for name, one in module.named_parameters(remove_duplicate=False)}
    rest, groups, base_lr = dict.fromkeys(module.parameters()), [], config["optimizer"]["lr"]
    for settings in map(dict, wanted):
        pattern = settings.pop("match")
        matched = {weight for name, weight in named.items() if fnmatchcase(name, pattern)}
        if not matched:
            parts = list(dict.fromkeys(re.sub(r"\.\d+\..*|\.\w+$", ".*", name) for name in named))
            raise InputError(
                f"optimizer.groups has the pattern {pattern}, which matches no parameter.\n"
                f"It must match a whole name, as these do: {first_few(parts, 8)}."
            )
        if not (weights := [weight for weight in rest if weight in matched]):
            raise InputError(
                f"optimizer.groups has the pattern {pattern}, and earlier ones take all that it matches. Put it first."
            )
        if "lr" in settings and base_lr and recipe.lr != base_lr:
            settings["lr"] *= recipe.lr / base_lr
        groups.append({**settings, "params": weights})
        rest = {weight: None for weight in rest if weight not in matched}
    # The others come first, since a run logs the first group's learning rate.
    return [{"params": list(rest)}, *groups] if rest else groups


def configure(config: Config, recipe: Recipe, module: nn.Module) -> dict[str, Any]:
    """What `configure_optimizers` returns. The schedule moves once per step."""
    weights = parameter_groups(config, recipe, module)
    if not weights:
        raise InputError("The model has no parameters to train. Check model._target_.")
    optimizer = prepare("optimizer", config["optimizer"])(weights, lr=recipe.lr)
    for key in (key for group in config["optimizer"].get("groups") or () for key in group):
        if key != "match" and key not in optimizer.defaults:  # torch would ignore it.
            remedy = suggest(key, optimizer.defaults)
            raise InputError(f"optimizer.groups sets {key}, which {type(optimizer).__name__} does not have. {remedy}")
    rates = _distinct_rates(optimizer)
    node = config["scheduler"]
    if "optimizer" in parameters(locate("scheduler", node)):
        scheduler = build("scheduler", node, optimizer=optimizer)
        if recipe.warmup_steps:
            raise InputError(
                f"scaling's warm-up cannot be combined with {node['_target_']}, which sets the learning rate itself.\n"
                "Set scaling.warmup_steps=0, or choose scheduler=constant, cosine or step."
            )
        if _distinct_rates(optimizer) == 1 < rates:
            raise InputError(
                f"{node['_target_']} replaces the learning rates of optimizer.groups with one of its own.\n"
                "Give it a list with a rate for each group, the other parameters' first, or choose scheduler=cosine."
            )
        if isinstance(scheduler, ReduceLROnPlateau):
            plateau = {"scheduler": scheduler, "monitor": "val/loss", "interval": "epoch", "strict": False}
            return {"optimizer": optimizer, "lr_scheduler": plateau}
    else:
        schedule = build("scheduler", node)
        scheduler = LambdaLR(optimizer, lambda step: schedule(step) * recipe.warm_up(step))
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def _distinct_rates(optimizer: Any) -> int:
    return len({float(group.get("initial_lr", group.get("lr")) or 0) for group in optimizer.param_groups})
