"""The training step across replicas."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from runner import tree
from runner.engine import Contribution, Experiment, Scores, SlicedStrategy, Work
from runner.shares import even_ranges

from .group import Group
from .ordered_sum import OrderedSum
from .overlapped import OverlappedContributor


class ReplicaStrategy(SlicedStrategy):
    def __init__(self, experiment: Experiment, group: Group) -> None:
        super().__init__(experiment)
        self.group = group
        self.global_rank, self.world_size = group.rank, group.size
        self.local_rank = experiment.process.assignment.local_rank
        self.contributor = experiment.contributor
        if experiment.config["parity"] == "fast" and group.size > 1:
            self.contributor = OverlappedContributor(experiment.contributor, group)
        self._sums: dict[str, OrderedSum] = {}

    def total(self, work: Work) -> tuple[Work, Contribution]:
        if self.world_size == 1:
            return super().total(work)
        count = len(work.slices)
        spans = [tree.subtrees(held, count) for held in even_ranges(count, self.world_size)]
        parts = list(self.contributor.contribute(work, self.held(count), self.global_rank).values())
        trained = {name: weight for name, weight in self.contributor.parameters.items() if weight.requires_grad}
        if isinstance(self.contributor, OverlappedContributor):
            used, gradients = self.contributor.used, self.contributor.summed()
        else:
            used = {name for part in parts for name in part.gradients}
            gradients = self._sum("gradients", trained, [part.gradients for part in parts], spans)

        # Among a few replicas the changed buffers travel in the step's message. Among many they are summed.
        mesh = self.group.mesh
        averaged = [{} if mesh else _pop_averaged(part.buffers) for part in parts]
        ours = {
            "parts": [{**vars(part), "gradients": {}} for part in parts],
            "unused": [name for name in trained if name not in used],
            "wishes": list(self.wishes()),
        }
        messages = mesh.gather(ours) if mesh else self.group.gather(ours, "step")
        total = tree.finish(_by_span(spans, [one["parts"] for one in messages], Contribution), count, Contribution.add)
        unused = set.intersection(*(set(message["unused"]) for message in messages))
        total.gradients = {name: value for name, value in gradients.items() if name not in unused}
        if missing := sorted(total.buffer_rows.keys() - total.buffers.keys()):
            buffers = self.contributor.buffers.current()
            like = {
                name: buffers[name].to("meta", torch.promote_types(buffers[name].dtype, torch.float64))
                for name in missing
            }
            total.buffers |= self._sum("buffers", like, averaged, spans)
        self.agreed = {wish for message in messages for wish in message["wishes"]}
        return work, total

    def scores(self, split: str) -> Mapping[tree.Span, Scores]:
        count = self.experiment.evaluator.plans[split].count
        ours = self.experiment.evaluator.score(split, self.held(count))
        spans = [tree.subtrees(held, count) for held in even_ranges(count, self.world_size)]
        return _by_span(spans, self.group.gather([vars(part) for part in ours.values()], split), Scores)

    def gather(self, value: Any) -> list[Any]:
        return self.group.gather(value)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self.group.broadcast(obj, src)

    def _sum(self, kind: str, like: Mapping[str, torch.Tensor], ours: Any, spans: Any) -> dict[str, torch.Tensor]:
        if kind not in self._sums or self._sums[kind].names != list(like):
            self._sums[kind] = OrderedSum(self.group, like)
        return self._sums[kind].total(ours, spans)


def _by_span(
    spans: Sequence[Sequence[tree.Span]], messages: Sequence[Sequence[Any]], kind: Any
) -> dict[tree.Span, Any]:
    return {
        span: kind.from_plain(part)
        for held, parts in zip(spans, messages, strict=True)
        for span, part in zip(held, parts, strict=True)
    }


def _pop_averaged(buffers: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: buffers.pop(name) for name, value in list(buffers.items()) if value.is_floating_point()}
