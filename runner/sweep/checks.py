"""Checking a batch of jobs: a few before any starts, and the rest while they run."""

from collections import deque
from collections.abc import Callable, Sequence

from omegaconf import DictConfig

from runner.config.job import Job
from runner.errors import InputError
from runner.records.terminal.console import Console
from runner.sweep.grid import checking_order
from runner.sweep.jobs import Entry


class Checks:
    """Validates a batch's jobs.

    An error found after the start fails only its own job, so timing never decides what runs.
    """

    def __init__(self, entries: Sequence[Entry], check: Callable[[Entry], tuple[DictConfig, Job]]) -> None:
        self.pending = deque(entries[place] for place in checking_order([entry.overrides for entry in entries]))
        self._total, self._check = len(entries), check
        self._reached: set[Entry] = set()
        self._shown: set[str] = set()
        self._console = Console(bar=False)  # The running job has the bar.

    def check_before_start(self) -> Job:
        """Check the next job. No job has started yet, so an error refuses the whole batch."""
        return self._check(self.pending.popleft())[1]

    def check_in_background(self) -> None:
        if (entry := self.pending.popleft()) not in self._reached:
            self._checked(entry)
        self._console.progress("Checking", self._total - len(self.pending), self._total, "job")

    def check_at_launch(self, entry: Entry) -> tuple[DictConfig, Job] | None:
        """Compose the job to start. That is cheaper than keeping thousands, and sees its folder's current state."""
        self._reached.add(entry)
        return self._checked(entry)

    def _checked(self, entry: Entry) -> tuple[DictConfig, Job] | None:
        entry.fault = None
        try:
            return self._check(entry)
        except InputError as error:
            entry.fault = str(error)
        if entry.fault not in self._shown:
            self._shown.add(entry.fault)
            self._console.warn(
                f"Error in job {entry.number} ({entry.name}): {entry.fault}\n"
                "The sweep continues without the jobs that have this error. Ctrl-C stops it, and it can be continued."
            )
        return None
