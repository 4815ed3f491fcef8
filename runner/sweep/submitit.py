"""Sweeps through Hydra's own submitit launcher, in which each job is a Slurm job."""

import copy
import math
import os
import re
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import JobReturn
from omegaconf import DictConfig, open_dict

from runner.config.batching import Batching
from runner.config.composition.compose import Composer, overrides_of, typed
from runner.config.job import Job
from runner.contracts import Config
from runner.errors import InputError, RunError
from runner.files import RUN_FILES, conflicting_paths
from runner.internals.hydra import returned_value
from runner.launch.dry_run import ask_loader
from runner.launch.interruption import Interruption
from runner.launch.local.spawner import Spawner
from runner.launch.supervisor import supervise
from runner.records.run import Ended
from runner.records.terminal.console import Console
from runner.resume.changes import is_complete
from runner.sweep.folders import resume_if_stored
from runner.sweep.grid import MAX_CHECKED_UP_FRONT, checking_order
from runner.sweep.jobs import Entry, Sweep, failure, job_return

DEFAULT_ARRAY_SIZE = 1001  # Slurm's default.


@dataclass
class SubmittedJob:
    """The task function. submitit pickles it, and calls it in every task of the job."""

    config_dirs: Sequence[str]
    config_name: str
    names: dict[int, tuple[str, str]] = field(default_factory=dict)
    """The name of each job and of its setting, by job number."""

    def __call__(self, _: DictConfig) -> dict[str, Any]:
        hydra, console = HydraConfig.get(), Console()
        composer = Composer(self.config_dirs, self.config_name, ask_loader)
        composed = composer.compose([typed(override) for override in overrides_of(hydra)])
        with open_dict(composed):
            composed.hydra.job.id, composed.hydra.job.num = hydra.job.id, hydra.job.num
        if os.environ.get("SLURM_NTASKS") == "1" and hydra.runtime.choices.get("cluster") != "local":
            if "factor" in composed.scaling:
                composed.scaling.factor = composed.scaling.factor  # Resolved, since it follows the nodes as typed.
            composed.trainer.nodes = 1  # A strategy with one replica was given one node.
        with Interruption() as interruption, save_before_requeue(interruption), Spawner.kept() as spawner:
            try:
                job = composer.job(composed, hydra.runtime.output_dir)
                job.sweep, job.hydra_files = str(hydra.sweep.dir), {}  # Hydra has written those.
                job.name, job.recorded["setting"] = self.names[hydra.job.num]
                resume_if_stored(job)
                ended = supervise(job, spawner, console, interruption)
                result = {"code": ended.code, "summary": ended.summary}
            except (InputError, RunError) as error:
                console.warn(f"Error: {error}")
                result = {"code": 1, "summary": {"status": "failed", "error": str(error)}}
            if not result["code"]:
                interruption.number = None  # A finished run needs no requeue.
        if interruption.number and os.environ.get("SLURM_PROCID") == "0":
            # A result from the first task would tell the sweep that the job is over, and Slurm may yet requeue it.
            raise SystemExit(interruption.code)
        return result


class Submitter:
    """Wraps submitit's launcher, to check the jobs and to request the resources that each needs."""

    def __init__(self, launcher: Any, sweep: Sweep) -> None:
        from runner.internals.submitit import watch_the_queue  # It imports submitit, which is optional.

        self.launcher, self.sweep, self.console = launcher, sweep, Console()
        self.task: SubmittedJob = launcher.task_function
        self.jobs: dict[Entry, Job] = {}
        self.composed: dict[Entry, DictConfig] = {}
        watch_the_queue()

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        proposed = self.sweep.proposed(job_overrides)
        self._check(distinct := list(dict.fromkeys(proposed)))
        owners = {entry.folder: entry for entry in reversed(distinct)}  # Equal jobs run once.
        for entry in (entry for entry in distinct if owners[entry.folder] is entry):
            job = self.jobs[entry]
            if job.earlier and is_complete(job):
                entry.ended = Ended(job, 0, job.earlier)
            self.console.say(f"{'Skipping finished' if entry.ended else 'Submitting'} job {entry.number}: {entry.name}")
        # Hydra numbers an array's jobs consecutively, so a skipped job ends an array.
        due = {entry: self._request(self.jobs[entry]) for entry in owners.values() if not entry.ended}
        groups, size = (
            [(request, list(group)) for request, group in groupby(distinct, due.get) if request],
            array_size(),
        )
        arrays = [(request, group[at : at + size]) for request, group in groups for at in range(0, len(group), size)]
        self.task.names = {entry.place: (entry.name, entry.setting) for entry in distinct}
        self.sweep.composer.loader.forget()  # It is pickled for each job.
        threads = [threading.Thread(target=self._submit, args=array, daemon=True) for array in arrays]
        for thread in threads:
            thread.start()
        # The deadline is Slurm's time limit, hydra.launcher.timeout_min.
        while waiting := [thread for thread in threads if thread.is_alive()]:
            if self.sweep.interruption.number:
                self.console.warn("The submitted jobs go on. End them with scancel.")
                raise KeyboardInterrupt
            waiting[0].join(0.2)
        for entry in distinct:
            entry.ended = owners[entry.folder].ended
        composed, self.composed = self.composed, {}
        return [job_return(composed[entry], entry.ended) for entry in proposed if entry.ended]

    def _check(self, entries: Sequence[Entry]) -> None:
        """Check all jobs first, since a submitted job cannot be held back when a later one turns out to be wrong."""
        if is_large := len(entries) > MAX_CHECKED_UP_FRONT:
            self.console.say(f"Checking {len(entries):,} jobs before any is submitted.")
        try:
            for done, place in enumerate(checking_order([entry.overrides for entry in entries]), 1):
                entry = entries[place]
                self.composed[entry], self.jobs[entry] = self.sweep.check(entry)
                # Hydra writes into the folder before the job itself can refuse it.
                if not self.jobs[entry].earlier and (found := conflicting_paths(Path(str(entry.folder)), RUN_FILES)):
                    raise InputError(f"{found[0]} is in the way of job {entry.number}. Set hydra.sweep.dir to another.")
                self.sweep.stop_if_signalled()
                if is_large:
                    self.console.progress("Checking", done, len(entries), "job")
        finally:
            self.console.end_progress()
        self.sweep.add(entries, self.jobs[entries[0]])

    def _request(self, job: Job) -> Config:
        """The job's nodes, and CPUs for each task's replicas and loader workers. Slurm's default is one for a task."""
        asked, trainer, nodes = self.launcher.params, job.config["trainer"], self._nodes(job)
        if asked.get("cpus_per_task") or asked.get("cpus_per_gpu"):
            return {"nodes": nodes}
        gpus = int(asked.get("gpus_per_node") or 1)
        on_node = max(math.ceil(Batching.of(job.config).replicas / nodes), gpus if trainer["devices"] == 1 else 1)
        replicas = math.ceil(on_node / asked["tasks_per_node"])
        return {"nodes": nodes, "cpus_per_task": replicas * ((trainer["threads"] or 1) + trainer["loader_workers"])}

    def _nodes(self, job: Job) -> int:
        asked, nodes = self.launcher.params["nodes"], job.config["trainer"]["nodes"]
        if job.choices.get("cluster") == "local":
            return 1
        if asked > 1 and nodes not in (1, asked):
            raise InputError(f"trainer.nodes={nodes} is set, and hydra.launcher.nodes={asked}. Set only trainer.nodes.")
        return asked if asked > 1 else min(nodes, Batching.of(job.config).replicas)

    def _overrides(self, entry: Entry) -> list[str]:
        """The job's overrides, plus its folder, which Hydra would otherwise choose by the job's position."""
        subfolder = QuotedString(os.path.relpath(str(entry.folder), self.jobs[entry].sweep), Quote.single)
        return [*entry.overrides, f"hydra.sweep.subdir={subfolder.with_quotes()}"]

    def _submit(self, request: Config, entries: list[Entry]) -> None:
        launcher = copy.copy(self.launcher)
        launcher.params = {**launcher.params, **request}
        try:
            returns = launcher.launch(list(map(self._overrides, entries)), entries[0].place)
        except Exception as error:  # Such as a refusal from sbatch.
            returns = [error] * len(entries)
        for entry, returned in zip(entries, returns, strict=True):
            job, result = self.jobs[entry], returned_value(returned)
            if isinstance(result, dict):
                entry.ended = Ended(job, result["code"], result["summary"])
            else:
                entry.ended = failure(job, str(result or "Slurm gave no result."))
            if cause := entry.summary.get("error"):
                self.console.warn(f"Error in job {entry.number}: {cause}")


def array_size() -> int:
    """The largest job array that this cluster accepts, or 1 if arrays are disabled."""
    sizes = []
    with suppress(OSError, subprocess.SubprocessError):
        shown = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True, timeout=30).stdout
        sizes = [int(size) for size in re.findall(r"(?:MaxArraySize|max_array_tasks) *= *(\d+)", shown)]
    return max(1, min(sizes, default=DEFAULT_ARRAY_SIZE))


@contextmanager
def save_before_requeue(interruption: Interruption) -> Iterator[None]:
    """On the signal that precedes Slurm's time limit, let the run save before submitit's own handler requeues it."""
    warning = signal.Signals["SIG" + os.environ.get("SUBMITIT_PREEMPT_SIGNAL", "USR2")]

    def stop(number: int, _: object) -> None:
        interruption.number = interruption.number or number

    def requeue() -> None:
        """Call submitit's handler. Its exception is deferred to the end of the block, so that the logger can finish."""
        if interruption.number == warning and callable(handler) and not raised:
            try:
                handler(warning, None)
            except BaseException as error:
                raised.append(error)

    raised: list[BaseException] = []
    handler, interruption.requeue = signal.signal(warning, stop), requeue
    # Slurm signals every process of the job, and this signal would kill our child processes. They inherit the signal
    # mask set below. This thread is started before the mask is set, so it receives the signal for this process.
    over = threading.Event()
    threading.Thread(target=over.wait, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_BLOCK, [warning])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [warning])
        over.set()
        signal.signal(warning, handler)
    requeue()
    if raised:
        raise raised[0]
