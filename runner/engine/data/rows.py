"""What a plain model is called with, and what its loss compares with, for each form of row."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from torch import Tensor, nn

from runner.errors import InputError
from runner.progress import warn

TARGET_KEYS = ("labels", "label", "targets", "target", "y")


def is_pair(batch: Any) -> bool:
    """Whether the batch is (input, target). A list of two strings is instead two rows of text."""
    return isinstance(batch, list | tuple) and len(batch) == 2 and not isinstance(batch[0], str)


def has_target(batch: Any) -> bool:
    return is_pair(batch) or _target_key(batch) is not None


def input_and_target(batch: Any) -> tuple[Any, Any]:
    """Split a batch into input and target. Without a target the input is used, as for an autoencoder."""
    if is_pair(batch):
        return batch[0], batch[1]
    if isinstance(batch, Mapping):
        key = _target_key(batch)
        others = {name: value for name, value in batch.items() if name != key}
        inputs = next(iter(others.values())) if len(others) == 1 else others
        return inputs, inputs if key is None else batch[key]
    if isinstance(batch, list | tuple) and len(batch) == 1 and not isinstance(batch[0], str):
        return batch[0], batch[0]
    if isinstance(batch, Tensor):
        return batch, batch
    found = f"the type {type(batch).__name__}"
    if isinstance(batch, list | tuple):
        found = "only a text" if isinstance(batch[0], str) else f"{len(batch)} parts"
    raise InputError(f"The data's rows have {found}. Make each row a pair (input, target), a mapping or a tensor.")


def arguments_for(model: nn.Module, batch: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """The model's arguments. A mapping becomes keywords, with its target only if `forward` accepts it."""
    if type(batch) is list and len(batch) == 2 and type(batch[0]) is Tensor:
        return batch[:1], {}
    inputs, (names, takes_any) = input_and_target(batch)[0], _keywords(type(model).forward)
    if not isinstance(batch, Mapping):  # A forward(self, inputs) gets a pair's mapping whole.
        is_named = isinstance(inputs, Mapping) and len(names) > 1 and all(key in names for key in inputs)
        return ((), inputs) if is_named else ((inputs,), {})
    taken = {key: value for key, value in batch.items() if takes_any or key in names}
    target, forward = _target_key(batch), f"{type(model).__name__}.forward({', '.join(names)})"
    others = [key for key in batch if key != target]
    if len(others) == 1 and names and names[0] not in taken and others[0] not in names:
        return (inputs,), {key: value for key, value in taken.items() if key == target}
    if not any(key in taken for key in others):
        raise InputError(
            f"The data's rows have the keys {', '.join(map(str, batch))}, which become keyword arguments, and "
            f"{forward} takes none of them.\nName its arguments as the keys are, and the target's key label."
        )
    if unread := [str(key) for key in others if key not in taken]:
        warn(f"The model does not get the rows' {', '.join(unread)}, which {forward} does not take.")
    return (), taken


def forward(model: nn.Module, batch: Any) -> tuple[Any, Any]:
    """The model's output, and the target."""
    arguments, named = arguments_for(model, batch)
    return model(*arguments, **named), input_and_target(batch)[1]


def _target_key(batch: Any) -> str | None:
    return next((key for key in TARGET_KEYS if key in batch), None) if isinstance(batch, Mapping) else None


@cache
def _keywords(method: Callable[..., Any]) -> tuple[list[str], bool]:
    """The names of its arguments, and whether it takes any other."""
    found = list(inspect.signature(method).parameters.values())
    names = [one.name for one in found[1:] if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    return names, any(one.kind is one.VAR_KEYWORD for one in found)
