from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from runner.contracts import Strategy

from ..ddp import DDP

if TYPE_CHECKING:
    from runner.engine import Experiment


@dataclass(frozen=True)
class FSDP(Strategy):
    """Every replica keeps some rows of each weight, gradient and optimizer state (Zhao et al. 2023)."""

    shards_model = True

    units: Sequence[str] | None = None
    backend: str = "auto"
    min_replicas: int | None = None

    def examine(self, experiment: Experiment) -> None:
        DDP(backend=self.backend).examine(experiment)

    def run(self, experiment: Experiment) -> None:
        from runner.engine import SlicedStrategy, fit

        from ..ddp.group import Group
        from .operations import explaining_unsharded_operations
        from .strategy import ShardedStrategy
        from .units import blocks_of

        blocks_of(experiment.module, self.units)  # A wrong name is refused on one replica too.
        if not experiment.is_sharded:
            return fit(SlicedStrategy(experiment))
        with explaining_unsharded_operations():
            fit(ShardedStrategy(experiment, Group(experiment.process, experiment.device, self.backend), self.units))
