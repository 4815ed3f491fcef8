"""Who must be there for a run to go on, and how long it waits for them."""

import time
from collections.abc import Callable, Collection

from runner.contracts import Member
from runner.launch.hosts import Hosts
from runner.records.console import Console

FIRST_NOTICE_SECONDS = 1
MOST_NAMED = 16


class Attendance:
    def __init__(self, hosts: Hosts, is_expendable: Callable[[Member], bool], console: Console) -> None:
        self.hosts, self.console = hosts, console
        self.expendable = {member for member in hosts.task_of if is_expendable(member)}
        self.vital = hosts.task_of.keys() - self.expendable
        self._since: float | None = time.monotonic()
        self._losses: dict[Member, str] = {}
        self._notice = ("", 0.0)

    @property
    def is_sufficient(self) -> bool:
        return self._since is None

    def suffices(self, present: Collection[Member]) -> bool:
        return self.vital <= set(present) and (not self.expendable or not self.expendable.isdisjoint(present))

    def lose(self, member: Member, cause: str) -> None:
        self._losses[member] = cause.partition("\n")[0]

    def check(self, present: Collection[Member], now: float) -> str | None:
        """Show who is missing, and return the failure once they have been for the whole timeout."""
        if self.suffices(present):
            self._since = None
            return None
        self._since = self._since or now
        awaited = self._awaited(present)
        if now - self._since > self.hosts.timeout:
            remedy = "Check that each has started, and that it can reach this host." * bool(self.hosts.placement)
            lines = [f"Waited trainer.timeout={self.hosts.timeout:g} s in vain for {awaited}.", *self._losses.values()]
            return "\n".join(filter(None, [*lines, remedy]))
        if awaited != self._notice[0] and now - max(self._since, self._notice[1]) > FIRST_NOTICE_SECONDS:
            self._notice = (awaited, now)
            self.console.say(f"Waiting for {awaited}.")
        return None

    def _awaited(self, present: Collection[Member]) -> str:
        missing = sorted(self.vital.difference(present))
        members = missing or sorted(self.expendable)
        if self.hosts.placement:
            names = list(dict.fromkeys(self.hosts.name(self.hosts.task_of[member]) for member in members))
        else:
            names = list(map(str, members))
        listed = ", ".join(names[:MOST_NAMED]) + f" and {len(names) - MOST_NAMED} more" * (len(names) > MOST_NAMED)
        return listed if missing else f"any {members[0].role} ({listed})"
