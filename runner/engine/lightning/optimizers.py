"""A LightningModule's own optimizers, under our scaling rules."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from runner.config.batching import Batching
from runner.engine.lightning.learner import LightningLearner
from runner.engine.lightning.replacements import replace
from runner.errors import InputError
from runner.internals.lightning import parse_optimizers


def adopt(learner: LightningLearner, batching: Batching) -> list[Optimizer]:
    """Call configure_optimizers ahead of the Trainer, and return its optimizers after scaling."""
    module, own = learner.module, learner.module.configure_optimizers

    def trained() -> list[int]:
        return [id(weight) for weight in module.parameters() if weight.requires_grad]

    (configured, optimizers), first = _configure(own, learner, batching), trained()
    # Lightning calls it after the callbacks' setup, in which those for fine-tuning freeze layers.
    replace(
        module,
        "configure_optimizers",
        lambda: configured if trained() == first else _configure(own, learner, batching)[0],
    )
    return optimizers


def rate_of(optimizers: Sequence[Optimizer], key: str = "lr") -> float:
    group = next((group for optimizer in optimizers for group in optimizer.param_groups), {})
    return float(group.get(key, group.get("lr")) or 0)


def _configure(own: Callable[[], Any], learner: LightningLearner, batching: Batching) -> tuple[Any, list[Any]]:
    name, recipe, is_manual = type(learner.module).__name__, batching.recipe, not learner.module.automatic_optimization
    with learner.behind_proxy():
        configured: Any = own()
    optimizers, schedulers, _ = ([], [], None) if configured is None else parse_optimizers(configured)
    if len(optimizers) > 1 and not is_manual:
        raise InputError(
            f"{name}.configure_optimizers returned {len(optimizers)} optimizers, and Lightning steps only one.\n"
            "Set self.automatic_optimization = False, and step them in training_step."
        )
    optimized = {weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]}
    if is_manual and optimized - set(learner.module.parameters()):
        raise InputError(
            f"{name} optimizes a tensor that is not one of its parameters, so no checkpoint would hold it.\n"
            "Make it an nn.Parameter of the module."
        )
    scales = recipe.lr != batching.base.lr
    if (schedulers and scales) or (recipe.warmup_steps and (schedulers or is_manual or not optimizers)):
        raise InputError(
            f"This scaling rule changes the learning rate, and {name}'s own "
            f"{'scheduler' if schedulers else 'step'} sets it.\n"
            "Set scaling=batch_only, and give the model the larger rate yourself."
        )
    if scales:
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            group["lr"] *= recipe.lr / batching.base.lr
    if recipe.warmup_steps:
        schedule = {"scheduler": LambdaLR(optimizers[0], lambda step: recipe.warm_up(step)), "interval": "step"}
        configured = {"optimizer": optimizers[0], "lr_scheduler": schedule}
    return configured, optimizers
