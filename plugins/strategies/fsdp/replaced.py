"""The parameters that a model had before it was sharded, which a list of the user's may still hold."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning_utilities import apply_to_collection
from torch import nn

from runner.internals import fsdp


class Replaced(nn.Parameter):
    """Stands for the parameter that is in its place at the moment: sharded between steps, and gathered in them."""

    current: Callable[[], nn.Parameter]

    @classmethod
    def make(cls, weight: Any, current: Callable[[], nn.Parameter]) -> None:
        """Its successor takes over its attributes and gradient hooks."""
        vars(current()).update(vars(weight))
        fsdp.share_gradient_hooks(weight, current())
        weight.__class__, weight.current = cls, current

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: Sequence[Any] = (), named: Any = None) -> Any:
        arguments, named = apply_to_collection((arguments, named or {}), cls, lambda one: one.current())
        return function(*arguments, **named)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["current"](), name)
