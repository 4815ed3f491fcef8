"""Reading and restoring the parameter groups of optimizers."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer


def parameters_of(*optimizers: Optimizer) -> list[Tensor]:
    return [weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]]


class SavedParamGroups:
    """A copy of the optimizers' current settings, such as their learning rates."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._pairs = [(group, dict(group)) for optimizer in optimizers for group in optimizer.param_groups]

    def have_changed(self) -> bool:
        return any(group.get(key) is not value for group, first in self._pairs for key, value in first.items())

    def restore(self) -> None:
        for group, first in self._pairs:
            group.update(first)
