"""Running one job: its folder, its processes and its outcome."""

import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from runner.config.batching import Batching
from runner.config.job import Job
from runner.contracts import Member
from runner.errors import InputError
from runner.launch.attempt import Attempt
from runner.launch.cluster.agent import Agent
from runner.launch.cluster.hosts import Hosts, task_members
from runner.launch.cluster.rendezvous import agreed_settings
from runner.launch.cluster.requeue import requeue_if_warned
from runner.launch.elastic.policy import Absences, ElasticPolicy
from runner.launch.fits import Fits, first_folder
from runner.launch.interruption import Interruption
from runner.launch.local.capacity import check_capacity
from runner.launch.local.spawner import Spawner
from runner.launch.monitor import POLL_SECONDS, Monitor
from runner.launch.policy import Outcome, Policy, Restarts
from runner.launch.ssh.launcher import Launcher
from runner.records.remote.fetching import free_space
from runner.records.remote.folder import send_finished
from runner.records.run import Ended, Run
from runner.records.terminal.console import Console
from runner.records.terminal.report import closing as closing_text
from runner.resume.branch import make_branch
from runner.resume.changes import is_complete
from runner.resume.restart import resume_if_restarted
from runner.runtime.assignment import Assignment
from runner.text import shown, shown_path


def supervise(job: Job, spawner: Spawner, console: Console, interruption: Interruption) -> Ended:
    """Do this task's part of the job. Under a cluster, only the first task supervises and records."""
    make_branch(job, console.warn)
    if job.placement and job.placement.commands:
        return Launcher(job, console, interruption).run()
    composed = None
    if not (job.placement and job.placement.index):
        if job.earlier is None:
            # The other tasks know nothing of what a stored run has settled.
            composed = agreed_settings(job) if job.placement else None
            resume_if_restarted(job, console)
        send_finished(job, console.warn)
    batching = Batching.of(job.config)
    assigned = task_members(batching, job.placement)
    check_capacity(assigned[job.placement.index if job.placement else 0], job.config["trainer"]["loader_workers"])
    if job.placement and job.placement.index:
        return Ended(job, Agent(job, assigned[job.placement.index], spawner, console, interruption).serve())
    is_elastic = bool(batching.strategy.min_replicas) and job.mode.only_trains
    with closing(Hosts(job, assigned, spawner, is_elastic, composed)) as hosts:
        fits = Fits(job)
        job, code, message = fits.first(), 2, ""
        try:
            while True:
                ended, message = _supervise_run(job, fits, hosts, console, interruption)
                fits.note(ended)
                if (code := ended.code) or not ended.summary.get("has_next_fit"):
                    break
                job = fits.after(job)
        except Exception as error:
            code, message = 2 if isinstance(error, InputError) else 1, str(error)
            raise
        finally:
            hosts.dismiss_all(code, message)
            for member in hosts.kept:
                hosts.send(member, "kill")
        if code == 0:
            _dismiss_late_tasks(hosts, console, interruption)
    ended = fits.result(ended)
    console.opened(folder := Path(ended.job.folder), first_folder(ended.job))
    free_space(folder)
    return ended


def _supervise_run(job: Job, fits: Fits, hosts: Hosts, console: Console, stop: Interruption) -> tuple[Ended, str]:
    """Supervise the run. Also returns the final message for the other tasks."""
    if job.earlier and is_complete(job):
        console.say(f"This run is finished, and is left as it is.\n{closing_text(job.earlier, Path(job.folder))}")
        return Ended(job, 0, job.earlier), "The run is finished."
    run = Run(job, Batching.of(job.config), console)
    job.folder = str(run.folder.path)
    console.opened(run.folder.path, first_folder(job))
    if len(hosts.task_members) > 1 and not hosts.authenticator.ready.is_set():
        hosts.authenticator.prepare(run.folder, run.note)

    def requeue(code: int) -> None:
        """Requeue before any other task exits, since srun may then kill this one."""
        if code:
            stop.requeue()
        requeue_if_warned(job, code, console)

    outcome = Outcome("failed", 1)
    try:
        outcome = _attempt_until_over(run, fits.first_id(run), hosts, stop)
    finally:
        ended = run.end(outcome.status, outcome.code, outcome.message, lambda: stop.urgent, requeue)
    where = f"{shown_path(run.folder.path)} on {hosts.name(0)}"
    return ended, outcome.message or f"The run is {outcome.status}, and is recorded in {where}."


def _attempt_until_over(run: Run, first_id: str | None, hosts: Hosts, interruption: Interruption) -> Outcome:
    job, restarts, absences = run.job, Restarts(run), Absences()

    def assign(member: Member, members: list[Member]) -> Assignment:
        folder = str(run.folder.path) if member == members[0] else None
        assignment = Assignment(
            member, members, job.config, job.tasks, folder, job.mode, run.sources.files, run.logger_client, job.unset
        )
        assignment.monitor = job.monitor
        if first_id:
            assignment.script = {"id": first_id, "is_settled": "task_candidates" not in run.summary}
        assignment.logs_replicas = hosts.is_elastic or run.has_been_resized
        if hosts.is_elastic:
            assignment.run_folder, assignment.is_remote = str(run.folder.path), hosts.task_of[member] > 0
        return assignment

    policy: Callable[[Monitor], Policy] = partial(Policy, run, interruption, assign)
    if hosts.is_elastic:
        policy = partial(ElasticPolicy, run, interruption, assign, restarts, absences)
    while True:
        outcome = Attempt(hosts, policy).watch()
        if interruption.number:
            return replace(outcome, code=interruption.code) if outcome.starts_again else outcome
        if outcome.starts_again:
            continue
        # A process that was killed says little against CUDA graphs, so they are kept while restarts are left.
        count = outcome.transient and (outcome.was_killed or not outcome.used_graphs) and restarts.take()
        if outcome.used_graphs and not count:
            outcome.settings = {"graphs": False}
        if outcome.settings:
            job.config["trainer"] |= outcome.settings
            how = ", with " + " ".join(f"trainer.{k}={shown(v)}" for k, v in outcome.settings.items())
        elif outcome.is_resized:
            how = ", with the remaining replicas"
        elif count:
            how = f" ({count})"
            absences.left_out.clear()
        else:  # No signal has come, so a run that stopped short has reached a sweep's rung.
            return Outcome("pruned") if outcome.status == "interrupted" and job.mode.pause_at else outcome
        run.console.end_progress()
        run.console.warn(f"Warning: {outcome.message}\nRestarting from the last checkpoint{how}.")


def run_in_scratch(job: Job, console: Console | None = None) -> Ended:
    """Supervise a job for its answer alone, in a folder that is thrown away. Only errors and warnings are shown."""
    trainer = {**job.config["trainer"], "max_restarts": 0}
    with tempfile.TemporaryDirectory(prefix="lockstep-") as folder, Interruption() as stop, Spawner.kept() as spawner:
        config = {**job.config, "logger": {}, "trainer": trainer}
        job = replace(job, config=config, folder=folder, hydra_files={}, earlier=None, source=None, scratch=True)
        return supervise(job, spawner, console or Console(quiet=True), stop)


def _dismiss_late_tasks(hosts: Hosts, console: Console, interruption: Interruption) -> None:
    """Tell tasks that never arrived that the run is over, or they could not tell that from a broken network."""
    if awaited := ", ".join(map(hosts.name, sorted(hosts.awaited))):
        console.say(f"Waiting up to {hosts.timeout:g} s to tell {awaited} that the run is over.")
    deadline = time.monotonic() + hosts.timeout
    while hosts.awaited and time.monotonic() < deadline and not interruption.number:
        time.sleep(POLL_SECONDS)
