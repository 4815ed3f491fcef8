"""DDP whose replicas leave and join between any two collectives. No replica owns anything, so no bit changes."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from pytorch_lightning.utilities import rank_zero_only

from runner import tree
from runner.engine import Contribution, Experiment, Scores, Work, compare_replicas, share, sync_folder

from .regrouping import RegroupingGroup
from .strategy import ReplicaStrategy

T = TypeVar("T")

REGROUP = "regroup"
"""The flag with which the leader has all replicas save, and then wait for newcomers."""


class ElasticStrategy(ReplicaStrategy):
    group: RegroupingGroup

    def __init__(self, experiment: Experiment, group: RegroupingGroup) -> None:
        super().__init__(experiment, group)
        group.on_change = self._adopt_group
        self._is_setting_up = group.is_newcomer
        """A newcomer sets up its Trainer alone. The others called these collectives long ago."""
        if group.is_newcomer:  # The others' ModelCheckpoint took its folder from the leader.
            self.recorder.borrowed_folder = self.process.assignment.run_folder
        self._progress: dict[str, Any] = {}
        if experiment.device.type != "cpu":
            self.process.note(
                "With strategy.min_replicas, gradients are summed through main memory and TCP. With "
                "strategy.backend=nccl they use NCCL, and a lost replica means a restart from the checkpoint."
            )

    def _adopt_group(self) -> None:
        self.global_rank, self.world_size = self.group.rank, self.group.size
        rank_zero_only.rank = self.global_rank  # type: ignore[attr-defined]
        self._sums, self._has_stepped = {}, False
        self.experiment.batches.data_changes += 1  # Loader workers know only the slices that we held before.

    # Every collective is a part that is repeated after a loss.

    def contribute(self, work: Work) -> Mapping[tree.Span, Contribution]:
        """Do nothing. `combine` computes the slices, since losing a replica reassigns them."""
        return {}

    def combine(self, work: Work, ours: Mapping[tree.Span, Contribution]) -> tuple[Work, Contribution]:
        contribute, combine = super().contribute, super().combine
        return self.group.atomically(lambda: combine(work, contribute(work)))

    def repeatable(self, part: Callable[[], T]) -> T:
        return self.group.atomically(part)

    def scores(self, split: str) -> Mapping[tree.Span, Scores]:
        return self.group.atomically(partial(super().scores, split))

    def gather(self, value: Any) -> list[Any]:
        if self._is_setting_up:
            return [value] * self.world_size
        return self.group.atomically(lambda: self.group.gather(value))

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj if self._is_setting_up else self.group.atomically(lambda: self.group.broadcast(obj, src))

    def recording(self, write: Callable[[], None]) -> None:
        def write_through() -> None:
            if self.process.is_leader:
                sync_folder()  # A checkpoint must not outlive the lines of the steps before it.
            write()
            if self.process.is_leader:
                sync_folder()  # Only what has arrived may count as done.

        self.group.atomically(write_through)

    # Joining. The others call `between_steps` while a newcomer calls `share_origin` and then `begin_training`.

    def between_steps(self, present_state: Callable[[], dict[str, Any]]) -> None:
        if REGROUP in self.flags:
            self.flags = set()
            state = present_state() | {"progress": self.recorder.progress()}
            self.group.atomically(lambda: self._transfer_state(state))
            compare_replicas(self, self.process.step)

    def share_origin(self, origin: dict[str, Any]) -> dict[str, Any]:
        if not self.group.is_newcomer:
            return self.group.atomically(partial(super().share_origin, origin))
        state = self.group.atomically(lambda: self._transfer_state({}))
        self._progress = state["progress"]
        return state

    def begin_training(self) -> None:
        self._is_setting_up, self.recorder.borrowed_folder = False, None
        if self.group.is_newcomer:
            compare_replicas(self, self.process.step)
        self.recorder.carry_on(self._progress or self.broadcast(self.recorder.progress()))
        self.process.emit("entered")
        own_flags = self.local_flags
        self.local_flags = lambda: own_flags() | ({REGROUP} if self._must_regroup() else set())

    def _must_regroup(self) -> bool:
        membership = self.group.membership
        return self.process.is_leader and bool(membership["is_short"] or membership["has_candidates"])

    def _transfer_state(self, state: dict[str, Any]) -> dict[str, Any]:
        """Send the current state to any replicas that have just joined, in which `state` is empty."""
        group = self.group
        # This also shows the leader that all are here, which is the only place where a newcomer can be added.
        newcomers = [rank for rank, has_state in enumerate(group.gather(bool(state))) if not has_state]
        if self.process.is_leader:
            group.admit_candidates()
        if newcomers and (self.process.is_leader or not state):
            return share(state, lambda piece: group.broadcast(piece, 0, newcomers), is_source=bool(state))
        return state
