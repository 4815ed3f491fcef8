"""The processes of a run on this host. Everything they do reaches the supervisor as events."""

import os
import re
import signal
import socket
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, replace
from typing import Any

import psutil

from runner.comm import Channel, Message, handshake
from runner.config import secrets
from runner.config.identity import with_own_places
from runner.config.job import Job
from runner.contracts import Member
from runner.launch.local.spawner import Spawner
from runner.runtime import cores, instructions
from runner.runtime.assignment import Assignment
from runner.runtime.heartbeat import LOADING, STARTING, Heartbeat
from runner.text import counted

Emit = Callable[[Member, Message], None]

BEAT_SECONDS = 0.2
DRAIN_SECONDS = 2
MAX_OUTPUT_LINE_BYTES = 1 << 16
# Scripts colour their logs, and the console would show those codes as text.
COLOURS = re.compile(rb"\x1b\[[0-9;]*m")
TEXT_FIELDS = ("text", "reason", "warnings", "inexact", "data_notes", "base_model")


class Child:
    """Emits `started`, `heartbeat`, `output`, the process's own messages and, last of all, `exit`."""

    def __init__(self, spawner: Spawner, assignment: Assignment, emit: Emit) -> None:
        self._spawner = spawner
        self._emit: Callable[[Message], None] = lambda message: emit(assignment.member, _concealed(message))
        ours, theirs = socket.socketpair()
        (stdout, stdout_end), (stderr, stderr_end) = os.pipe(), os.pipe()
        with theirs, tempfile.TemporaryFile() as memory:
            self._heartbeat = Heartbeat(memory.fileno())
            descriptors = [theirs.fileno(), memory.fileno(), stdout_end, stderr_end]
            self._lease = spawner.spawn(descriptors, assignment.environment)
        os.close(stdout_end)
        os.close(stderr_end)
        self.channel = Channel(ours)
        self._readers = [
            _thread(self._forward_messages),
            _thread(self._forward_output, stdout, "stdout"),
            _thread(self._forward_output, stderr, "stderr"),
        ]
        self.channel.emit("assignment", assignment=asdict(assignment))
        _thread(self._watch)

    def kill(self) -> None:
        with suppress(OSError):
            self._lease.connection.shutdown(socket.SHUT_WR)

    def _watch(self) -> None:
        pid = code = None
        with closing(self._lease), suppress(OSError):
            started = self._lease.receive()
            pid = started["pid"]
            self._emit({"kind": "started", "pid": pid, "host": socket.gethostname()})
            while not self._lease.has_message(BEAT_SECONDS):
                self._emit({"kind": "heartbeat", **self._place(pid, started["is_warm"])})
            code = self._lease.receive()["code"]
        if pid is None:
            for text in self._spawner.output().splitlines():
                self._emit({"kind": "output", "stream": "stderr", "text": text})
        elif code is None:  # The zygote has died, and cannot end what this process started.
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        for reader in self._readers:
            reader.join(DRAIN_SECONDS)
        self.channel.close()
        self._emit({"kind": "exit", "code": code, **self._heartbeat.read()})

    def _place(self, pid: int, is_warm: bool) -> Message:
        place = self._heartbeat.read()
        # The watchdog's long patience is for imports and downloads, and these processes are doing neither.
        # The changed counts restart its clocks.
        if is_warm and place["phase"] == STARTING:
            place |= {"phase": "taking its assignment", "beats": -1, "ticks": -1}
        elif place["phase"] == LOADING and _is_stopped(pid):
            place |= {"phase": f"{LOADING} (stopped by a signal)", "beats": -1, "ticks": -1}
        return place

    def _forward_messages(self) -> None:
        for message in self.channel:
            self._emit(message)

    def _forward_output(self, descriptor: int, stream: str) -> None:
        """Forward output with one event for all complete lines that have arrived, since a flood may have millions."""

        def emit(lines: bytes) -> None:
            self._emit({"kind": "output", "stream": stream, "text": COLOURS.sub(b"", lines).decode(errors="replace")})

        unfinished = b""
        with open(descriptor, "rb", buffering=0) as pipe:
            while arrived := pipe.read(MAX_OUTPUT_LINE_BYTES):
                lines, newline, unfinished = (unfinished + arrived).rpartition(b"\n")
                if newline:
                    emit(lines)
                elif len(unfinished) >= MAX_OUTPUT_LINE_BYTES:
                    emit(unfinished)
                    unfinished = b""
        if unfinished:
            emit(unfinished)


class Host:
    """`job` is this host's own, and `members` lists the processes that it may be asked to start."""

    def __init__(self, job: Job, members: Sequence[Member], spawner: Spawner, emit: Emit) -> None:
        self._job, self._members, self._spawner, self._emit = job, members, spawner, emit
        self._children: dict[Member, Child] = {}

    def deliver(self, member: Member, message: Message) -> None:
        """Start or kill the member's process. Any other message is for the process itself."""
        if message["kind"] == "start":
            self._start(Assignment(**message["assignment"]), message["level"])
        elif (child := self._children.get(member)) and message["kind"] == "kill":
            child.kill()
        elif child:
            child.channel.emit(**message)

    def _start(self, assignment: Assignment, level: instructions.Level) -> None:
        job, member = self._job, assignment.member
        peers = [other for other in self._members if other.role == member.role]
        config = with_own_places(assignment.config, job.config)
        here = replace(
            assignment,
            config=config,
            working_folder=job.working_folder,
            environment=secrets.variables(config)
            | job.environment
            | instructions.variables_for(level, job.environment),
            secret=handshake.given_secret(),
            local_rank=peers.index(member) + (job.placement.first_device if job.placement else 0),
            local_count=max(len(peers), job.placement.replicas_on_host if job.placement else 1),
        )
        self._children[member] = Child(self._spawner, here, self._emit)
        # Only this task's replicas count, since another task on the host may be bound to other cores.
        if job.placement and member == peers[0] and len(peers) > (usable := cores.usable()):
            text = (
                f"{len(peers)} {member.role}s share {counted(usable, 'CPU core')} on {socket.gethostname()}, which "
                "slows them. Ask the cluster for at least one core for each, in Slurm with --cpus-per-task."
            )
            self._emit(member, {"kind": "note", "text": text})

    def kill_all(self) -> None:
        for child in self._children.values():
            child.kill()


def _concealed(message: Message) -> Message:
    """Conceal secrets in a message, since the user's code and its libraries may print them anywhere."""
    said = {key: secrets.concealed(message[key]) for key in TEXT_FIELDS if key in message}
    return message | said | ({"facts": _concealed(message["facts"])} if "facts" in message else {})


def _is_stopped(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False


def _thread(target: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread
