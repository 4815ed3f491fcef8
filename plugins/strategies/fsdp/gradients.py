"""The summed gradient, of which each replica has some rows."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from runner.engine import Gradients, Tensors, device_norms, norms, to_host
from runner.internals.torch import is_sharded

from .scheduling import CollectiveScheduler
from .shards import Shards


class ShardedGradients(Gradients):
    def __init__(self, parameters: Mapping[str, nn.Parameter], shards: Shards, scheduler: CollectiveScheduler) -> None:
        super().__init__(parameters)
        self._shards, self._scheduler = shards, scheduler

    def assign(self, tensors: Mapping[str, Tensor]) -> None:
        """Set each parameter's `grad`. For a sharded parameter, the tensor holds this replica's rows."""
        shapes = {name: weight.shape for name, weight in self.parameters.items() if is_sharded(weight)}
        super().assign(
            {name: self._shards.join(one, shapes[name]) if name in shapes else one for name, one in tensors.items()}
        )

    def add(self, earlier: Mapping[str, Tensor]) -> None:
        """Add earlier gradients. Those from a checkpoint are whole, and are sharded first."""
        to_cut = {name for name, one in earlier.items() if is_sharded(self.parameters[name]) and not is_sharded(one)}
        super().add({name: self._shards.cut(one) if name in to_cut else one for name, one in earlier.items()})

    def norms(self) -> dict[str, float]:
        """Each tensor's norm. One replica briefly gathers each, since a norm's bits depend on the order of its sum."""
        held = self._held()
        sharded = sorted((name for name in held if is_sharded(held[name])), key=lambda name: held[name].numel())
        found = norms({name: one for name, one in held.items() if not is_sharded(one)})
        found |= self._of_whole_tensors(sharded, lambda named: device_norms(named)[0])
        if overflowed := [name for name in sharded if not math.isfinite(found[name])]:
            found |= self._of_whole_tensors(overflowed, lambda named: norms(named).popitem()[1])
        return {name: found[name] for name in held}

    def _of_whole_tensors(self, names: Sequence[str], norm: Callable[[Tensors], Any]) -> dict[str, float]:
        held: dict[str, Any] = self._held()
        group, ours = self._shards.group, {}
        self._scheduler.meet("take the gradients' norms")
        for first in range(0, len(names), group.size):
            turn = names[first : first + group.size]
            if (whole := self._shards.gather([held[name] for name in turn])) is not None:
                ours[turn[group.rank]] = norm({turn[group.rank]: whole})
        messages = group.exchange({name: float(value) for name, value in to_host(ours).items()}, "norms")
        return {name: value for message in messages for name, value in message.items()}
