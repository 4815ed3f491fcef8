"""sharding=blocks: shuffle runs of neighbouring rows, for storage that is slow to seek."""

from collections.abc import Sized
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from runner.contracts import Recipe
from runner.plan import Plan, RowPlan, Rows, permutation


@dataclass(frozen=True)
class Blocks:
    rows: int

    def plan(self, data: Sized, recipe: Recipe, seed: int, shuffle: bool) -> Plan:
        return BlockPlan(len(data), recipe, seed, self.rows) if shuffle else RowPlan(len(data), recipe, seed, False)


class BlockPlan(RowPlan):
    """The unshuffled plan cuts an epoch into slices of places, and this says which row stands in each place."""

    def __init__(self, rows: int, recipe: Recipe, seed: int, block: int) -> None:
        super().__init__(rows, recipe, seed, shuffle=False)
        self.name = f"blocks of {block}"
        self.blocks = np.split(np.arange(rows), range(block, rows, block))
        self.order = lru_cache(maxsize=2)(self._shuffled)

    def slices(self, number: int) -> list[Rows]:
        order = self.order(number // self.steps_per_epoch)
        return [order[places] for places in super().slices(number)]

    def _shuffled(self, epoch: int) -> Rows:
        return np.concatenate([self.blocks[index] for index in permutation(len(self.blocks), self.seed, epoch)])
