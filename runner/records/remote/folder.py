"""A run folder that is the working copy of a URL."""

from collections.abc import Callable, Collection
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from runner.config.job import Job
from runner.errors import InputError
from runner.records.folder import MIN_CHECKPOINTS, RunFolder, read_summary
from runner.records.remote.fetching import names_in
from runner.records.remote.mirror import Mirror
from runner.records.remote.store import WRITER
from runner.text import url_of


class MirroredFolder(RunFolder):
    def __init__(self, path: str | Path, job: Job, warn: Callable[[str], None], resumes: bool) -> None:
        super().__init__(path, job.hydra_files)
        self._trainer, self._warn, self._resumes = job.config["trainer"], warn, resumes
        self._mirror: Mirror | None = None
        self._stored: list[str] = []

    def lock(self) -> None:
        super().lock()
        self._mirror = Mirror(self.path, self._trainer["timeout"], self._warn)
        # If no checkpoint is ever deleted, only the newest ones need to be downloaded.
        self._stored = self._mirror.pull(
            self._resumes, MIN_CHECKPOINTS if self._trainer["keep_checkpoints"] == "all" else None
        )

    def unlock(self) -> None:
        mirror, self._mirror = self._mirror, None
        try:
            if mirror:
                mirror.close()
        finally:
            super().unlock()

    def commit(self) -> None:
        assert self._mirror
        self._mirror.commit()

    def check(self) -> None:
        assert self._mirror
        self._mirror.check()

    def flush(self, hurried: Callable[[], bool]) -> None:
        assert self._mirror
        self._mirror.flush(hurried)

    def _present(self, globs: Collection[str]) -> list[str]:
        stored = [name for glob in globs for name in self._stored if fnmatchcase(name, glob)]
        return [*super()._present(globs), *stored]

    def _was_opened_before(self) -> bool:
        return self._mirror is not None and self._mirror.lease.was_abandoned


def open_folder(job: Job, warn: Callable[[str], None], resumes: bool) -> RunFolder:
    """Lock the job's folder, which must be free unless the job `resumes`."""

    def at(path: str) -> RunFolder:
        return MirroredFolder(path, job, warn, resumes) if url_of(path) else RunFolder(path, job.hydra_files)

    return at(job.folder).reopen() if resumes else RunFolder.create(job.folder, job.folder_is_default, at=at)


def send_finished(job: Job, warn: Callable[[str], None]) -> None:
    """Retry the failed last upload of a run that has finished training."""
    for record in map(Path(job.folder).joinpath, list(names_in(Path(job.folder))) if url_of(job.folder) else ()):
        with suppress(InputError, FileNotFoundError):
            if record.name == WRITER and read_summary(record.parent)["status"] == "finished":
                folder = MirroredFolder(record.parent, job, warn, resumes=True).reopen()
                folder.commit()
                folder.unlock()
