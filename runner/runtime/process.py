"""A training process's channel to its supervisor."""

import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from runner import progress
from runner.comm.channel import Channel, Message
from runner.comm.network import Network
from runner.contracts import Config, Member
from runner.runtime.assignment import Assignment
from runner.runtime.heartbeat import STARTING, Heartbeat

BEAT_SECONDS = 0.2


class Process:
    """This process's link to the supervisor. Waits have no timeout here: the watchdog ends them, as does its death."""

    current: ClassVar["Process | None"] = None

    def __init__(self, channel: Channel, heartbeat: Heartbeat, assignment: Assignment) -> None:
        self.assignment = assignment
        self.member = assignment.member
        self.is_leader = self.member == assignment.members[0]
        self.timeout: float = assignment.config["trainer"]["timeout"]
        self.network = Network()
        self.stopping = False
        self.regroups = False
        """Whether the replicas go on without a lost one. Any of them may then come to lead."""
        self._answers: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self.handlers: dict[str, Callable[[Message], None]] = {"answer": self._answers.put}
        """For further kinds of the supervisor's messages. They are called on another thread."""
        self.step = 0
        self.phase = STARTING
        self.lost_peer = False
        """Whether the exception in flight came out of a wait for another process."""
        self.waited = 0.0
        """The seconds spent in `waiting`."""
        self._timing = False
        self._notes: set[str] = set()
        self.emit = channel.emit
        self._channel, self._heartbeat = channel, heartbeat
        self._shared: dict[str, Any] = {}
        self._arrival = threading.Condition()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._on_signal)
        self._signalled: int | None = None
        for target in (self._listen, self._beat):
            threading.Thread(target=target, daemon=True).start()
        Process.current = progress.process = self

    def at(self, phase: str, step: int | None = None) -> None:
        """Record progress. A process that stops calling this is reported as stuck in `phase`."""
        self.phase = phase
        if step is not None:
            self.step = step
        self._heartbeat.tick(self.step, phase, waiting=False)

    @contextmanager
    def waiting(self, phase: str) -> Iterator[None]:
        """Mark a wait for other processes, which is never this one's fault."""
        self._heartbeat.tick(self.step, phase, waiting=True)
        # A wait inside or beside another must not count twice.
        timed = not self._timing
        if timed:
            self._timing, began = True, time.monotonic()
        try:
            yield
        except (RuntimeError, OSError):
            self.lost_peer = True
            raise
        finally:
            if timed:
                self._timing = False
                self.waited += time.monotonic() - began
        self.at(self.phase)

    def note(self, text: str) -> None:
        """Warn the user. The same text from several processes is shown once."""
        if text not in self._notes:
            self._notes.add(text)
            self.emit("note", text=text)

    def inexact(self, reason: str) -> None:
        self.emit("inexact", reason=reason)

    def find(self, topic: str, **content: Any) -> None:
        """Hand plain data to the command that started this run."""
        self.emit("finding", topic=topic, **content)

    def share(self, key: str, value: Any) -> None:
        """Offer plain data to every process of the run, those that start later included."""
        self.emit("share", key=key, value=value)

    def shared(self, key: str, phase: str) -> Any:
        if key not in self._shared:
            self.emit("subscribe", key=key)
        with self.waiting(phase), self._arrival:
            self._arrival.wait_for(lambda: key in self._shared)
            return self._shared[key]

    def once(self, key: str, compute: Callable[[], Any], phase: str) -> Any:
        """Compute plain data on the leader alone, and share it with all processes."""
        if self.is_leader:
            value = compute()
            self.share(key, value)
            return value
        return self.shared(key, phase)

    def ask(self, kind: str, phase: str, **content: Any) -> Message:
        """Wait until the supervisor has answered this message, and so has acted on all before it."""
        self.emit(kind, **content)
        with self.waiting(phase):
            return self._answers.get()

    def begin_again(self, assignment: Assignment) -> None:
        """Reset for a script's next fit, which is a new run."""
        self.assignment, self.step, self._notes = assignment, 0, set()
        self._shared.clear()

    def train_with(self, members: list[Member]) -> None:
        """Set the current replicas of an elastic run. The first is the leader."""
        assignment = self.assignment
        assignment.members, self.is_leader = members, self.member == members[0]
        if self.is_leader and not assignment.is_remote:
            assignment.folder = assignment.run_folder

    def await_start(self, facts: Config) -> None:
        self.emit("ready", facts=facts)
        self.network = Network(**self.shared("go", "waiting for the others to load"))
        if self.assignment.is_elastic:
            self.train_with([Member(*member) for member in self.shared("members", "waiting for the others to load")])

    def _on_signal(self, number: int, _: object) -> None:
        # Slurm signals every process of a job. The handler may interrupt a send, so another thread reports it.
        self._signalled = number

    def _listen(self) -> None:
        for message in self._channel:
            if message["kind"] == "stop":
                self.stopping = True
            elif message["kind"] == "stack":
                frame = sys._current_frames()[threading.main_thread().ident or 0]  # noqa: SLF001
                self.emit("stack", text="".join(traceback.format_stack(frame, limit=12)))
            elif message["kind"] == "share":
                with self._arrival:
                    self._shared[message["key"]] = message["value"]
                    self._arrival.notify_all()
            elif message["kind"] in self.handlers:
                self.handlers[message["kind"]](message)
        os.killpg(0, signal.SIGKILL)

    def _beat(self) -> None:
        while True:
            self._heartbeat.beat()
            if self._signalled:
                self.emit("signalled", number=self._signalled)
                self._signalled = None
            time.sleep(BEAT_SECONDS)
