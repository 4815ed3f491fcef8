"""How long a run waits for strategy.min_replicas."""

from collections.abc import Sequence

from runner.launch.cluster.hosts import Hosts
from runner.launch.quorum import MAX_NAMED, NOTICE_SECONDS, Quorum
from runner.launch.watchdog import ProcessState
from runner.records.terminal.console import Console
from runner.text import counted, first_few


class LeastReplicas(Quorum):
    def __init__(self, hosts: Hosts, least: int, console: Console) -> None:
        super().__init__(hosts, lambda _: True, console)
        self.least = least
        self.is_waiting = True
        """Whether training stands still: before its start, or saved for lack of replicas."""
        self._is_short = False

    @property
    def is_sufficient(self) -> bool:
        return not self._is_short

    def suffices(self, processes: Sequence[ProcessState]) -> bool:
        return len(processes) >= self.least

    def stop_waiting(self) -> None:
        self.is_waiting, self._since, self._announced = False, None, ""

    def check(self, living: Sequence[ProcessState], now: float) -> str | None:
        """A replica that is loading gets its time. If it then fails, the clock has kept running."""
        self._is_short = self.is_waiting and not self.suffices(living)
        if not self._is_short:
            return None
        self._since = self._since or now
        missing = sorted(self.expendable - {process.member for process in living})
        tasks = dict.fromkeys(self.hosts.name(self.hosts.task_of[member]) for member in missing)
        awaited = f"{counted(self.least - len(living), 'more replica')}, from {first_few(list(tasks), MAX_NAMED)}"
        key, seconds = self.hosts.patience
        if now - self._since > seconds:
            opening = f"Waited {key}={seconds:g} s in vain for {awaited}."
            remedy = f"Bring the tasks back, or lower strategy.min_replicas={self.least}."
            return "\n".join([opening, *(self._losses[member] for member in missing if member in self._losses), remedy])
        if awaited != self._announced and now - self._since > NOTICE_SECONDS:
            self._announced = awaited
            self.console.end_progress()
            self.console.say(f"Waiting up to {seconds:g} s for {awaited}.")
        return None
