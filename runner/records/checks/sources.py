"""Tracking the user's source files that a run has imported, to detect changes to them."""

from collections.abc import Callable
from pathlib import Path

from runner.config.job import Job
from runner.contracts import Config
from runner.records.checks.facts import changed_files, listed, present
from runner.records.folder import CHECKPOINTS, WEIGHTS

CONSENT = "resume_changed_code=true"


class Sources:
    """Maintains the summary's `sources`: the file and the hash of each module."""

    def __init__(
        self, job: Job, summary: Config, folder: Path, note: Callable[[str], None], inexact: Callable[[str], None]
    ) -> None:
        self._summary, self._note, self._inexact = summary, note, inexact
        self._may_change = job.config["resume_changed_code"]
        # If there are no weights, as after a bug in the first epoch, nothing from the earlier code is kept.
        self._has_weights = any((folder / CHECKPOINTS).glob("*.ckpt")) or (folder / WEIGHTS).exists()

    @property
    def files(self) -> Config:
        return dict(self._summary.get("sources", {}))

    def objection(self, now: Config, restarted: bool) -> str | None:
        """Why the run cannot continue with the leader's files, or None."""
        files = changed_files(self.files, now)
        if not files or self._may_change or not (restarted or self._has_weights):
            return None
        return (
            f"The code has changed since this run began, in {listed(files)}.\n"
            f"Restore it, or resume with {CONSENT}. The run is then not exact."
        )

    def adopt(self, now: Config, restarted: bool) -> None:
        """Record the leader's files, once `objection` has accepted them."""
        files = changed_files(self.files, now)
        if restarted or self._has_weights:
            self._mark(files)
            self._summary["sources"] = present(self.files | now)
            return
        if files:
            self._note(f"The code has changed, in {listed(files)}. The run had saved no weights, so it starts afresh.")
        self._summary["sources"] = present(now)

    def add(self, process: str, imported: Config) -> str | None:
        """Record files that a process imported during training. Returns why the run cannot continue, if it cannot.

        A change also makes the run inexact, since the process has already used the new code.
        """
        known, imported = self.files, present(imported)
        files = changed_files(known, imported)
        self._mark(files)
        self._summary["sources"] = known | imported if files and self._may_change else imported | known
        if not files or self._may_change:
            return None
        return (
            f"{process} has imported code that differs from the run's, in {listed(files)}.\n"
            "Give every host the same files, and leave them as they are until the run ends."
        )

    def _mark(self, files: list[str]) -> None:
        if files:
            self._inexact(f"the code changed during the run, in {listed(files)}")
