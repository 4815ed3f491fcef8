"""Finding a model's repeated blocks, which are the units of sharding and of activation checkpointing."""

from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn

from runner.errors import InputError, suggest


def repeated_blocks(
    model: nn.Module, classes: Sequence[str] | None = None, setting: str = "The list of blocks"
) -> list[nn.Module]:
    """The outermost modules with parameters that share their class with a neighbour in a ModuleList or a Sequential.

    Given `classes`, it is instead every module whose class or base class has one of those names, even inside another.
    Each comes once, and before those inside it. `setting` says in an error where the names came from.
    """
    if classes is None:
        return list(dict.fromkeys(_repeated(model)))
    names = {part: {kind.__name__ for kind in type(part).__mro__} for part in model.modules()}
    for name in classes:
        if not any(name in own for own in names.values()):
            found = {type(part).__name__ for part in names if _has_parameters(part) and not _is_holder(part)}
            raise InputError(f"{setting} names {name}, and the model has no such module. {suggest(name, found)}")
    return [part for part, own in names.items() if not own.isdisjoint(classes)]


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    listed = list(_members(module)) if isinstance(module, nn.ModuleList | nn.Sequential) else []
    counts = Counter(type(part) for part in listed if _has_parameters(part) and not _is_holder(part))
    for member in filter(_has_parameters, listed or module.children()):
        if counts[type(member)] > 1:
            yield member
        else:
            yield from _repeated(member)


def _members(container: nn.ModuleList | nn.Sequential) -> Iterator[nn.Module]:
    """The container's modules, with nested ModuleLists flattened, since a list is never called itself."""
    for part in container:
        if part is not None:
            yield from _members(part) if isinstance(part, nn.ModuleList) else [part]


def _is_holder(module: nn.Module) -> bool:
    """Whether the module is a pure container with no forward pass, such as a ModuleDict."""
    return type(module).forward is nn.Module.forward


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
