"""The suites for scaling rules and schedules."""

import math

from runner.config.build import build
from runner.contracts import Recipe, Schedule
from runner.engine.assembly.optimizers import with_horizon
from runner.testing.base import Contract, TorchFreeContract

BASE = Recipe(size=12, slices=3, lr=0.5, warmup_from=0.5)


class ScalingContract(TorchFreeContract):
    group = "scaling"

    def test_gives_a_recipe_that_can_be_trained(self) -> None:
        for nodes in (1, 4):
            recipe = self.built("strategy=ddp", f"trainer.nodes={nodes}").apply(BASE)
            assert all(type(count) is int for count in (recipe.size, recipe.slices, recipe.warmup_steps))
            assert 1 <= recipe.slices <= recipe.size and recipe.warmup_steps >= 0
            assert 0 < recipe.lr < math.inf and 0 <= recipe.warmup_from < math.inf

    def test_keeps_no_state(self) -> None:
        rule = self.built("strategy=ddp", "trainer.nodes=4")
        assert rule.apply(BASE) == rule.apply(BASE) == self.built("strategy=ddp", "trainer.nodes=4").apply(BASE)

    def test_the_factor_replays_several_replicas_on_one(self) -> None:
        four = self.built("strategy=ddp", "trainer.nodes=4").apply(BASE)
        assert self.built("scaling.factor=4").apply(BASE) == four


class SchedulerContract(Contract):
    group = "scheduler"
    steps = 50

    def schedule(self) -> Schedule:
        return build("scheduler", with_horizon(self.config()["scheduler"], self.steps))

    def test_gives_finite_multiples_also_past_its_horizon(self) -> None:
        rates = list(map(self.schedule(), range(3 * self.steps)))  # A finished run can be made longer.
        assert all(0 <= rate < math.inf for rate in rates) and any(rates)

    def test_depends_on_the_step_alone(self) -> None:
        """A resumed run asks for a late step first."""
        forwards = list(map(self.schedule(), range(self.steps)))
        assert list(map(self.schedule(), reversed(range(self.steps)))) == forwards[::-1]
