"""Following a set of processes from start to end. The monitor's owner decides what their events mean."""

import queue
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from runner.comm import Message
from runner.contracts import Member
from runner.launch.cluster.hosts import Hosts
from runner.launch.watchdog import ProcessState
from runner.runtime.assignment import Assignment

POLL_SECONDS = 0.1
# How long to wait for a stuck process's stack, and for killed processes.
STACK_SECONDS = 1
KILL_SECONDS = 10


class Monitor:
    def __init__(
        self,
        hosts: Hosts,
        on_process_event: Callable[[ProcessState, Message], None],
        on_task_event: Callable[[Message], None] = lambda _: None,
    ) -> None:
        self.hosts, self._on_process_event, self._on_task_event = hosts, on_process_event, on_task_event
        self.processes: dict[Member, ProcessState] = {}
        self._store: dict[str, Any] = {}
        """What the processes leave for each other with `Process.share`."""

    @property
    def living(self) -> list[ProcessState]:
        return [process for process in self.processes.values() if not process.ended and not process.dropped]

    @property
    def newcomers(self) -> list[ProcessState]:
        """The processes that have loaded the experiment, and are waiting for permission to train."""
        return [process for process in self.living if process.facts and not process.admitted]

    def start(self, assignment: Assignment) -> ProcessState:
        member = assignment.member
        self.processes[member] = ProcessState(member, self.hosts.name(self.hosts.task_of[member]))
        process, kept = self.processes[member], self.hosts.kept.pop(member, None)
        self.hosts.send(
            member, "next" if kept else "start", assignment=asdict(assignment), level=self.hosts.instructions
        )
        if kept:
            process.pid, process.host = kept
        return process

    def poll(self) -> None:
        """Handle the next event, if one comes soon."""
        try:
            member, message = self.hosts.events.get(timeout=POLL_SECONDS)
        except queue.Empty:
            return
        if member is None:
            return self._on_task_event(message)
        if (process := self.processes.get(member)) is None or process.ended:
            return
        process.observe(message)
        match message:
            case {"kind": "share", "key": key, "value": value}:
                self.share(key, value)
            case {"kind": "subscribe", "key": key} if key in self._store:
                self.hosts.send(member, "share", key=key, value=self._store[key])
            case _:
                self._on_process_event(process, message)

    def share(self, key: str, value: Any) -> None:
        self._store[key] = value
        for subscriber in (one for one in self.living if key in one.subscriptions):
            self.hosts.send(subscriber.member, "share", key=key, value=value)

    def diagnose(self, stuck: list[ProcessState]) -> str:
        for process in stuck:
            self.hosts.send(process.member, "stack")
        self._poll_until(lambda: all(process.stack for process in stuck), STACK_SECONDS)
        return "\n".join(process.diagnosis(time.monotonic(), self.hosts.timeout) for process in stuck)

    def kill_all(self, seconds: float = KILL_SECONDS, give_up: Callable[[], bool] = lambda: False) -> None:
        for process in self.living:
            self.hosts.send(process.member, "kill")
        self._poll_until(lambda: give_up() or all(process.ended for process in self.processes.values()), seconds)

    def _poll_until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            self.poll()
