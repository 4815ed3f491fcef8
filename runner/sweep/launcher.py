"""Our own Hydra launcher, which runs a sweep's jobs from this host."""

from collections.abc import Sequence

from hydra.core.utils import JobReturn, filter_overrides
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from runner.launch.supervisor import supervise
from runner.records.console import Console
from runner.sweep.jobs import Sweep, job_return


class SweepLauncher(Launcher):
    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.config = config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        sweep, console, returns = Sweep.current, Console(), []
        for entry in sweep.check(self.config, job_overrides, initial_job_idx):
            if sweep.interruption.number:
                raise KeyboardInterrupt
            console.say(f"\nJob {entry.number}: {' '.join(filter_overrides(entry.job.overrides))}")
            entry.ended = supervise(entry.job, sweep.spawner, console, sweep.interruption)
            returns.append(job_return(entry.composed, entry.ended))
        return returns
