"""A sweep's jobs, each checked before the first of its batch starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig, OmegaConf, open_dict

from runner.config.compose import Composer
from runner.config.job import Job
from runner.errors import InputError
from runner.launch.interruption import Interruption
from runner.launch.spawner import Spawner
from runner.records.run import Ended


@dataclass
class Entry:
    number: int
    composed: DictConfig
    job: Job
    ended: Ended | None = None


class Sweep:
    current: ClassVar["Sweep"]
    """Hydra builds the launcher itself, so this is how the launcher finds its sweep."""

    def __init__(self, composer: Composer, spawner: Spawner, interruption: Interruption) -> None:
        self.composer, self.spawner, self.interruption = composer, spawner, interruption
        self.entries: list[Entry] = []

    def check(self, config: DictConfig, job_overrides: Sequence[Sequence[str]], first_number: int) -> list[Entry]:
        entries = []
        for number, overrides in enumerate(job_overrides, first_number):
            composed = self.composer.loader.take_sweep_config(config, overrides)
            with open_dict(composed):
                composed.hydra.job.id = composed.hydra.job.num = number
            job = self.composer.job(composed, f"{composed.hydra.sweep.dir}/{composed.hydra.sweep.subdir}")
            if job.config["resume"]:
                raise InputError(
                    "A sweep takes no resume. To continue one, run it again with the same hydra.sweep.dir."
                )
            job.sweep = str(composed.hydra.sweep.dir)
            entries.append(Entry(number, composed, job))
        self.entries += entries
        return entries


def job_return(composed: DictConfig, ended: Ended) -> JobReturn:
    """Its value is the monitored metric, which is what a sweeper such as Optuna's optimises."""
    returned = JobReturn(
        overrides=ended.job.overrides,
        cfg=OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"]),
        hydra_cfg=OmegaConf.masked_copy(composed, "hydra"),
        working_dir=ended.job.working_folder,
        status=JobStatus.COMPLETED,
    )
    returned.return_value = ended.summary.get("metrics", {}).get(ended.job.config["task"].get("monitor"))
    return returned
