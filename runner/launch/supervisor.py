"""Running one job: its folder, its processes and its outcome."""

import time
from collections.abc import Sequence
from contextlib import closing

from runner.config.arithmetic import Arithmetic
from runner.config.job import Job
from runner.contracts import Member
from runner.launch.agent import Agent
from runner.launch.attempt import POLL_SECONDS, Attempt, Outcome
from runner.launch.hosts import Hosts
from runner.launch.interruption import Interruption
from runner.launch.process import Assignment
from runner.launch.seating import seats
from runner.launch.spawner import Spawner
from runner.records.console import Console
from runner.records.report import shown_path
from runner.records.run import Ended, Run


def supervise(job: Job, spawner: Spawner, console: Console, interruption: Interruption) -> Ended:
    """Do this task's part of the job. Under a cluster, only the first task supervises and records."""
    arithmetic = Arithmetic.of(job.config)
    seated = seats(arithmetic, job.placement)
    if job.placement and job.placement.index:
        return Ended(job, Agent(job, seated[job.placement.index], spawner, console, interruption).serve())
    members = arithmetic.strategy.members(arithmetic.replicas)
    with closing(Hosts(job, seated, spawner)) as hosts:
        try:
            run = Run(job, arithmetic, console)
        except Exception as error:
            hosts.dismiss_all(2, str(error))
            raise

        def assign(member: Member) -> Assignment:
            folder = str(run.folder.path) if member == members[0] else None
            return Assignment(member, members, job.config, job.tasks, folder)

        outcome = Outcome("failed", 1)
        try:
            outcome = Attempt(run, hosts, interruption, assign).watch()
        finally:
            ended = run.end(outcome.status, outcome.code, outcome.message, lambda: interruption.urgent)
            where = f"{shown_path(run.folder.path)} on {hosts.name(0)}"
            hosts.dismiss_all(
                ended.code, outcome.message or f"The run is {outcome.status}, and is recorded in {where}."
            )
        if ended.code == 0:
            _answer_latecomers(hosts, seated, console, interruption)
    return ended


def _answer_latecomers(hosts: Hosts, seated: Sequence[object], console: Console, interruption: Interruption) -> None:
    """A listed task that found nobody here could not tell a finished run from a broken network."""
    if unmet := [hosts.name(task) for task in range(len(seated)) if task not in hosts.met]:
        console.say(f"Waiting up to {hosts.timeout:g} s to tell {', '.join(unmet)} that the run is over.")
    deadline = time.monotonic() + hosts.timeout
    while len(hosts.met) < len(seated) and time.monotonic() < deadline and not interruption.number:
        time.sleep(POLL_SECONDS)
