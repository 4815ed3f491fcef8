"""Running one job: its folder, its processes and its outcome."""

from runner.config.arithmetic import Arithmetic
from runner.config.job import Job
from runner.launch.attempt import Attempt, Outcome
from runner.launch.interruption import Interruption
from runner.launch.process import Assignment
from runner.launch.spawner import Spawner
from runner.records.console import Console
from runner.records.run import Run


def supervise(job: Job, spawner: Spawner, console: Console, interruption: Interruption) -> Run:
    arithmetic = Arithmetic.of(job.config)
    members = arithmetic.strategy.members(arithmetic.replicas)
    run = Run(job, arithmetic, console)
    outcome = Outcome("failed", 1)
    try:
        assignments = [
            Assignment(
                member,
                members,
                job.config,
                job.tasks,
                folder=str(run.folder.path) if member == members[0] else None,
                working_folder=job.working_folder,
                environment=job.environment,
                local_rank=number,
                local_count=len(members),
            )
            for number, member in enumerate(members)
        ]
        outcome = Attempt(run, spawner, interruption).watch(assignments)
    finally:
        run.end(outcome.status, outcome.code, outcome.message)
    return run
