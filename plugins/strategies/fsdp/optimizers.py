"""Whether an optimizer gives a shard the bits that it gives the same rows of a whole tensor."""

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.internals.torch import is_sharded, own_part

from .shards import Shards

# A shard is then one row, which is too short for a CPU's widest vectors. A kernel may round such a tail differently.
COLUMNS = 31
TENSORS, STEPS, LEARNING_RATE = 12, 3, 0.1


def why_inexact(optimizer: Optimizer, shards: Shards) -> str | None:
    """Why the optimizer gives shards other bits, found by trying it on small tensors. All replicas must call this."""
    if inner := next((part for part in vars(optimizer).values() if isinstance(part, Optimizer)), None):
        return why_inexact(inner, shards)
    name = type(optimizer).__name__
    for group in optimizer.param_groups:
        if (like := next(filter(is_sharded, group["params"]), None)) is None:
            continue
        try:
            expected = _trial(optimizer, group, like.dtype, shards, lambda tensor: tensor)
        except Exception:  # It may need much that a copy on other tensors lacks.
            expected = []
        if not expected:
            return f"{name} could not be tried on shards, where its bits may differ"
        pairs = zip(expected, _trial(optimizer, group, like.dtype, shards, shards.cut), strict=True)
        if not all(torch.equal(whole[shards.rows(whole.shape)], own_part(ours)) for whole, ours in pairs):
            remedy = "; set optimizer.fused=false" if group.get("fused") else ""
            return f"{name} rounds a shard of {str(like.dtype).removeprefix('torch.')} unlike a whole tensor{remedy}"
    return None


def _trial(
    optimizer: Optimizer, group: dict[str, Any], dtype: torch.dtype, shards: Shards, place: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    """The weights after a few steps, or none if the copy has not moved them."""

    def draw() -> Tensor:
        return place(torch.randn(shards.group.size, COLUMNS).to(shards.device, dtype))

    # The copy must not reach the real weights, through a list of its own.
    real = {id(weight): nn.Parameter(torch.zeros(1)) for one in optimizer.param_groups for weight in one["params"]}
    # A scheduler has replaced `step`, and hooks would take the trial for the run.
    own = {key: value for key, value in vars(optimizer).items() if key not in ("state", "param_groups", "step")}
    own |= {key: type(value)() for key, value in own.items() if key.endswith("_hooks")}
    trial = object.__new__(type(optimizer))
    vars(trial).update(copy.deepcopy(own, dict(real)), state=defaultdict(dict))
    with torch.random.fork_rng([shards.device] if shards.device.type == "cuda" else []):
        torch.manual_seed(0)
        weights = [nn.Parameter(draw() * LEARNING_RATE) for _ in range(TENSORS)]
        first = weights[0].detach().clone()
        trial.param_groups = [{**copy.deepcopy(group, dict(real)), "params": weights, "lr": LEARNING_RATE}]
        for _ in range(STEPS):
            for weight in weights:
                weight.grad = draw()
            trial.step(closure=lambda: 0.0)
    return [] if torch.equal(own_part(first), own_part(weights[0])) else [weight.detach() for weight in weights]
