"""One set of processes, watched from their start to their end."""

import queue
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from runner.contracts import Member
from runner.launch.agreement import disagreement, unlike
from runner.launch.channel import Message
from runner.launch.host import Host
from runner.launch.interruption import Interruption
from runner.launch.process import Assignment
from runner.launch.spawner import Spawner
from runner.launch.watchdog import Watched, deadlocked
from runner.records.run import Run

POLL_SECONDS = 0.1
# How long to wait for the cause of a lost connection, for a stack, and for killed processes.
CAUSE_SECONDS = 3
STACK_SECONDS = 1
KILL_SECONDS = 10


@dataclass
class Outcome:
    status: str
    code: int = 0
    message: str = ""


class Attempt:
    def __init__(self, run: Run, spawner: Spawner, interruption: Interruption) -> None:
        self.run, self.interruption = run, interruption
        self.timeout = run.job.config["trainer"]["timeout"]
        self.events: queue.SimpleQueue[tuple[Member, Message]] = queue.SimpleQueue()
        self.host = Host(spawner, lambda member, message: self.events.put((member, message)))
        self.processes: dict[Member, Watched] = {}
        self.outcome: Outcome | None = None
        self.complete = False
        self.stopping = False
        self._suspicion: tuple[float, str] | None = None
        self._checked = time.monotonic()

    @property
    def living(self) -> list[Watched]:
        return [process for process in self.processes.values() if not process.ended]

    def watch(self, assignments: Sequence[Assignment]) -> Outcome:
        self.leader = assignments[0].member
        try:
            for assignment in assignments:
                now = time.monotonic()
                self.processes[assignment.member] = Watched(assignment.member, now, now)
                self.host.start(assignment)
            while self.outcome is None:
                self._take_event()
                self._check()
            return self.outcome
        finally:
            for process in self.living:
                self.host.kill(process.member)
            self._take_events_until(lambda: not self.living, KILL_SECONDS)

    def _take_event(self) -> None:
        try:
            member, message = self.events.get(timeout=POLL_SECONDS)
        except queue.Empty:
            return
        if handler := getattr(self, f"_on_{message['kind']}", None):
            handler(self.processes[member], message)
        else:
            self.run.take(member, message)

    def _take_events_until(self, condition: Any, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            self._take_event()

    def _end(self, status: str, code: int = 0, message: str = "") -> None:
        self.outcome = self.outcome or Outcome(status, code, message)

    def _broadcast(self, kind: str, **content: Any) -> None:
        for process in self.living:
            self.host.send(process.member, kind, **content)

    def _check(self) -> None:
        now = time.monotonic()
        pause, self._checked = now - self._checked, now
        if pause > 1:  # This process was suspended, which says nothing about the others.
            for process in self.living:
                process.pulsed += pause
                process.ticked += pause
        if self.interruption.number and not self.stopping:
            self.stopping = True
            self.run.console.warn("Stopping after this step. Press Ctrl-C again to stop at once.")
            self._broadcast("stop")
        if self.interruption.urgent or (self.stopping and not self.run.started):
            self._end("interrupted", 128 + (self.interruption.number or 0))
        elif self._suspicion and now > self._suspicion[0]:
            self._end("failed", 1, self._suspicion[1])
        elif stuck := [process for process in self.living if process.is_stuck(now, self.timeout)]:
            self._end("failed", 1, self._diagnose(stuck))
        elif deadlocked(self.living, now, self.timeout):
            advice = "Every process waits for another. Check the network, and any collective that your own code calls."
            self._end("failed", 1, f"{advice}\n{self._diagnose(self.living)}")

    def _diagnose(self, stuck: list[Watched]) -> str:
        for process in stuck:
            self.host.send(process.member, "stack")
        self._take_events_until(lambda: all(process.stack for process in stuck), STACK_SECONDS)
        return "\n".join(process.diagnosis(time.monotonic(), self.timeout) for process in stuck)

    def _on_started(self, process: Watched, message: Message) -> None:
        process.pid, process.host = message["pid"], message["host"]
        self.run.list_processes(self.processes.values())

    def _on_beat(self, process: Watched, message: Message) -> None:
        process.observe(message, time.monotonic())

    def _on_output(self, process: Watched, message: Message) -> None:
        process.log.append(message["text"])
        self.run.log(process.member, message["text"])
        if process.member == self.leader and message["stream"] == "stdout":
            self.run.console.say(message["text"])

    def _on_stack(self, process: Watched, message: Message) -> None:
        process.stack = message["text"]

    def _on_share(self, process: Watched, message: Message) -> None:
        self._broadcast("share", key=message["key"], value=message["value"])

    def _on_signalled(self, process: Watched, message: Message) -> None:
        self.interruption.number = self.interruption.number or message["number"]

    def _on_ready(self, process: Watched, message: Message) -> None:
        process.facts = message["facts"]
        if any(other.facts is None for other in self.processes.values()):
            return
        leader = self.processes[self.leader]
        for other in self.processes.values():
            if fault := disagreement(leader, other):
                return self._end("failed", 1, fault)
        self.run.start(leader.facts or {}, unlike(list(self.processes.values())))
        self._broadcast("share", key="go", value=True)

    def _on_result(self, process: Watched, message: Message) -> None:
        self.complete = message["complete"]
        self.run.take(process.member, message)

    def _on_done(self, process: Watched, message: Message) -> None:
        process.done = True
        if all(other.done for other in self.processes.values()):
            if self.complete:
                self._end("finished")
            else:
                self._end("interrupted", 128 + (self.interruption.number or 0))

    def _on_failed(self, process: Watched, message: Message) -> None:
        self.run.log(process.member, message["text"])
        text = message["text"]
        if message["traceback"]:
            process.place = {**process.place, **message["place"]}
            text = f"{process} failed {process.where}:\n{text}"
        if message["lost_peer"]:
            self._suspicion = self._suspicion or (time.monotonic() + CAUSE_SECONDS, text)
        else:
            self._end("failed", message["code"], text)

    def _on_exit(self, process: Watched, message: Message) -> None:
        process.ended, process.place = True, message
        if not process.done:
            self._end("failed", 1, process.obituary(message["code"]))
