"""The summed gradient, of which each replica has some rows."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from runner.engine import Gradients, norms
from runner.internals.torch import is_sharded

from .shards import Shards
from .turns import Turns


class ShardedGradients(Gradients):
    def __init__(self, parameters: Mapping[str, nn.Parameter], shards: Shards, turns: Turns) -> None:
        super().__init__(parameters)
        self._shards, self._turns = shards, turns

    def assign(self, tensors: Mapping[str, Tensor]) -> None:
        """For a sharded parameter, the tensor holds this replica's rows."""
        shapes = {name: weight.shape for name, weight in self.parameters.items() if is_sharded(weight)}
        super().assign(
            {name: self._shards.join(one, shapes[name]) if name in shapes else one for name, one in tensors.items()}
        )

    def add(self, earlier: Mapping[str, Tensor]) -> None:
        """Those from a checkpoint are whole."""
        to_cut = {name for name, one in earlier.items() if is_sharded(self.parameters[name]) and not is_sharded(one)}
        super().add({name: self._shards.cut(one) if name in to_cut else one for name, one in earlier.items()})

    def norms(self) -> dict[str, float]:
        """A norm's bits follow the order of its sum, so each tensor is gathered, by one replica and for that long."""
        held: dict[str, Any] = self._held()
        sharded = sorted((name for name in held if is_sharded(held[name])), key=lambda name: held[name].numel())
        found, group = norms({name: one for name, one in held.items() if not is_sharded(one)}), self._shards.group
        self._turns.meet("take the gradients' norms")
        ours: dict[str, float] = {}
        for first in range(0, len(sharded), group.size):
            names = sharded[first : first + group.size]
            if (whole := self._shards.gather([held[name] for name in names])) is not None:
                ours |= norms({names[group.rank]: whole})
        for theirs in self._turns.exchange(ours, "norms"):
            found |= theirs
        return {name: found[name] for name in held}
