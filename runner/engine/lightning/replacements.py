"""Replacing methods on a user's object. A copy or pickle of the object gets the original methods."""

from collections.abc import Callable
from functools import partial
from typing import Any

from runner.internals.lightning import FIRST_TO_SEE_A_BATCH

REPLACED = (
    *("log", "prepare_data", "setup", "teardown", "configure_model", "configure_optimizers", "configure_callbacks"),
    *("on_train_epoch_start", "on_train_epoch_end", "on_validation_epoch_end", "on_validation_end", "on_test_end"),
    *("test_step", FIRST_TO_SEE_A_BATCH),
)


class Replacement:
    def __init__(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        self._owner, self._name = owner, name
        earlier = vars(owner).get(name)
        self.displaced: Any = earlier.displaced if isinstance(earlier, Replacement) else earlier
        """A method that the user has put on this one object, as LightningCLI does with configure_optimizers."""
        self.__wrapped__ = function  # Lightning looks there to see whether a hook is overridden.

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.__wrapped__(*arguments, **named)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (getattr(type(self._owner), self._name), self._owner)


def replace(owner: Any, name: str, function: Callable[..., Any] = lambda *_, **__: None) -> None:
    assert name in REPLACED
    vars(owner)[name] = Replacement(owner, name, function)


def put_back(owner: Any) -> None:
    attributes = vars(owner)
    for name in [name for name in REPLACED if isinstance(attributes.get(name), Replacement)]:
        if (displaced := attributes.pop(name).displaced) is not None:
            attributes[name] = displaced
