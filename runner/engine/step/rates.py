"""The optimizers' settings, such as their learning rates."""

from collections.abc import Sequence

from torch.optim import Optimizer


class Rates:
    """As they are now."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._pairs = [(group, dict(group)) for optimizer in optimizers for group in optimizer.param_groups]

    def have_changed(self) -> bool:
        return any(group.get(key) is not value for group, first in self._pairs for key, value in first.items())

    def restore(self) -> None:
        for group, first in self._pairs:
            group.update(first)
