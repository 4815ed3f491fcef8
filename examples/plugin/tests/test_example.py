import numpy as np

from runner.contracts import Recipe
from runner.testing import ModelContract, ShardingContract, StrategyContract


class TestGated(ModelContract):
    choice = "gated"


class TestBlocks(ShardingContract):
    choice = "blocks"

    def test_shuffles_whole_blocks(self):
        plan = self.built("sharding.rows=4").plan(range(40), Recipe(8, 2, 0.1, 0.1), 0, True)
        blocks = [rows.tolist() for number in range(5) for rows in plan.slices(number)]
        assert blocks != sorted(blocks) == np.arange(40).reshape(10, 4).tolist()


class TestAllGather(StrategyContract):
    choice = "all_gather"
