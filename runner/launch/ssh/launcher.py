"""Starting a run's tasks by command, as cluster=ssh does, and showing the first task's console here."""

import json
import os
import queue
import secrets
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from runner.comm import Channel, Message, network
from runner.comm.channel import Pipes
from runner.config.job import Job
from runner.config.script import fit_folder
from runner.contracts import Placement
from runner.errors import RunError
from runner.launch.cluster.rendezvous import check_protocol
from runner.launch.fits import first_folder, fit_of
from runner.launch.interruption import Interruption
from runner.launch.monitor import POLL_SECONDS
from runner.launch.ssh import copies
from runner.launch.watchdog import LOG_LINES, quoted
from runner.records.folder import SUMMARY
from runner.records.remote.fetching import fetch
from runner.records.remote.folder import open_folder
from runner.records.run import Ended
from runner.records.terminal.console import Console
from runner.records.terminal.report import resume_command
from runner.records.tracker import for_another_host
from runner.text import program, shown_path, url_of

LEAVE_SECONDS = 5
NOTICE_SECONDS = 5
# A new connection and a new interpreter get this long, however short trainer.timeout is.
HELLO_SECONDS = 20
# Exit statuses that are ssh's own, rather than the remote command's.
SSH_FAILURES = (255, -signal.SIGKILL)


class Task:
    """Emits the task's messages and, last of all, `exit`, whose code is None if the task was lost."""

    def __init__(
        self, name: str, command: Sequence[str], timeout: float, emit: Callable[[tuple["Task", Message]], None]
    ) -> None:
        self.name, self._timeout, self._emit = name, timeout, emit
        pipe = subprocess.PIPE
        # In a session of its own, so that Ctrl-C reaches the run as a request rather than as a cut connection.
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)
        assert self.process.stdin and self.process.stdout
        self.pipes = Pipes(self.process.stdout, self.process.stdin)
        self.channel = Channel(self.pipes)
        threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        errors: deque[bytes] = deque(maxlen=LOG_LINES)
        error_reader = threading.Thread(target=errors.extend, args=(self.process.stderr,), daemon=True)
        error_reader.start()
        for message in self.channel:
            if message["kind"] == "hello":  # Until then the launcher keeps the time, and is more patient.
                self.pipes.timeout = self._timeout
            self._emit((self, message))
        code, cause = None, f"it has been silent for trainer.timeout={self._timeout:g} s."
        if not isinstance(self.channel.error, TimeoutError):
            with suppress(subprocess.TimeoutExpired):
                code = self.process.wait(self._timeout)
                error_reader.join(1)
                output = quoted(line.decode(errors="replace").rstrip() for line in list(errors))
                cause = f"ssh ended with status {code}.{output}"
        self._emit((self, {"kind": "exit", "code": None if code in SSH_FAILURES else code, "cause": cause}))


class Exit(Exception):
    """The run is over, with the exit status that is its argument."""


class Launcher:
    """Starts each task by command, and talks to `runner.launch.remote` at the other end of its channel."""

    def __init__(self, job: Job, console: Console, interruption: Interruption) -> None:
        assert job.placement and job.placement.commands
        self.job, self.placement, self.console, self.interruption = job, job.placement, console, interruption
        self.timeout = job.config["trainer"]["timeout"]
        self.folder = first_folder(job) if job.earlier else Path(job.folder)
        self._started = self._told_to_stop = self._copied = False
        if job.earlier is None and not (job.scratch or url_of(job.folder)):
            # Claimed only to see that it is free: on a shared disk the first host is about to claim it.
            trial = open_folder(job, console.warn, resumes=False)
            trial.undo()
            trial.unlock()
            self.folder = trial.path
        self._config = {**job.config, "logger": for_another_host(job.config["logger"])}
        self.events: queue.SimpleQueue[tuple[Task, Message]] = queue.SimpleQueue()
        commands = zip(job.placement.tasks, job.placement.commands, strict=True)
        self.tasks = [Task(name, command, self.timeout, self.events.put) for name, command in commands]
        self.first = self.tasks[0]

    def run(self) -> Ended:
        ended = Ended(self.job, 1)
        try:
            self._start(self._await_hellos())
            while True:
                self._answer(self._next_request(), ended)
        except Exit as end:
            (ended.code,) = end.args
        finally:
            self.console.end_progress()
            self._disconnect()
        if self._copied:
            self.console.say(f"The run folder is on {self.first.name}, with a copy here: {shown_path(self.folder)}")
        fetch(folder := fit_folder(self.folder, fit_of(self.job)))
        self.console.opened(folder, self.folder)
        return ended

    def _await_hellos(self) -> list[Message]:
        hellos: dict[Task, Message] = {}
        began, patience, noticed = time.monotonic(), max(self.timeout, HELLO_SECONDS), False
        while silent := ", ".join(task.name for task in self.tasks if task not in hellos):
            if time.monotonic() - began > patience:
                raise RunError(
                    f"No answer over ssh from {silent} within {patience:g} s.\n"
                    "Check that ssh reaches each from here, or raise trainer.timeout."
                )
            if time.monotonic() - began > NOTICE_SECONDS and not noticed:
                noticed = True
                self.console.say(f"Waiting for ssh to reach {silent}.")
            match self._poll():
                case task, {"kind": "exit", "cause": cause}:
                    raise RunError(
                        f"{task.name} could not start its task: {cause}\n"
                        "Check that ssh reaches it without a prompt, and that cluster.python has Lockstep installed "
                        "there."
                    )
                case task, {"kind": "hello"} as hello:
                    check_protocol(task.name, hello)
                    task.channel.keep_alive()
                    hellos[task] = hello
        return [hellos[task] for task in self.tasks]

    def _start(self, hellos: Sequence[Message]) -> None:
        folder = shown_path(Path(self.job.folder) if self.job.earlier else self.folder)
        secret = secrets.token_hex()
        for index, task in enumerate(self.tasks):
            placement = placement_of_task(self.placement, index, hellos)
            job = replace(self.job, config=self._config, placement=placement, folder=folder)
            task.channel.emit("job", job=asdict(job), secret=secret, program=program())
        self._started = True

    def _poll(self) -> tuple[Task, Message] | None:
        stop = self.interruption
        if stop.number and (stop.urgent or not self._started):
            self.first.channel.emit("interrupt", number=stop.number, urgent=True)
            raise Exit(stop.code)
        if stop.number and not self._told_to_stop:
            self._told_to_stop = True
            self.first.channel.emit("interrupt", number=stop.number, urgent=False)
        try:
            return self.events.get(timeout=POLL_SECONDS)
        except queue.Empty:
            return None

    def _next_request(self) -> Message:
        """The next request of the first task, which speaks for the others."""
        while True:
            match self._poll():
                case task, {"kind": "error", "text": text}:  # One that never reached the first has nobody else to tell.
                    self.console.end_progress()
                    self.console.warn(f"Error{'' if task is self.first else f' on {task.name}'}: {text}")
                case self.first, {"kind": "exit", "code": None, "cause": cause}:
                    remedy = f"\nOnce it is back, resume with: {resume_command(self.folder)}"
                    raise RunError(
                        f"{self.first.name} was lost: {cause}{remedy if (self.folder / SUMMARY).exists() else ''}"
                    )
                case self.first, {"kind": "exit", "code": code}:
                    raise Exit(code)
                case self.first, {"kind": "console", "call": "say" | "warn" | "progress" | "end_progress"} as message:
                    getattr(self.console, message["call"])(*message["arguments"])
                case self.first, message:
                    return message

    def _answer(self, request: Message, ended: Ended) -> None:
        channel = self.first.channel
        match request:
            case {"kind": "offer", "name": name, "summaries": summaries}:
                self.folder = self.folder.with_name(os.path.basename(name))
                wanted = not url_of(self.folder) and (self._copied or self._wants_copy(summaries))
                self._copied = False
                channel.emit("answer", copy=wanted)
                if wanted:
                    copies.receive(self.folder, self._next_request, json.loads(summaries[0])["created"])
                    self._copied = True
            case {"kind": "catch_up", "checkpoint": theirs}:
                behind = theirs is None or theirs < copies.newest_checkpoint(self.folder)
                channel.emit("answer", copy=behind)
                if behind:
                    copies.send(self.folder, channel)
            case {"kind": "ended"}:
                ended.summary, ended.findings = request["summary"], request["findings"]

    def _wants_copy(self, theirs: list[str]) -> bool:
        """Whether to copy the run folder here: not if it is the same folder, nor if ours holds another run."""
        ours = copies.summaries(self.folder)
        return not ours or (ours != theirs and json.loads(ours[0]).get("id") == json.loads(theirs[0])["id"])

    def _disconnect(self) -> None:
        for task in self.tasks:
            task.pipes.writer.close()
        deadline = time.monotonic() + LEAVE_SECONDS
        for task in self.tasks:
            try:
                task.process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                task.process.kill()


def placement_of_task(placement: Placement, index: int, hellos: Sequence[Message]) -> Placement:
    """The launcher's placement as task `index` sees it, with the addresses that ssh has revealed."""
    hosts = [hello["host"] for hello in hellos]
    if all(map(network.is_loopback, [*hosts, placement.host or hosts[0]])):
        bind = first = network.LOOPBACK
    else:
        bind = network.EVERYWHERE
        # A first host that we reach on loopback is the launcher's own.
        first = placement.host or (hellos[index]["launcher"] if network.is_loopback(hosts[0]) else hosts[0])
    devices = placement.replicas[index]
    return replace(
        placement,
        index=index,
        host=first,
        bind=bind,
        commands=None,
        first_device=hosts[:index].count(hosts[index]) * devices,
        replicas_on_host=hosts.count(hosts[index]) * devices,
    )
