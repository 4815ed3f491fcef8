"""strategy=all_gather: each replica sends its sums to all others, in one exchange a step. It suits small models."""

from __future__ import annotations

from typing import TYPE_CHECKING

from runner.contracts import Strategy

if TYPE_CHECKING:
    from runner.engine import Experiment


class AllGather(Strategy):
    lets_slices_meet = True

    def run(self, experiment: Experiment) -> None:
        # These import torch, which only a training process should wait for.
        from runner.engine import fit

        from .exchange import Exchange

        fit(Exchange(experiment))
