"""One step of all slices. Each runs until its next meeting, and when all have arrived, on every replica, they meet."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from runner import tree
from runner.comm import wire
from runner.engine.data.loader import Work
from runner.engine.device.randomness import seed_all
from runner.engine.device.transfer import clones
from runner.engine.ranks.manual import Action
from runner.engine.ranks.rank import Meeting, Rank, accumulate
from runner.engine.ranks.threads import Abandoned, Turns
from runner.engine.ranks.views import Model, Rates, View
from runner.engine.step.contribution import Contributor, Pass, Tensors, add_tensors
from runner.engine.step.gradients import norms, not_finite
from runner.engine.step.rewrites import Rewrites, Written, add_written
from runner.errors import InputError, RunError
from runner.internals.torch import multiply_each, version
from runner.seeds import Purpose, derive

END, CLOSURE_END = "the end of the step", "the end of a closure"
RUN_CLOSURE: Any = object()


class Peers(Protocol):
    """The other replicas. `SlicedStrategy` describes each part."""

    def exchange(self, value: Any) -> list[Any]: ...

    def sum_gradients(self, work: Work, ours: Mapping[tree.Span, Tensors], names: Sequence[str]) -> Tensors: ...

    def around_backward(self, loss: Tensor, assign: Callable[[], None]) -> None: ...


@dataclass
class Arrivals:
    """Of the slices under one node of the tree."""

    places: dict[str, tuple[int, str]] = field(default_factory=dict)
    """Each call at which a slice waits, with the first that does, and its line."""
    values: list[list[Any]] = field(default_factory=list)
    """Pairs of a slice and what it brought for the others."""
    written: Written = field(default_factory=dict)
    own_norms: list[dict[str, float]] = field(default_factory=list)
    """For each slice, those of the gradients that its step has set itself."""
    gradients: Tensors = field(default_factory=dict)

    def add(self, later: "Arrivals") -> "Arrivals":
        self.places = later.places | self.places
        self.values += later.values
        self.own_norms += later.own_norms
        add_written(self.written, later.written)
        add_tensors(self.gradients, later.gradients)
        return self


class ThreadRank(Rank):
    def __init__(self, index: int, count: int, share: float, turns: Turns, view: View) -> None:
        super().__init__(index, count, share)
        self.turns, self.view, self.grown = turns, view, view.grown
        self.meeting: Meeting | None = None
        self.given: list[tuple[Tensor | None, int | None]] = []
        """The gradients as the slices last agreed on them, each with its version."""

    def wait(self, meeting: Meeting) -> Any:
        answer = self.turns.pause(meeting)
        while answer is RUN_CLOSURE:
            with torch.enable_grad():
                loss = meeting.content.closure()
            answer = self.turns.pause(Meeting(CLOSURE_END, CLOSURE_END, loss))
        return answer


class World:
    """With no `peers` this is a rehearsal: all slices are here, and nothing that happens once is done."""

    def __init__(
        self, contributor: Contributor, work: Work, held: range, peers: Peers | None, optimizers: Sequence[Optimizer]
    ) -> None:
        self._optimizers = optimizers
        self._contributor, self._work, self._held, self._peers = contributor, work, held, peers
        self._model = Model(contributor.learner.module, list(contributor.parameters.values()))
        self._rewrites = Rewrites(contributor.parameters, contributor.buffers, contributor.rewrites.names)
        self._count = len(work.slices)
        self._ranks: dict[int, ThreadRank] = {}
        self._answers: dict[int, Any] = {}
        self._meetings = 0
        self._shared: list[Tensor | None] | None = None
        """The model's gradients, if each rank is still to be given them."""
        self._spares: list[Tensor | None] | None = None
        self.rehearsed: Tensors = {}

    def run(
        self, threads: Sequence[Turns], body: Callable[[int], Pass], gradients: Sequence[Tensor | None] | None
    ) -> tuple[dict[tree.Span, Tensors], dict[int, Pass]]:
        """`gradients` are those that a manual step begins with, and the model is left with its last."""
        work, scale = self._work, self._contributor.precision.scale
        # A replica without a slice follows slice 0, so that it makes every update that the others make.
        for index, turns in zip(self._held or [0], threads, strict=False):
            share = scale * len(work.slices[index]) / work.rows
            self._ranks[index] = rank = ThreadRank(index, self._count, share, turns, View(self._model))
            self._answers[index] = partial(_run_as, rank, body)
        self._shared = None if gradients is None else list(gradients)
        try:
            parts, _ = self._until(END)
        finally:
            for rank in self._ranks.values():
                self._abandon(rank)
        next(iter(self._ranks.values())).view.adopt()
        self._model.set_gradients(self._own_gradients() if gradients is not None else [None] * len(self._model.trained))
        passes = {index: rank.meeting.content for index, rank in self._ranks.items() if rank.meeting and self._held}
        return {span: part.gradients for span, part in parts.items()}, passes

    def _until(self, end: str) -> tuple[dict[tree.Span, Arrivals], list[Any]]:
        while True:
            parts = self._take_turns()
            values, names = self._exchange(parts)
            meeting = next(iter(self._ranks.values())).meeting
            assert meeting
            if meeting.kind == end:
                return parts, values
            answer = values
            if meeting.kind == "backward":
                self._sum({span: part.gradients for span, part in parts.items()}, names, values)
            elif meeting.kind == "once":
                answer = self._do_once(meeting.content)
            self._answers = dict.fromkeys(self._ranks, answer)

    def _take_turns(self) -> dict[tree.Span, Arrivals]:
        """Each slice runs to its next meeting, from the same weights and rates."""
        self._rewrites.begin_step()
        rates = Rates(self._optimizers)
        left: list[list[dict[str, Any]]] = []

        def take_turn(index: int) -> Arrivals:
            try:
                return self._take_turn(index)
            finally:
                left.append(rates.take())

        parts = {span: tree.fold(span, take_turn, Arrivals.add) for span in tree.subtrees(self._held, self._count)}
        if not self._held:
            take_turn(0)
        rates.commit(left[0])
        self._shared = self._spares = None
        return parts

    def _take_turn(self, index: int) -> Arrivals:
        rank, answer = self._ranks[index], self._answers.pop(index)
        self._contributor.tick()
        if self._shared is not None:
            rank.view.gradients = self._gradients_for(index)
            rank.given = [(one, None if one is None else version(one)) for one in rank.view.gradients]
        versions = [version(one) for one in rank.view.gradients if one is not None]
        given = [one for one in rank.view.gradients if one is not None]
        rank.view.enter()
        meeting = None
        try:
            meeting = rank.turns.resume(answer) if rank.meeting else rank.turns.start(answer)
        finally:
            rank.view.leave(for_good=meeting is None or meeting.kind == END)
        if versions != list(map(version, given)):
            self._spares = None
        arrivals = Arrivals(
            {meeting.call: (index, meeting.line)}, written=self._rewrites.take(len(self._work.slices[index]))
        )
        if meeting.kind == "gather":  # From here on, a change to the copies that slices share may be another's.
            rank.given = [(one, None) for one, _ in rank.given]
        elif self._contributor.is_manual:
            arrivals.own_norms = [own := self._own_norms(rank)]
            self._spares = None if own else self._spares
        if meeting.kind == END:
            arrivals.gradients = meeting.content.gradients
            meeting = meeting._replace(content=meeting.content._replace(gradients={}))
        elif meeting.kind == "backward":
            arrivals.gradients, arrivals.values = meeting.content[0], [[index, meeting.content[1]]]
            meeting = meeting._replace(content=None)
        elif meeting.kind != "once":
            arrivals.values = [[index, meeting.content]]
        rank.meeting = meeting
        return arrivals

    def _own_norms(self, rank: ThreadRank) -> dict[str, float]:
        found = zip(self._contributor.parameters, rank.view.gradients, rank.given, strict=True)
        changed = {
            name: now
            for name, now, (given, its_version) in found
            if now is not None and (now is not given or its_version not in (None, version(now)))
        }
        return {name: norm for name, norm in norms(changed).items() if math.isfinite(norm)} if changed else {}

    def _gradients_for(self, index: int) -> Sequence[Tensor | None]:
        """The last rank has the model's own. The others have copies, since each may clip or scale them."""
        assert self._shared is not None
        if index == max(self._ranks):
            return self._shared
        if self._spares is None:
            copies = iter(clones([one for one in self._shared if one is not None]))
            self._spares = [None if one is None else next(copies) for one in self._shared]
        return self._spares

    def _own_gradients(self) -> list[Tensor | None]:
        return list(self._shared or self._ranks[max(self._ranks)].view.gradients)

    def _exchange(self, parts: Mapping[tree.Span, Arrivals]) -> tuple[list[Any], list[str]]:
        """Every slice's value, and the parameters that any has a gradient for. What they wrote is committed."""
        ours = [
            [span, part.places, part.values, part.written, part.own_norms, list(part.gradients)]
            for span, part in parts.items()
        ]
        try:
            messages = self._peers.exchange(ours) if self._peers else [ours]
        except TypeError as error:
            raise InputError(f"A step gathers a value that cannot be sent. {error}") from error
        nodes: list[Any] = [node for message in messages for node in message]
        total = tree.finish({tuple(span): Arrivals(*rest[:4]) for span, *rest in nodes}, self._count, Arrivals.add)
        if len(total.places) > 1:
            lines = sorted(f"  slice {index} is at {call}{line}" for call, (index, line) in total.places.items())
            raise RunError(
                "\n".join(["The slices of a step wait for each other in different places:", *lines])
                + "\nEvery slice must make the same calls in the same order, as DDP's ranks must."
            )
        _refuse_own_gradients(total.own_norms)
        self._rewrites.commit(total.written, mid_step=True)
        used = {name for *_, names in nodes for name in names}
        values = [wire.as_received(value) for _, value in sorted(total.values, key=lambda pair: pair[0])]
        return values, [name for name in self._contributor.parameters if name in used]

    def _sum(self, ours: Mapping[tree.Span, Tensors], names: Sequence[str], losses: Sequence[Tensor]) -> None:
        summed = self._peers.sum_gradients(self._work, ours, names) if self._peers else ours[0, self._count]
        if (scale := self._contributor.precision.scale) != 1 and summed:
            multiply_each(list(summed.values()), 1 / scale)
        assign = partial(accumulate, self._contributor.parameters, summed)
        self._model.set_gradients(self._own_gradients())
        if self._peers:
            self._seed_between_turns()
            with self._between_turns():
                self._peers.around_backward(self._mean(losses), assign)
        else:
            add_tensors(self.rehearsed, {name: gradient.clone() for name, gradient in summed.items()})
            assign()
        self._shared = self._model.gradients()

    @contextmanager
    def _between_turns(self) -> Iterator[None]:
        with self._contributor.rewrites.excused(), self._model.passing_on([one.view for one in self._ranks.values()]):
            yield

    def _seed_between_turns(self) -> None:
        """Hooks and optimizers may draw, and the generators hold the state of this replica's last slice."""
        self._meetings += 1
        seed = derive(self._contributor.seed, Purpose.UPDATE, self._work.number + 1, self._meetings)
        seed_all(seed, self._contributor.precision.device)

    def _do_once(self, action: Action) -> Any:
        def closure() -> Tensor | None:
            self._answers, self._shared = dict.fromkeys(self._ranks, RUN_CLOSURE), self._model.gradients()
            with self._contributor.rewrites.guarding():
                _, losses = self._until(CLOSURE_END)
            self._model.set_gradients(self._own_gradients())
            self._seed_between_turns()
            return None if losses[0] is None else self._mean(losses)

        self._model.set_gradients(self._own_gradients())
        self._seed_between_turns()
        with self._between_turns():
            if self._peers is None:
                result = closure() if action.closure else None
            elif action.optimizer and not action.closure and self._overflowed(action.optimizer):
                result = None
            else:
                result = action.call(closure if action.closure else None)
        self._shared = self._model.gradients()
        return result

    def _overflowed(self, optimizer: Any) -> bool:
        precision, updated = self._contributor.precision, {w for one in optimizer.param_groups for w in one["params"]}
        named = self._contributor.parameters.items()
        found = list(not_finite(norms({name: w.grad for name, w in named if w.grad is not None and w in updated})))
        if found and not precision.can_back_off:
            raise RunError(
                f"The gradient of {found[0]} is not finite in batch {self._work.number + 1}, and was not applied.\n"
                "Lower the rate, or clip the gradients."
            )
        precision.update_scale(bool(found))
        return bool(found)

    def _mean(self, losses: Sequence[Any]) -> Tensor:
        weighted = (float(loss) * len(rows) for loss, rows in zip(losses, self._work.slices, strict=True))
        return torch.tensor(math.fsum(weighted) / self._work.rows, dtype=torch.float64)

    def _abandon(self, rank: ThreadRank) -> None:
        if rank.turns.is_busy:
            rank.view.enter()
            with suppress(Abandoned, Exception):
                rank.turns.resume(Abandoned())
            rank.view.leave(for_good=True)


def _refuse_own_gradients(everyones: Sequence[dict[str, float]]) -> None:
    """The update takes one slice's gradients, which is right only if all have the same."""
    for own in everyones[1:]:
        pairs = {name: (own.get(name, 0.0), everyones[0].get(name, 0.0)) for name in own | everyones[0]}
        # A norm's last bits may depend on where in memory its tensor lies.
        if names := [name for name, pair in pairs.items() if not math.isclose(*pair, rel_tol=0.01)]:
            raise InputError(
                f"training_step sets the gradient of {names[0]} itself, to another value in each slice.\n"
                "Take it from manual_backward, change it in on_before_optimizer_step, or set batch.slices=1."
            )


def _run_as(rank: ThreadRank, body: Callable[[int], Pass]) -> Meeting:
    with rank.as_current():
        return Meeting(END, END, body(rank.index))
