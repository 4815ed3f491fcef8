"""A strategy that does not pass the control flags on."""

from runner.contracts import Strategy
from runner.engine import SlicedStrategy, fit


class Deaf(Strategy):
    def run(self, experiment):
        fit(DeafStep(experiment))


class DeafStep(SlicedStrategy):
    def combine(self, work, ours):
        (total,) = ours.values()
        return work, total
