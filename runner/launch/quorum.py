"""Who must be there for a run to go on, and how long it waits for them."""

import time
from collections.abc import Callable, Sequence

from runner.contracts import Member
from runner.launch.cluster.hosts import Hosts
from runner.launch.watchdog import ProcessState, deadlocked
from runner.records.terminal.console import Console
from runner.text import first_few

NOTICE_SECONDS = 1
MAX_NAMED = 16


class Quorum:
    def __init__(self, hosts: Hosts, is_expendable: Callable[[Member], bool], console: Console) -> None:
        self.hosts, self.console = hosts, console
        self.expendable = {member for member in hosts.task_of if is_expendable(member)}
        self.vital = hosts.task_of.keys() - self.expendable
        self._since: float | None = time.monotonic()
        """When too few began to be present, or None while there are enough."""
        self._losses: dict[Member, str] = {}
        self._announced, self._announced_at = "", 0.0

    @property
    def is_sufficient(self) -> bool:
        return self._since is None

    def suffices(self, processes: Sequence[ProcessState]) -> bool:
        """Whether these hold every vital member, and an expendable one if the strategy has any."""
        present = {process.member for process in processes}
        return self.vital <= present and (not self.expendable or not self.expendable.isdisjoint(present))

    def lose(self, member: Member, cause: str) -> None:
        self._losses[member] = cause.partition("\n")[0]

    def check(self, living: Sequence[ProcessState], now: float) -> str | None:
        """Show who is missing. Return the failure once they have been for the whole timeout, or cannot come."""
        if self.suffices(living):
            self._since = None
            return None
        self._since = self._since or now
        if len(self.hosts.task_members) == 1:  # Only another task can come late, or come again.
            # A server that is saving the final weights needs no worker, so the run fails only once the rest wait.
            if self.expendable and deadlocked(living, now, timeout=0):
                return "\n".join(
                    [f"No {min(self.expendable).role} is left, and none can join.", *self._losses.values()]
                )
            return None
        awaited, (key, seconds) = self._awaited(living), self.hosts.patience
        if now - self._since > seconds:
            opening = f"Waited {key}={seconds:g} s in vain for {awaited}."
            remedy = "Check that each has started, and that it can reach this host."
            return "\n".join([opening, *self._losses.values(), remedy])
        if awaited != self._announced and now - max(self._since, self._announced_at) > NOTICE_SECONDS:
            self._announced, self._announced_at = awaited, now
            self.console.say(f"Waiting for {awaited}.")
        return None

    def _awaited(self, living: Sequence[ProcessState]) -> str:
        missing = sorted(self.vital - {process.member for process in living})
        members = missing or sorted(self.expendable)
        names = list(dict.fromkeys(self.hosts.name(self.hosts.task_of[member]) for member in members))
        listed = first_few(names, MAX_NAMED)
        return listed if missing else f"any {members[0].role} ({listed})"
