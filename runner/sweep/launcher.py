"""Lockstep's Hydra launcher, which runs a sweep's jobs from this host, `n_jobs` at a time."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from runner.config.batching import Batching
from runner.config.composition.compose import hydra_files
from runner.config.job import Job
from runner.errors import InputError, RunError
from runner.launch.interruption import Interruption
from runner.launch.supervisor import supervise
from runner.records.run import Ended
from runner.records.terminal.console import Console
from runner.runtime.gpus import listed
from runner.sweep.checks import Checks
from runner.sweep.grid import CHECKED_FIRST, MAX_CHECKED_UP_FRONT
from runner.sweep.halving import already_past_rung, halve
from runner.sweep.jobs import Entry, Sweep, failure, job_return

POLL_SECONDS = 0.1


class Gpus:
    """Gives separate GPUs to jobs that run at the same time."""

    def __init__(self, names: list[str]) -> None:
        self._all, self._free = names, list(names)

    def take(self, replicas: int) -> list[str] | None:
        """Reserve a GPU for each replica, or all GPUs if there are more replicas. None if not enough are free."""
        count = min(replicas, len(self._all))
        if count > len(self._free):
            return None
        taken, self._free = self._free[:count], self._free[count:]
        return taken

    def give_back(self, names: list[str]) -> None:
        self._free = [name for name in self._all if name in names or name in self._free]


class Running(NamedTuple):
    entry: Entry
    composed: DictConfig
    stop: Interruption
    """Each job has its own, so that a signal to one of its replicas stops no other job."""
    gpus: list[str]


class SweepLauncher(Launcher):
    def __init__(self, n_jobs: int, halving: int | None = None) -> None:
        self.n_jobs, self.halving = n_jobs, halving

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        if type(self.n_jobs) is not int or self.n_jobs < 1:
            raise InputError(
                f"hydra.launcher.n_jobs={self.n_jobs} is not valid. Give the number of jobs to run at once."
            )
        if self.halving is not None and (type(self.halving) is not int or self.halving < 2):
            raise InputError(
                f"hydra.launcher.halving={self.halving} is not valid. Give a whole number from 2: 3 keeps a third."
            )
        self.callbacks = hydra_context.callbacks

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        sweep = Sweep.current
        proposed = sweep.proposed(job_overrides)
        entries = list(dict.fromkeys(proposed))
        checks = Checks(entries, partial(self._check, sweep))
        now = len(entries) if len(entries) <= MAX_CHECKED_UP_FRONT else CHECKED_FIRST
        if now < len(entries):
            Console().say(f"Checking {len(entries):,} jobs: {now} now, and the rest while the first ones run.")
        jobs = []
        for _ in range(now):
            jobs.append(checks.check_before_start())
            sweep.stop_if_signalled()
        sweep.add(entries, jobs[0])
        returns: dict[Entry, JobReturn] = {}

        def train(some: Sequence[Entry], pause_at: float | None) -> None:
            returns.update(self._run_all(sweep, deque(some), checks, pause_at))
            sweep.stop_if_signalled()

        if self.halving:
            halve(entries, self.halving, train)
        else:
            train(entries, None)
        return [returns[entry] for entry in proposed]

    def _check(self, sweep: Sweep, entry: Entry) -> tuple[DictConfig, Job]:
        composed, job = sweep.check(entry)
        if self.n_jobs > 1 and job.placement and (len(job.placement.tasks) > 1 or job.placement.commands):
            raise InputError(
                f"hydra.launcher.n_jobs={self.n_jobs} would put several jobs on the hosts of {job.placement.name}.\n"
                "Leave it at 1, or submit the sweep with hydra/launcher=submitit_slurm."
            )
        if self.halving and job.placement and len(job.placement.tasks) > 1 and not job.placement.commands:
            raise InputError(
                f"hydra.launcher.halving={self.halving} needs one command that leads all jobs, and each task of "
                f"{job.placement.name} runs its own.\nLeave it out, or start the sweep in one task."
            )
        return composed, job

    def _run_all(
        self, sweep: Sweep, waiting: deque[Entry], checks: Checks, pause_at: float | None
    ) -> dict[Entry, JobReturn]:
        """Run the jobs in threads. Hydra's state is global, so the calling thread does all composing, between polls."""
        gpus = Gpus(listed() if self.n_jobs > 1 else [])
        running: dict[Future[Ended], Running] = {}
        returns: dict[Entry, JobReturn] = {}
        owners: dict[str, Entry] = {}
        twins: dict[Entry, Entry] = {}
        ready: tuple[DictConfig, Job] | None = None
        with ThreadPoolExecutor(self.n_jobs) as threads:
            while running or (waiting and not sweep.interruption.number):
                while waiting and len(running) < self.n_jobs and not sweep.interruption.number:
                    if not (ready := ready or checks.check_at_launch(waiting[0])):
                        returns[waiting.popleft()] = JobReturn(status=JobStatus.COMPLETED)
                        break
                    composed, job = ready
                    if (owner := owners.setdefault(job.folder, waiting[0])) is not waiting[0]:  # An equal job.
                        twins[waiting.popleft()], ready = owner, None
                        continue
                    job.mode = replace(job.mode, pause_at=pause_at)
                    on_cpu = job.config["trainer"]["accelerator"] == "cpu"
                    if (taken := gpus.take(0 if on_cpu else Batching.of(job.config).replicas)) is None:
                        break
                    job.hydra_files = hydra_files(composed)
                    if taken:
                        job.environment["CUDA_VISIBLE_DEVICES"] = ",".join(taken)
                    entry, stop, ready = waiting.popleft(), Interruption(), None
                    self.callbacks.on_job_start(config=composed, task_function=supervise)  # type: ignore[arg-type]
                    future = threads.submit(self._run, sweep, entry, job, stop)
                    running[future] = Running(entry, composed, stop, taken)
                if is_checking := bool(checks.pending) and not sweep.interruption.number:
                    checks.check_in_background()
                for future in wait(running, 0 if is_checking else POLL_SECONDS, FIRST_COMPLETED).done:
                    entry, composed, _, taken = running.pop(future)
                    entry.ended = future.result()
                    gpus.give_back(taken)
                    returns[entry] = job_return(composed, entry.ended)
                    self.callbacks.on_job_end(config=composed, job_return=returns[entry])
                for one in running.values():
                    one.stop.number = one.stop.number or sweep.interruption.number
                    one.stop.urgent = sweep.interruption.urgent
        for entry, owner in twins.items():
            if owner.ended:
                entry.ended, returns[entry] = owner.ended, returns[owner]
        return returns

    def _run(self, sweep: Sweep, entry: Entry, job: Job, stop: Interruption) -> Ended:
        console = Console(prefix=f"[{entry.number}] " if self.n_jobs > 1 else "")
        try:
            if ended := already_past_rung(job):
                return ended
            if self.n_jobs == 1:
                console.say()
            console.say(f"Job {entry.number}: {entry.name}")
            return supervise(job, sweep.spawner, console, stop)
        except (InputError, RunError, OSError) as error:
            console.warn(f"Error: {error}")
            return failure(job, str(error))
