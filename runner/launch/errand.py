"""Loading an experiment in a process of its own, only to learn its facts."""

import queue
import time

from runner.config.arithmetic import Arithmetic
from runner.config.job import Job
from runner.contracts import Config
from runner.errors import InputError, RunError
from runner.launch.channel import Message
from runner.launch.host import Host
from runner.launch.process import Assignment
from runner.launch.spawner import Spawner
from runner.launch.watchdog import Watched
from runner.records.console import Console


def errand(job: Job, spawner: Spawner, console: Console) -> Config:
    arithmetic = Arithmetic.of(job.config)
    members = arithmetic.strategy.members(arithmetic.replicas)
    events: queue.SimpleQueue[Message] = queue.SimpleQueue()
    host = Host(job, members[:1], spawner, lambda _, message: events.put(message))
    host.start(Assignment(members[0], members, job.config, job.tasks, folder=None))
    watched = Watched(members[0], time.monotonic(), time.monotonic())
    timeout = job.config["trainer"]["timeout"]
    try:
        while not watched.is_stuck(time.monotonic(), timeout):
            try:
                message = events.get(timeout=1)
            except queue.Empty:
                continue
            match message["kind"]:
                case "ready":
                    return message["facts"]
                case "beat":
                    watched.observe(message, time.monotonic())
                case "output":
                    watched.log.append(message["text"])
                case "progress":
                    console.progress(message["label"], message["done"], message["total"], message["unit"])
                case "failed":
                    raise (InputError if message["code"] == 2 else RunError)(message["text"])
                case "exit":
                    raise RunError(watched.obituary(message["code"]))
        raise RunError(watched.diagnosis(time.monotonic(), timeout))
    finally:
        console.end_progress()
        host.kill_all()
