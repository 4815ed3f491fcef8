"""The training step across replicas."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from runner import tree
from runner.engine import (
    Contribution,
    Experiment,
    Scores,
    SlicedStrategy,
    Tensors,
    Work,
    clones,
    compare_frozen,
    digest,
)
from runner.internals.torch import default_group
from runner.plan import even_ranges

from .group import Group
from .overlapped import OverlappedExecutor
from .reduction.ordered_sum import EarlySum, OrderedSum
from .reduction.routes import Spans

# Each sliced network has buffers of its own for its sum.
MAX_KEPT_SUMS = 128


class GroupStrategy(SlicedStrategy):
    """The base of DDP and FSDP: every replica runs a Trainer, and they communicate through a `Group`."""

    def __init__(self, experiment: Experiment, group: Group) -> None:
        super().__init__(experiment)
        self.group = group
        self.global_rank, self.world_size = group.rank, group.size
        self.local_rank = experiment.process.assignment.local_rank
        self._has_stepped = False

    def scores(self, split: str) -> Mapping[tree.Span, Scores]:
        count = self.experiment.evaluator.plans[split].count
        ours = self.experiment.evaluator.score(split, even_ranges(count, self.world_size)[self.global_rank])
        self._before_collective()
        return _by_span(self._spans(count), self.group.gather([vars(part) for part in ours.values()], split), Scores)

    def gather(self, value: Any) -> list[Any]:
        self._before_collective()
        return self.group.gather(value)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        self._before_collective()
        return self.group.broadcast(obj, src)

    def _before_collective(self) -> None:
        """FSDP waits here until no other replica needs this one's shards."""

    def _check_frozen_parameters(self) -> None:
        # Once training has begun, only hooks can freeze or unfreeze parameters.
        if self.world_size > 1 and (self.experiment.has_hooks or not self._has_stepped):
            compare_frozen(self)
        self._has_stepped = True

    def _spans(self, count: int) -> Spans:
        return [tree.subtrees(held, count) for held in even_ranges(count, self.world_size)]


class ReplicaStrategy(GroupStrategy):
    """DDP: every replica holds the whole model, and gets the sum of all replicas' gradients."""

    def __init__(self, experiment: Experiment, group: Group) -> None:
        super().__init__(experiment, group)
        self._overlapped: OverlappedExecutor | None = None
        if experiment.config["parity"] == "fast" and group.size > 1 and not experiment.runs_whole_step:
            self.slice_runner.executor = self._overlapped = OverlappedExecutor(self.slice_runner, group)
        self.slice_runner.sums_on_host = group.device.type == "cpu" and (group.size > 1 or self.process.regroups)
        self._sums: dict[str, OrderedSum] = {}

    def contribute(self, work: Work) -> Mapping[tree.Span, Contribution]:
        self._check_frozen_parameters()
        if self.world_size == 1 or self._overlapped:
            return super().contribute(work)
        with self._early_sum().following(self.slice_runner, self._spans(len(work.slices))):
            return super().contribute(work)

    def combine(self, work: Work, ours: Mapping[tree.Span, Contribution]) -> tuple[Work, Contribution]:
        if self.world_size == 1:
            return super().combine(work, ours)
        count, parts = len(work.slices), list(ours.values())
        spans = self._spans(count)
        gradients, unused = self._sum_gradients(parts, spans)

        # Among a few replicas the changed buffers travel in the step's message. Among many they are summed apart.
        averaged = [{} if self.group.mesh else _pop_averaged(part.buffers) for part in parts]
        own = {"parts": [vars(part) for part in parts], "unused": unused, "flags": list(self.local_flags())}
        early = self._sums.get("gradients")
        own["outdated"] = early.outdated if isinstance(early, EarlySum) else []
        messages = self.group.exchange(own, "step")
        if isinstance(early, EarlySum):
            early.repeat(sorted({number for message in messages for number in message["outdated"]}), spans)

        total = tree.finish(_by_span(spans, [one["parts"] for one in messages], Contribution), count, Contribution.add)
        unused_by_all = set.intersection(*(set(message["unused"]) for message in messages))
        total.gradients = {name: value for name, value in gradients.items() if name not in unused_by_all}
        if missing := sorted(total.buffer_rows.keys() - total.buffers.keys()):
            total.buffers |= self._sum_buffers(missing, averaged, spans)
        self.flags = {flag for message in messages for flag in message["flags"]}
        return work, total

    def exchange(self, value: Any) -> list[Any]:
        return self.group.exchange(value, "exchange") if self.world_size > 1 else [value]

    def sum_gradients(self, work: Work, ours: Mapping[tree.Span, Tensors], names: Sequence[str]) -> Tensors:
        if self.world_size == 1:
            return super().sum_gradients(work, ours, names)
        like: Tensors = {name: self.slice_runner.parameters[name] for name in names}
        kind = digest(names)
        if kind not in self._sums and len(self._sums) >= MAX_KEPT_SUMS:
            del self._sums[next(iter(self._sums))]
        with default_group(self.group.world):
            summed = self._sum(kind, like, list(ours.values()), self._spans(len(work.slices)))
        return dict(zip(names, clones([summed[name] for name in names]), strict=True))

    def _trained(self) -> Tensors:
        return {name: weight for name, weight in self.slice_runner.parameters.items() if weight.requires_grad}

    def _early_sum(self) -> EarlySum:
        early, trained = self._sums.get("gradients"), self._trained()
        if not isinstance(early, EarlySum) or early.names != list(trained):
            early = self._sums["gradients"] = EarlySum(self.group, trained)
        return early

    def _sum_gradients(self, parts: Sequence[Contribution], spans: Spans) -> tuple[Tensors, list[str]]:
        """Sum the gradients of `parts`, consuming them. Also returns the parameters that this replica did not use."""
        trained = self._trained()
        if self._overlapped:
            used, gradients = self._overlapped.used, self._overlapped.summed()
        else:
            used, ours = {name for part in parts for name in part.gradients}, [part.gradients for part in parts]
            gradients = self._sums["gradients"].total(ours, spans)
            if unfrozen := {name: weight for name, weight in trained.items() if name not in gradients}:  # By the step.
                gradients |= self._sum("unfrozen", unfrozen, ours, spans)
        for part in parts:
            part.gradients = {}
        return gradients, [name for name in {**trained, **gradients} if name not in used]

    def _sum_buffers(self, names: Sequence[str], ours: Sequence[Tensors], spans: Spans) -> Tensors:
        buffers = self.slice_runner.buffers.current()
        like = {
            name: buffers[name].to("meta", torch.promote_types(buffers[name].dtype, torch.float64)) for name in names
        }
        return self._sum("buffers", like, ours, spans)

    def _sum(self, kind: str, like: Tensors, ours: Sequence[Tensors], spans: Spans) -> Tensors:
        if kind not in self._sums or self._sums[kind].names != list(like):
            self._sums[kind] = OrderedSum(self.group, like)
        return self._sums[kind].total(ours, spans)


def _by_span(spans: Spans, messages: Sequence[Sequence[Any]], kind: Any) -> dict[tree.Span, Any]:
    return {
        span: kind.from_plain(part)
        for held, parts in zip(spans, messages, strict=True)
        for span, part in zip(held, parts, strict=True)
    }


def _pop_averaged(buffers: Tensors) -> Tensors:
    return {name: buffers.pop(name) for name, value in list(buffers.items()) if value.is_floating_point()}
