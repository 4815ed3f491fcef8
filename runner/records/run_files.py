"""The files that a run's supervisor writes, and how a failed write is handled at each stage."""

import json
from collections.abc import Callable
from contextlib import suppress

from runner.config.job import Job
from runner.contracts import Config, Member
from runner.errors import InputError, unwritable
from runner.files import keep_copy, to_json
from runner.records.folder import ENCODING, PROCESSES, WEIGHTS
from runner.records.remote.folder import open_folder


class RunFiles:
    """Locks the run folder on construction. A resumed run's stored files are left unchanged until `start`."""

    def __init__(self, job: Job, summary: Config, warn: Callable[[str], None]) -> None:
        self._job, self._summary = job, summary
        self.folder = open_folder(job, warn, resumes=job.earlier is not None)
        if job.earlier is not None:
            return
        try:
            self._store()
            for name, text in job.hydra_files.items():
                self.folder.write(name, text)
            self.folder.commit()
        except OSError as error:
            self.folder.undo()
            self.folder.unlock()
            raise InputError(str(unwritable(self.folder.path, error))) from error

    def start(self, encoding: Config | None) -> None:
        """Write the config and the summary as training starts. Raises OSError if the folder cannot be written."""
        if (earlier := self._job.earlier) and earlier["status"] == "finished":
            self._keep_end(earlier)
        if encoding is not None:
            self.folder.write(ENCODING, json.dumps(encoding, indent=1) + "\n", sync=True)
        self._store()
        self.folder.commit()

    def _keep_end(self, finished: Config) -> None:
        """Keep the weights, scores and checkpoint of a finished run that is being extended, since it may end worse."""
        if (weights := self.folder.path / WEIGHTS).exists():
            keep_copy(weights, weights.with_stem(f"weights-{finished['steps']:09d}"))
        others = [end for end in finished.get("earlier_ends", ()) if end["steps"] != finished["steps"]]
        self._summary["earlier_ends"] = [*others, {key: finished[key] for key in ("steps", "fingerprint", "metrics")}]

    # These three ignore a full disk, which is reported when the next checkpoint fails.

    def update(self) -> None:
        with suppress(OSError):
            self._store()

    def log(self, member: Member, text: str) -> None:
        with suppress(OSError):
            self.folder.log(f"{member.role}-{member.rank}", text + "\n")

    def list_processes(self, listed: list[Config]) -> None:
        if all(one["pid"] is not None for one in listed):
            with suppress(OSError):
                self.folder.write(PROCESSES, to_json(listed, indent=2))

    def _store(self) -> None:
        self.folder.write_config(self._job.config)
        self.folder.write_summary(self._summary)
