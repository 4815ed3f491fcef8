"""Assigning run folders to a sweep's jobs, so that a repeated or extended sweep finds each job's earlier run."""

import hashlib
import os
from collections.abc import Callable, Collection
from pathlib import Path

from runner.compare.runs import ComparedRun, Typed, load
from runner.compare.settings import name_of
from runner.config.identity import LENGTH, is_layout, is_setting_key
from runner.config.job import Job
from runner.errors import InputError
from runner.migrations.jobs import keep_earlier_defaults
from runner.records.folder import SUMMARY, StoredRun
from runner.records.terminal.console import Console
from runner.resume.changes import continue_run, keep_scaling_factor

# Layout keys that distinguish jobs even if they are not swept: where a job runs, and where its data is.
PLACES = ("strategy", "trainer.nodes", "trainer.devices", "trainer.accelerator", "data.")


class Folders:
    def __init__(self) -> None:
        self.stored: list[ComparedRun] = []
        """The runs that earlier commands left in the sweep's folder."""
        self._unclaimed: dict[str, ComparedRun] = {}
        self._searched: set[tuple[str | None, int]] = set()
        self._owners: dict[str, str] = {}
        """The name of the job that has each folder."""
        self._by_config: dict[bytes, str] = {}
        self._next = 0

    def claim(self, job: Job, swept: Collection[str], numbered: Callable[[int], str]) -> str:
        """Choose the job's folder. Equal jobs share one.

        `job.folder` is the folder for its position in the sweep, and `numbered` gives that for any position.
        """
        config = hashlib.sha256(repr([job.config, job.tasks]).encode()).digest()
        if config not in self._by_config:
            if is_recording(job):
                self._search(job)
            folder = self._earlier(job, swept) or self._new(job, numbered)
            if folder in self._owners:
                raise InputError(
                    f"The jobs {self._owners[folder]} and {job.name} would share the folder {folder}.\n"
                    "Put what varies, or ${hydra.job.num}, into hydra.sweep.subdir."
                )
            self._by_config[config], self._owners[folder] = folder, str(job.name)
            self._unclaimed.pop(folder, None)
        return self._by_config[config]

    def setting(self, job: Job, swept: Collection[str]) -> str:
        """The name by which a logger groups the job with its repeats, and with no other run in the sweep's folder."""
        ours, keys = Typed(job.overrides, job.choices, job.config), list(filter(is_setting_key, swept))
        for name, run in {run.summary.get("setting"): run for run in self.stored}.items():
            differing = list(filter(is_setting_key, ours.differs_from(run.typed)))
            if name and not differing:
                return name
            keys += differing
        return name_of({key: ours[key] for key in keys or filter(is_setting_key, ours.values)}) or "default"

    def _search(self, job: Job) -> None:
        """Load the stored runs at the depth of the job's own folder. The sweep's folder may hold much else."""
        top = Path(os.path.abspath(str(job.sweep)))
        depth = len(Path(job.folder).parts) - len(top.parts)
        if (job.sweep, depth) not in self._searched:
            self._searched.add((job.sweep, depth))
            found = [file.parent for file in sorted(top.glob("*/" * depth + SUMMARY))]
            runs = load([path for path in found if str(path) not in self._owners], Console().warn)
            self.stored += runs
            self._unclaimed |= {str(run.path): run for run in runs}

    def _earlier(self, job: Job, swept: Collection[str]) -> str | None:
        """The folder of the stored run with the job's values, or else of the closest that differs only in length or
        logging.
        """
        ours, closest = Typed(job.overrides, job.choices, job.config), []
        for run in filter(None, (self._unclaimed.get(job.folder), *self._unclaimed.values())):
            if not (keys := ours.differs_from(run.typed)):
                return str(run.path)
            if not any(key in swept or key.startswith(PLACES) for key in keys) and all(
                key in LENGTH or is_layout(key, job.config) for key in keys
            ):
                closest.append((len(keys), str(run.path)))
        return min(closest)[1] if closest else None

    def _new(self, job: Job, numbered: Callable[[int], str]) -> str:
        """A folder for a new job. In a sweep that has been extended, it has the first free number."""

        def is_taken(folder: str) -> bool:
            return folder in self._owners or (is_recording(job) and os.path.exists(os.path.join(folder, SUMMARY)))

        if not (self.stored or is_taken(job.folder)) or numbered(0) == numbered(1):
            return job.folder
        while is_taken(folder := numbered(self._next)):
            self._next += 1
        return folder


def is_recording(job: Job) -> bool:
    """Whether this task writes run folders. On a cluster, only the first one does."""
    return job.placement is None or job.placement.index == 0


def resume_if_stored(job: Job) -> None:
    """Make the job continue the run in its folder, if an earlier command of this sweep left one."""
    if not (is_recording(job) and (Path(job.folder) / SUMMARY).exists()):
        return
    try:
        stored = StoredRun(job.folder, job.folder)
        keep_earlier_defaults(job, stored.config, stored.summary)
        # The default factor follows the layout, and an earlier release had a different default.
        if job.config["scaling"].get("factor") == job.config["trainer"]["nodes"] * job.config["trainer"]["devices"]:
            keep_scaling_factor(job, stored)
        continue_run(job, stored)
    except InputError as error:
        raise InputError(f"{error}\nFor another sweep, set hydra.sweep.dir to a new folder.") from error
