"""A sweep's jobs, and the check of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig, OmegaConf, open_dict

from runner.config.composition.compose import Composer, overrides_of, typed
from runner.config.composition.explain import explained
from runner.config.identity import key_of
from runner.config.job import Job
from runner.contracts import Config
from runner.errors import InputError
from runner.launch.interruption import Interruption
from runner.launch.local.spawner import Spawner
from runner.records.folder import SUMMARY, StoredRun
from runner.records.run import Ended
from runner.resume.changes import carry_on
from runner.sweep.objective import check_objective

NOT_STARTED = "not started"


@dataclass
class Entry:
    """One job of a sweep. It holds no config, since a sweep may have very many."""

    number: int
    name: str
    overrides: Sequence[str]
    ended: Ended | None = None
    fault: str | None = None
    """What is wrong with its config, if that was found after the sweep began."""

    @property
    def summary(self) -> Config:
        if self.fault:
            return {"status": "failed", "error": self.fault}
        return self.ended.summary if self.ended else {"status": NOT_STARTED}


class Sweep:
    current: ClassVar["Sweep"]
    """Hydra builds the launcher itself, so this is how the launcher finds its sweep."""

    def __init__(self, composer: Composer, config: DictConfig, spawner: Spawner, interruption: Interruption) -> None:
        self.composer, self.config, self.spawner, self.interruption = composer, config, spawner, interruption
        self.entries: list[Entry] = []
        self.folder = "."
        self._owners: dict[str, int] = {}
        """The number of the job that has each run folder."""

    def proposed(self, job_overrides: Sequence[Sequence[str]], first_number: int) -> list[Entry]:
        """A batch of jobs from the sweeper, each named by the overrides that vary."""
        given = OverridesParser.create().parse_overrides(overrides_of(self.config.hydra))
        fixed = {key_of(str(override.input_line)) for override in given if not override.is_sweep_override()}
        fixed -= {key_of(str(override.input_line)) for override in given if override.is_sweep_override()}
        entries = []
        for number, overrides in enumerate(job_overrides, first_number):
            name = " ".join(typed(item) for item in overrides if key_of(item) not in fixed)
            entries.append(Entry(number, name or f"job {number}", overrides))
        return entries

    def check(self, entry: Entry) -> tuple[DictConfig, Job]:
        with explained(self.composer.loader):
            composed = self.composer.loader.load_sweep_config(self.config, list(entry.overrides))
            with open_dict(composed):
                composed.hydra.job.id = composed.hydra.job.num = entry.number
            folder, subfolder = str(composed.hydra.sweep.dir), str(composed.hydra.sweep.subdir)
        job = self.composer.job(composed, f"{folder}/{subfolder}", files=False)
        if job.config["resume"]:
            raise InputError("A sweep takes no resume. To continue one, run it again with the same hydra.sweep.dir.")
        job.sweep, job.name = folder, entry.name
        if (twin := self._owners.setdefault(job.folder, entry.number)) != entry.number:
            raise InputError(
                f"Jobs {twin} and {entry.number} would share the folder {job.folder}.\n"
                "Put what varies, or ${hydra.job.num}, into hydra.sweep.subdir."
            )
        take_up(job)
        return composed, job

    def add(self, entries: Sequence[Entry], first: Job) -> None:
        """Take in a batch that is fit to start. `first` is its first job."""
        if not self.entries:
            if "direction" in self.config.hydra.sweeper:
                check_objective(self.config.hydra.sweeper, first, self.spawner)
            self.folder = first.sweep or "."
        self.entries += entries

    def stop_if_signalled(self) -> None:
        if self.interruption.number:
            raise KeyboardInterrupt


def take_up(job: Job) -> None:
    """A sweep that is run again into its folder continues the run that each job left there."""
    if (job.placement is None or job.placement.index == 0) and (Path(job.folder) / SUMMARY).exists():
        try:
            carry_on(job, StoredRun(job.folder, job.folder))
        except InputError as error:
            raise InputError(f"{error}\nFor another sweep, set hydra.sweep.dir to a new folder.") from error


def failure(job: Job, message: str) -> Ended:
    """For a job that could not record its own end."""
    return Ended(job, 1, {"status": "failed", "error": message})


def job_return(composed: DictConfig, ended: Ended) -> JobReturn:
    """Its value is the monitored metric, which is what a sweeper such as Optuna's optimises."""
    returned = JobReturn(
        overrides=ended.job.overrides,
        cfg=OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"]),
        hydra_cfg=OmegaConf.masked_copy(composed, "hydra"),
        working_dir=ended.job.working_folder,
        status=JobStatus.COMPLETED,
    )
    returned.return_value = ended.summary.get("metrics", {}).get(ended.summary.get("monitor", {}).get("name"))
    return returned
