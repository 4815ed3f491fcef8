"""Sweeps: Hydra's sweeper chooses the jobs, and our launcher runs them."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from hydra.core.utils import JobReturn, JobStatus, filter_overrides
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict

from runner.config.compose import Composer, opened
from runner.config.explain import explained
from runner.errors import InputError
from runner.launch.interruption import Interruption
from runner.launch.spawner import Spawner
from runner.launch.supervisor import supervise
from runner.records.console import Console
from runner.records.run import Ended


class Sweep:
    current: ClassVar["Sweep"]

    def __init__(self, composer: Composer, spawner: Spawner, interruption: Interruption) -> None:
        self.composer, self.spawner, self.interruption = composer, spawner, interruption
        self.runs: list[Ended] = []
        self._record: Path | None = None
        self._earlier_record: bytes | None = None
        self._new_folders: list[Path] = []

    def note_folder(self, folder: Path) -> None:
        """Hydra's sweeper writes multirun.yaml before any job is checked, so remember what was there."""
        self._record = folder / "multirun.yaml"
        self._earlier_record = self._record.read_bytes() if self._record.is_file() else None
        self._new_folders = [path for path in (folder, *folder.parents) if not path.exists()]

    def restore_folder(self) -> None:
        if self._record is None:
            return
        with suppress(OSError):
            if self._earlier_record is None:
                self._record.unlink(missing_ok=True)
            else:
                self._record.write_bytes(self._earlier_record)
            for folder in self._new_folders:
                folder.rmdir()


class SweepLauncher(Launcher):
    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.config = config
        Sweep.current.note_folder(Path(config.hydra.sweep.dir).absolute())

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        sweep = Sweep.current
        jobs = []
        for number, overrides in enumerate(job_overrides, initial_job_idx):
            composed = sweep.composer.loader.take_sweep_config(self.config, overrides)
            with open_dict(composed):
                composed.hydra.job.id = composed.hydra.job.num = number
            job = sweep.composer.job(composed, f"{composed.hydra.sweep.dir}/{composed.hydra.sweep.subdir}")
            if job.config["resume"]:
                raise InputError(
                    "A sweep takes no resume. To continue one, run it again with the same hydra.sweep.dir."
                )
            job.sweep = str(composed.hydra.sweep.dir)
            jobs.append((number, composed, job))
        returns = []
        console = Console()
        for number, composed, job in jobs:
            if sweep.interruption.number:
                raise KeyboardInterrupt
            console.say(f"\nJob {number}: {' '.join(filter_overrides(job.overrides))}")
            sweep.runs.append(supervise(job, sweep.spawner, console, sweep.interruption))
            returns.append(job_return(composed, sweep.runs[-1]))
        return returns


def job_return(composed: DictConfig, run: Ended) -> JobReturn:
    returned = JobReturn(
        overrides=run.job.overrides,
        cfg=OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"]),
        hydra_cfg=OmegaConf.masked_copy(composed, "hydra"),
        working_dir=run.job.working_folder,
        status=JobStatus.COMPLETED,
    )
    returned.return_value = run.summary.get("metrics", {}).get(run.job.config["task"].get("monitor"))
    return returned


def run(composer: Composer, overrides: Sequence[str]) -> int:
    with Interruption() as interruption, Spawner.kept() as spawner:
        sweep = Sweep.current = Sweep(composer, spawner, interruption)
        try:
            with explained(composer):
                composer.hydra.multirun(
                    composer.config_name, _never_called, [*opened(overrides), "hydra.mode=MULTIRUN"], False
                )
        except InputError:
            if not sweep.runs:
                sweep.restore_folder()
            raise
    if interruption.number:
        return 128 + interruption.number
    return int(any(run.code for run in sweep.runs))


def _never_called(_: DictConfig) -> None:
    raise InputError("Only Lockstep's own launcher can run a sweep. Leave hydra/launcher unset.")
