"""Which processes a run needs in order to train, and how long it waits for those that are missing."""

import time
from collections.abc import Callable, Sequence

from runner.contracts import Member
from runner.launch.cluster.hosts import Hosts
from runner.launch.watchdog import ProcessState, deadlocked
from runner.records.terminal.console import Console
from runner.text import counted, first_few

NOTICE_SECONDS = 1
MAX_NAMED = 16


class Quorum:
    """Every required process, and at least one expendable process if there are any, or `min_replicas` of them."""

    def __init__(
        self, hosts: Hosts, is_expendable: Callable[[Member], bool], console: Console, min_replicas: int | None
    ) -> None:
        self.hosts, self.console = hosts, console
        self.expendable = {member for member in hosts.task_of if is_expendable(member)}
        self.required = hosts.task_of.keys() - self.expendable
        self.minimum = min_replicas or min(1, len(self.expendable))
        self.is_enforced = True
        """An elastic run enforces its quorum only while it stands still: before it starts, and after it has paused."""
        self.is_short = False
        """Whether the last `check` found too few processes."""
        self._short_since: float | None = time.monotonic()
        self._losses: dict[Member, str] = {}
        self._announced, self._announced_at = "", 0.0

    def is_met_by(self, processes: Sequence[ProcessState]) -> bool:
        present = {process.member for process in processes}
        return self.required <= present and len(self.expendable & present) >= self.minimum

    def record_loss(self, member: Member, cause: str) -> None:
        self._losses[member] = cause.partition("\n")[0]

    def stop_enforcing(self) -> None:
        self.is_enforced, self._short_since, self._announced = False, None, ""

    def check(self, living: Sequence[ProcessState], now: float) -> str | None:
        """Tell the user who is missing. Returns an error message once the wait has timed out, or nobody can come."""
        is_elastic = self.hosts.is_elastic
        self.is_short = self.is_enforced and not self.is_met_by(living)
        if not self.is_short:
            # In an elastic run the clock keeps running while a replica loads, in case that replica then fails.
            if not is_elastic:
                self._short_since = None
            return None
        since = self._short_since = self._short_since or now
        if len(self.hosts.task_members) == 1 and not is_elastic:  # Only another task can arrive late, or return.
            # A server that is saving the final weights needs no worker, so fail only once all the rest are waiting.
            if self.expendable and deadlocked(living, now, timeout=0):
                opening = f"No {min(self.expendable).role} is left, and none can join."
                return "\n".join([opening, *self._losses.values()])
            return None
        present = {process.member for process in living}
        awaited, (key, seconds) = self._awaited(present), self.hosts.wait_limit
        if now - since > seconds:
            losses = [cause for member, cause in self._losses.items() if member not in present]
            remedy = "Check that each has started, and that it can reach this host."
            if is_elastic:
                remedy = f"Start the missing tasks again, or lower strategy.min_replicas={self.minimum}."
            return "\n".join([f"Timed out after {key}={seconds:g} s waiting for {awaited}.", *losses, remedy])
        if awaited != self._announced and now - max(since, self._announced_at) > NOTICE_SECONDS:
            self._announced, self._announced_at = awaited, now
            self.console.end_progress()
            self.console.say(f"Waiting up to {seconds:g} s for {awaited}." if is_elastic else f"Waiting for {awaited}.")
        return None

    def _awaited(self, present: set[Member]) -> str:
        missing = sorted(self.required - present or self.expendable - present)
        names = dict.fromkeys(self.hosts.name(self.hosts.task_of[member]) for member in missing)
        tasks = first_few(list(names), MAX_NAMED)
        if self.hosts.is_elastic:
            return f"{counted(self.minimum - len(present), 'more replica')}, from {tasks}"
        return tasks if missing[0] in self.required else f"any {missing[0].role} ({tasks})"
