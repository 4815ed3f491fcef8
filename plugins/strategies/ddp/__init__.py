from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from runner.contracts import Strategy

if TYPE_CHECKING:
    from runner.engine import Experiment


@dataclass(frozen=True)
class DDP(Strategy):
    """Every replica holds the whole model, computes its share of the slices and makes the same update."""

    lets_slices_meet = True

    backend: str = "auto"
    min_replicas: int | None = None

    def regroups(self, experiment: Experiment) -> bool:
        # torch's own sums cannot be abandoned.
        return experiment.config["parity"] == "exact" and self.backend != "nccl"

    def examine(self, experiment: Experiment) -> None:
        from .checks import time_links
        from .group import Group

        group = Group(experiment.process, experiment.device, self.backend)
        time_links(experiment.process, group.tensors, group.device)

    def run(self, experiment: Experiment) -> None:
        from runner.engine import fit
        from runner.internals.torch import default_group

        from .elastic import ElasticStrategy
        from .group import Group
        from .regrouping import RegroupingGroup
        from .strategy import ReplicaStrategy

        if experiment.process.regroups:
            fit(ElasticStrategy(experiment, RegroupingGroup(experiment.process)))
            return
        strategy = ReplicaStrategy(experiment, Group(experiment.process, experiment.device, self.backend))
        # Whole steps and their hooks run as on one device, whatever library asks.
        with default_group(None) if experiment.runs_whole_step else nullcontext():
            fit(strategy)
