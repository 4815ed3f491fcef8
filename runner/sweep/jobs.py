"""A sweep's state: its jobs, and composing and checking each of them."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from runner.compare.runs import Typed
from runner.compare.settings import name_of
from runner.config.composition.compose import Composer, overrides_of, typed
from runner.config.composition.explain import explained
from runner.config.identity import key_of
from runner.config.job import Job
from runner.contracts import Config
from runner.errors import InputError
from runner.launch.interruption import Interruption
from runner.launch.local.spawner import Spawner
from runner.records.run import Ended
from runner.sweep import grid
from runner.sweep.folders import Folders, resume_if_stored
from runner.sweep.objective import check_objective

NOT_STARTED = "not started"


@dataclass(eq=False)
class Entry:
    """One job of a sweep. It holds no config, since a sweep may have very many."""

    place: int
    """Its position among this command's jobs, which is Hydra's job number."""
    overrides: Sequence[str]
    labels: dict[str, str]
    """Its value of each swept key."""
    folder: str | None = None
    """Its run folder, which is known once it has been checked."""
    setting: str = ""
    """The name that it shares with its other seeds and folds, also known once it has been checked."""
    ended: Ended | None = None
    fault: str | None = None
    """What is wrong with its config, if that was found after the sweep began."""

    @property
    def number(self) -> int:
        """The number of its folder, which may differ from `place` once the sweep has been extended."""
        name = os.path.basename(self.folder or "")
        return int(name) if name.isdecimal() else self.place

    @property
    def name(self) -> str:
        return name_of(self.labels) or f"job {self.place}"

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
        self.folder, self.folders = ".", Folders()
        params = config.hydra.sweeper.get("params") or {}
        self.axes = grid.axes(params, overrides_of(config.hydra), composer.loader)
        keys = [(key_of(str(axis.input_line)), axis.is_sweep_override()) for axis in self.axes]
        self._fixed = {key for key, is_swept in keys if not is_swept} - {key for key, is_swept in keys if is_swept}
        self._optional_keys = grid.OptionalKeys(self.axes, composer.loader, config)

    def proposed(self, job_overrides: Sequence[Sequence[str]]) -> list[Entry]:
        """An entry for each job in a batch from the sweeper. Jobs with the same overrides share an entry."""
        batch = [self._optional_keys.applying(overrides) for overrides in job_overrides]
        entries = {}
        for place, overrides in enumerate(dict.fromkeys(batch), len(self.entries)):
            labels = Typed([typed(item) for item in overrides if key_of(item) not in self._fixed]).values
            entries[overrides] = Entry(place, overrides, labels)
        return [entries[overrides] for overrides in batch]

    def check(self, entry: Entry) -> tuple[DictConfig, Job]:
        composed, job = self._compose(entry)
        if entry.folder is None:
            entry.folder = self.folders.claim(job, entry.labels, lambda number: _folder(composed, number))
            entry.setting = self.folders.setting(job, entry.labels)
            if entry.folder != job.folder or composed.hydra.job.num != entry.place:
                composed, job = self._compose(entry)  # Its config may name its folder.
        job.recorded["setting"] = entry.setting
        resume_if_stored(job)
        return composed, job

    def _compose(self, entry: Entry) -> tuple[DictConfig, Job]:
        with explained(self.composer.loader):
            composed = self.composer.loader.load_sweep_config(self.config, list(entry.overrides))
            usual = _folder(composed, entry.place)
        job = self.composer.job(composed, entry.folder or usual, files=False)
        if job.config["resume"]:
            raise InputError("A sweep takes no resume. To continue one, run it again with the same hydra.sweep.dir.")
        job.sweep, job.name = str(composed.hydra.sweep.dir), entry.name
        return composed, job

    def add(self, entries: Sequence[Entry], first: Job) -> None:
        """Add a batch that has passed its checks. `first` is its first job."""
        if not self.entries:
            check_objective(self.config.hydra, first, self.spawner)
            self.folder = first.sweep or "."
        self.entries += entries

    def stop_if_signalled(self) -> None:
        if self.interruption.number:
            raise KeyboardInterrupt


def _folder(composed: DictConfig, number: int) -> str:
    """Give the job this number, and return the folder that Hydra would choose for it."""
    with read_write(composed.hydra), open_dict(composed):
        composed.hydra.job.id = composed.hydra.job.num = number
    return os.path.abspath(f"{composed.hydra.sweep.dir}/{composed.hydra.sweep.subdir}")


def failure(job: Job, message: str) -> Ended:
    """The outcome of a job that could not record its own failure."""
    return Ended(job, 1, {"status": "failed", "error": message})


def job_return(composed: DictConfig, ended: Ended) -> JobReturn:
    returned = JobReturn(
        overrides=ended.job.overrides,
        cfg=OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"]),
        hydra_cfg=OmegaConf.masked_copy(composed, "hydra"),
        working_dir=ended.job.working_folder,
        status=JobStatus.COMPLETED,
    )
    returned.return_value = objective(ended)
    return returned


def objective(ended: Ended) -> float | None:
    """The monitored metric, for a sweeper such as Optuna's. None fails one trial, whereas NaN would fail them all."""
    value = ended.summary.get("metrics", {}).get(ended.summary.get("monitor", {}).get("name"))
    return value if value is not None and math.isfinite(value) else None
