"""The masks of torch.nn.utils.prune, which a newly built model lacks and ModelPruning leaves out of a checkpoint."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import prune

Pruned = Mapping[str, list[Tensor]]
"""By the name that each weight had before it was pruned: all of its values, and its mask."""


def capture(module: nn.Module) -> Pruned:
    if not prune.is_pruned(module):
        return {}
    buffers = dict(module.named_buffers())
    weights = {name[:-5]: weight for name, weight in module.named_parameters() if name.endswith("_orig")}
    return {name: [one.detach(), buffers[f"{name}_mask"]] for name, one in weights.items() if f"{name}_mask" in buffers}


def fit_to(module: nn.Module, state_dict: dict[str, Any], pruned: Pruned) -> None:
    """Give a checkpoint's weights the names that they have in a model which is not pruned yet."""
    for name in pruned.keys() & module.state_dict().keys() if pruned else ():
        state_dict[name] = pruned[name][0]
        state_dict.pop(f"{name}_orig", None)
        state_dict.pop(f"{name}_mask", None)


def detach(module: nn.Module) -> None:
    """Detach pruned weights. ModelPruning copies layers before evaluation, which fails for a weight with a graph."""
    for owner, _, name in (path.rpartition(".") for path in capture(module)):
        setattr(layer := module.get_submodule(owner), name, getattr(layer, name).detach())


def restore(module: nn.Module, pruned: Pruned) -> None:
    for path, (values, mask) in pruned.items():
        owner, _, name = path.rpartition(".")
        if not hasattr(layer := module.get_submodule(owner), f"{name}_orig"):
            prune.identity(layer, name)
        getattr(layer, f"{name}_orig").data.copy_(values)
        getattr(layer, f"{name}_mask").copy_(mask)
