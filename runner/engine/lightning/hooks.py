"""Which of Lightning's hooks the user's code overrides, and which names and arguments they use."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FunctionType
from typing import Any

from pytorch_lightning import Callback, LightningModule

from runner.engine.lightning.replacements import Replacement
from runner.engine.state.code import comes_from, loads_argument, names_read, names_written
from runner.errors import InputError

# These are called inside a slice, and so leave the model alone between steps.
TRANSFER_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")
BETWEEN_STEPS = (
    *(name for name in dir(LightningModule) if name.startswith("on_") and name not in TRANSFER_HOOKS),
    *("optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping", "configure_callbacks"),
)
EVALUATION_BATCH_HOOKS = tuple(
    f"on_{phase}_batch_{edge}" for phase in ("validation", "test") for edge in ("start", "end")
)
LIBRARIES = ("pytorch_lightning", "lightning_fabric", "lightning_utilities", "torch", "runner", "builtins")


def overrides(instance: Any, name: str, base: type = LightningModule) -> bool:
    own = getattr(instance, "__dict__", {}).get(name)
    if (own.displaced if isinstance(own, Replacement) else own) is not None:
        return True
    method = getattr(type(instance), name, None)
    # In a program that calls runner.load, the package lightning keeps its own copies of the base classes.
    return method is not getattr(base, name, None) and not comes_from(method, "lightning.pytorch.core")


def refuse_unservable(module: LightningModule) -> None:
    for step in ("training_step", "validation_step", "test_step"):
        if "dataloader_iter" in inspect.signature(getattr(module, step)).parameters:
            raise InputError(
                f"{type(module).__name__}.{step} takes dataloader_iter, but the plan chooses the rows. Take a batch."
            )


def takes(module: LightningModule, callbacks: Sequence[Any], hook: str, position: int) -> bool:
    """Whether a `hook` uses its argument at `position`, counted without a callback's trainer and module."""
    methods = [(getattr(module, hook), position), *((getattr(one, hook), position + 2) for one in callbacks)]
    return any(loads_argument(method, place) for method, place in methods)


def names_in(
    owners: Sequence[Any], methods: Iterable[str], find: Callable[[CodeType], set[str]] = names_read
) -> set[str]:
    """The names that `find` reports in these methods, and in the user's other methods that they refer to."""
    functions: dict[str, list[FunctionType]] = defaultdict(list)
    for kind in (kind for owner in owners for kind in type(owner).__mro__):
        if not comes_from(kind, *LIBRARIES):
            for name, value in vars(kind).items():
                if isinstance(function := getattr(value, "__func__", value), FunctionType):
                    functions[name].append(inspect.unwrap(function))
    names: set[str] = set()
    pending = list(methods)
    while pending:
        for function in functions.pop(pending.pop(), ()):
            pending += names_read(function.__code__)
            names |= find(function.__code__)
    return names


def names_in_hooks(
    module: LightningModule, callbacks: Sequence[Any], find: Callable[[CodeType], set[str]] = names_read
) -> set[str]:
    hooks = {*BETWEEN_STEPS, *(name for callback in callbacks for name in dir(callback) if name.startswith("on_"))}
    return names_in([module, *callbacks], hooks, find)


def follow_evaluation(module: LightningModule, callbacks: Sequence[Any], runs_whole_step: bool) -> bool:
    """Whether every replica must evaluate every slice, for batch hooks or for a step that depends on their order.

    A step does if it sets an attribute that is read later, or reads a metric's running value.
    """
    for hook in EVALUATION_BATCH_HOOKS:
        if overrides(module, hook) or any(overrides(one, hook, Callback) for one in callbacks):
            return True
    read = names_in_hooks(module, callbacks) | names_in([module], ["training_step"] if runs_whole_step else [])
    steps = ("validation_step", "test_step")
    return bool(names_in([module], steps, names_written) & read) or "compute" in names_in([module], steps)
