"""The jobs of a script that calls `Trainer.fit` several times."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path

from runner.comm.channel import MAX_DATA_BYTES
from runner.config.batching import with_defaults
from runner.config.job import Job
from runner.config.script import OF_ONE_FIT, fit_folder, is_script, left_to_the_script
from runner.errors import InputError
from runner.records.folder import END_OF_FIT, SUMMARY, WEIGHTS, StoredRun, read_summary
from runner.records.remote.fetching import fetch
from runner.records.run import Ended, Run
from runner.resume.changes import continue_run, is_complete


class Fits:
    """The sequence of a script's fits. `given` is the job that the user started, resumed or reran, of any fit."""

    def __init__(self, given: Job) -> None:
        self._given, self._config = given, deepcopy(given.config)
        self._is_script = is_script(given.config) and given.mode.only_trains and not given.scratch
        self._number = fit_of(given) if self._is_script else 1
        self._result: Ended | None = None

    def first(self) -> Job:
        """The first fit that must be trained. The script passes through any earlier ones without training."""
        job = given = self._given
        if not given.earlier and self._number > 1:
            job = self._job(1, Path(given.folder), given)
        while job.earlier and job.earlier.get("has_next_fit"):
            if not is_complete(job):
                raise InputError(f"{job.folder} cannot be made longer, since a later fit began from its end.")
            self.note(Ended(job, 0, job.earlier))
            job = self.after(job)
        if self._is_script and not is_complete(job):
            for fit in range(1, fit_of(job)):
                fetch(fit_folder(first_folder(job), fit), [SUMMARY, END_OF_FIT, WEIGHTS])
        return job

    def first_id(self, run: Run) -> str | None:
        """The run id of the script's first fit, or None if the run is not a script."""
        if not self._is_script:
            return None
        first = first_folder(run.job)
        return str((run.summary if first == run.folder.path else read_summary(first))["id"])

    def note(self, ended: Ended) -> None:
        if not self._is_script or fit_of(ended.job) == self._number:
            self._result = ended

    def result(self, last: Ended) -> Ended:
        """How the given job has ended, with the exit status of the whole script."""
        return replace(self._result or last, code=last.code)

    def after(self, job: Job) -> Job:
        return self._job(fit_of(job) + 1, first_folder(job), job)

    def _job(self, fit: int, first: Path, before: Job) -> Job:
        config, folder, unset = deepcopy(self._config), fit_folder(first, fit), []
        config["model"]["fit"], config["seed"] = fit, before.config["seed"]
        for key in sorted(OF_ONE_FIT.keys() & left_to_the_script(config)) if fit != self._number else ():
            group, _, name = key.partition(".")
            config[group] |= {name: OF_ONE_FIT[key]} if name in config[group] else {}
            if group == "batch":
                unset.append(name)
        job = replace(self._given, config=with_defaults(config), folder=str(folder), unset=unset, earlier=None)
        job.folder_is_default &= fit == 1
        if fit > 1 and (folder / SUMMARY).exists():
            continue_run(job, StoredRun(folder, str(folder)))
        return job


def first_folder(job: Job) -> Path:
    """The folder of a script's first fit, which holds the later ones. For any other job it is the run folder."""
    return Path(job.folder).parent if fit_of(job) > 1 else Path(job.folder)


def fit_of(job: Job) -> int:
    return job.config["model"]["fit"] if is_script(job.config) else 1


def read_earlier_fit(job: Job, fit: int, name: str, start: int) -> bytes:
    """A piece of an earlier fit's file, for a replica whose host may not have the folder."""
    path = fit_folder(first_folder(job), fit) / {one: one for one in (END_OF_FIT, WEIGHTS)}[name]
    try:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(MAX_DATA_BYTES)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Restore it, or run the script again.") from error
