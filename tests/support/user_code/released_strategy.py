"""A strategy as the first release had its users write one. It is never brought up to date."""

from collections.abc import Mapping
from typing import Any

from runner import tree
from runner.contracts import Strategy
from runner.engine import Contribution, Experiment, Scores, SlicedStrategy, Work, fit
from runner.plugins.strategies.ddp.group import Group


class AllGather(Strategy):
    def run(self, experiment: Experiment) -> None:
        assert experiment.arithmetic.replicas == len(experiment.process.assignment.members)
        fit(Exchange(experiment))


class Exchange(SlicedStrategy):
    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment)
        self.group = Group(experiment.process, experiment.device)
        self.global_rank, self.world_size = self.group.rank, self.group.size
        self.local_rank = experiment.process.assignment.local_rank

    def total(self, work: Work) -> tuple[Work, Contribution]:
        if self.world_size == 1:
            return super().total(work)
        count = len(work.slices)
        ours = self.experiment.contributor.contribute(work, self.held(count), self.global_rank)
        messages = self.group.gather({"parts": _plain(ours), "wishes": list(self.wishes())}, "step")
        self.agreed = {wish for message in messages for wish in message["wishes"]}
        parts = {tuple(span): Contribution.from_plain(part) for one in messages for span, part in one["parts"]}
        total = tree.finish(parts, count, Contribution.add)
        total.gradients = {name: value.to(self.root_device) for name, value in total.gradients.items()}
        return work, total

    def scores(self, split: str) -> Mapping[tree.Span, Scores]:
        evaluator = self.experiment.evaluator
        ours = evaluator.score(split, self.held(evaluator.plans[split].count))
        return {tuple(span): Scores.from_plain(part) for one in self.gather(_plain(ours)) for span, part in one}

    def gather(self, value: Any) -> list[Any]:
        return self.group.gather(value)


def _plain(parts: Mapping[tree.Span, Any]) -> list[Any]:
    return [[list(span), vars(part)] for span, part in parts.items()]
