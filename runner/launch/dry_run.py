"""Loading an experiment in a process of its own, only to learn its facts."""

import time
from dataclasses import replace

from runner.comm import Message
from runner.config.batching import Batching
from runner.config.job import Job
from runner.contracts import Config
from runner.errors import InputError, RunError, error_for
from runner.launch.cluster.hosts import Hosts
from runner.launch.local.spawner import Spawner
from runner.launch.monitor import Monitor
from runner.launch.watchdog import ProcessState
from runner.records.terminal.console import Console
from runner.runtime.assignment import Assignment, Mode


def dry_run(job: Job, spawner: Spawner, console: Console) -> Config:
    """Starts the leader alone, on this host and with no run folder, and ends it once it has loaded."""
    batching = Batching.of(job.config)
    members = batching.strategy.members(batching.replicas)
    failures: list[tuple[int, str]] = []

    def on_event(process: ProcessState, message: Message) -> None:
        match message["kind"]:
            case "progress":
                console.progress(message["label"], message["done"], message["total"], message["unit"])
            case "failed":
                failures.append((message["code"], message["text"]))
            case "exit":
                failures.append((1, process.exit_message(message["code"])))

    # cluster.interface may name one that only the cluster's hosts have.
    monitor = Monitor(Hosts(replace(job, config={**job.config, "cluster": {}}), [members[:1]], spawner), on_event)
    try:
        leader = monitor.start(Assignment(members[0], members, job.config, job.tasks, None, job.mode, unset=job.unset))
        while not leader.facts:
            if failures:
                raise error_for(*failures[0])
            if leader.is_stuck(time.monotonic(), monitor.hosts.timeout):
                failures.append((1, monitor.diagnose([leader])))
            monitor.poll()
        return leader.facts
    finally:
        console.end_progress()
        monitor.kill_all()


def ask_loader(job: Job) -> Config:
    """The keys under `batch` that the training loader sets. It is built as for one device, whatever the layout."""
    config = {**job.config, "trainer": {**job.config["trainer"], "nodes": 1, "devices": 1}}
    with Spawner.kept() as spawner:
        try:
            return dry_run(replace(job, config=config, mode=Mode(reads_loader=True)), spawner, Console())["batch"]
        except (InputError, RunError) as error:
            # A launcher for ssh or Slurm may lack data that the run's hosts have.
            raise type(error)(
                f"{error}\nThe data was built on this host to read its loader's batch. "
                "If only others have it, give batch.size a number and set batch.shuffle."
            ) from error
