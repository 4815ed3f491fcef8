"""One set of processes, watched from their start to their end."""

import queue
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from runner.contracts import Member
from runner.launch.agreement import disagreement, unlike
from runner.launch.attendance import Attendance
from runner.launch.channel import Message
from runner.launch.hosts import Hosts
from runner.launch.interruption import Interruption
from runner.launch.process import Assignment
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
    transient: bool = False
    """Whether new processes might get further."""


class Attempt:
    def __init__(
        self, run: Run, hosts: Hosts, interruption: Interruption, assign: Callable[[Member], Assignment]
    ) -> None:
        self.run, self.hosts, self.interruption, self.assign = run, hosts, interruption, assign
        self.timeout, self.leader = hosts.timeout, hosts.seats[0][0]
        self.is_expendable = (
            (lambda _: False)
            if run.job.options.keys() & {"doctor", "verify"}
            else run.arithmetic.strategy.is_expendable
        )
        self.attendance = Attendance(hosts, self.is_expendable, run.console)
        self.processes: dict[Member, Watched] = {}
        self.outcome: Outcome | None = None
        self.training = self.stopping = self.complete = False
        self._shared: dict[str, Any] = {}
        self._asked: set[tuple[Member, str]] = set()
        self._suspicions: dict[Member, tuple[float, str]] = {}
        self._checked = time.monotonic()

    @property
    def living(self) -> list[Watched]:
        return [process for process in self.processes.values() if not process.ended and not process.dropped]

    def watch(self) -> Outcome:
        try:
            for task in filter(self.hosts.is_present, range(len(self.hosts.seats))):
                self._start_task(task)
            while self.outcome is None:
                self._take_event()
                if time.monotonic() - self._checked >= POLL_SECONDS:
                    self._check()
            return self.outcome
        finally:
            self._end("failed", 1)
            for process in self.living:
                self.hosts.kill(process.member)
            self._take_events_until(lambda: all(process.ended for process in self.processes.values()), KILL_SECONDS)

    def _start_task(self, task: int) -> None:
        for member in self.hosts.seats[task]:
            if self.outcome is None and (member not in self.processes or self.processes[member].ended):
                now = time.monotonic()
                self._suspicions.pop(member, None)  # It was about the process that this one replaces.
                self.processes[member] = Watched(member, now, now, host=self.hosts.name(task))
                self.hosts.start(self.assign(member))

    def _take_event(self) -> None:
        try:
            member, message = self.hosts.events.get(timeout=POLL_SECONDS)
        except queue.Empty:
            return
        handler = getattr(self, f"_on_{message['kind']}", None)
        if member is None and handler:
            handler(message["task"], message)
        elif member in self.processes and member is not None:
            handler(self.processes[member], message) if handler else self.run.take(member, message)

    def _take_events_until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            self._take_event()

    def _end(self, status: str, code: int = 0, message: str = "", explained: bool = False) -> None:
        """An `explained` failure, such as a loss that is not finite, would only happen again."""
        self.outcome = self.outcome or Outcome(status, code, message, transient=code == 1 and not explained)

    def _lose(self, process: Watched, message: str, code: int = 1) -> None:
        """End the run, unless it can do without this process."""
        if self.outcome or process.dropped:
            return
        if self.interruption.number and not self.training:  # The same signal may have ended a zygote that was starting.
            return self._end("interrupted", 128 + self.interruption.number)
        if not self.is_expendable(process.member):
            return self._end("failed", code, message)
        process.dropped = True
        self.hosts.kill(process.member)
        self.attendance.lose(process.member, message)
        self.run.note(f"{message}\nThe run goes on without {process.member}.")
        self.run.list_processes(self.living)
        task = self.hosts.task_of[process.member]
        if not any(self.hosts.task_of[other.member] == task for other in self.living):
            self.hosts.dismiss(task, code, message)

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
            self.hosts.send(self.leader, "stop")
        if self.interruption.urgent or (self.stopping and not self.training):
            return self._end("interrupted", 128 + (self.interruption.number or 0))
        for member, (deadline, text) in list(self._suspicions.items()):
            if now > deadline:
                del self._suspicions[member]
                self._lose(self.processes[member], text)
        if absence := self.attendance.check([process.member for process in self.living], now):
            self._end("failed", 1, absence)
        elif stuck := [process for process in self.living if process.is_stuck(now, self.timeout)]:
            vital = [process for process in stuck if not self.is_expendable(process.member)]
            others = [process for process in self.living if self.is_expendable(process.member) and process not in stuck]
            if vital or not others:  # The timeout has been waited for already.
                self._end("failed", 1, self._diagnose(vital or stuck))
            else:
                self._lose(stuck[0], self._diagnose(stuck[:1]))
        elif self.attendance.is_sufficient and deadlocked(self.living, now, self.timeout):
            advice = "Every process waits for another. Check the network, and any collective that your own code calls."
            self._end("failed", 1, f"{advice}\n{self._diagnose(self.living)}")

    def _diagnose(self, stuck: list[Watched]) -> str:
        for process in stuck:
            self.hosts.send(process.member, "stack")
        self._take_events_until(lambda: all(process.stack for process in stuck), STACK_SECONDS)
        return "\n".join(process.diagnosis(time.monotonic(), self.timeout) for process in stuck)

    def _admit(self) -> None:
        """Training begins once every vital process has loaded, and one expendable one if the strategy has any."""
        ready = {process.member: process for process in self.living if process.facts}
        if not self.training and not self.attendance.suffices(ready):
            return
        leader = self.processes[self.leader]
        for process in ready.values():
            if not process.admitted and (fault := disagreement(leader, process)):
                # On another host that may be a slip. On this one, the data itself is not repeatable.
                self._lose(process, fault) if self.hosts.task_of[process.member] else self._end(
                    "failed", 1, fault, explained=True
                )
        admitted = [process for process in ready.values() if not process.admitted and not process.dropped]
        if self.outcome or not (self.training or self.attendance.suffices([one.member for one in admitted])):
            return
        if not self.training:
            if objection := self.run.objection(leader.facts or {}):
                return self._end("failed", 2, objection)
            self.training = True
            self.run.start(leader.facts or {})
        for process in admitted:
            process.admitted = True
            for reason in unlike(leader, process):
                self.run.mark_inexact(reason)
            for key, value in {**self._shared, "go": asdict(self.hosts.network(process.member))}.items():
                self.hosts.send(process.member, "share", key=key, value=value)

    def _on_joined(self, task: int, message: Message) -> None:
        self._start_task(task)

    def _on_refused(self, task: int, message: Message) -> None:
        if all(map(self.is_expendable, self.hosts.seats[task])) or self.hosts.is_present(task):
            self.run.note(message["reason"])
        else:
            self._end("failed", 2, message["reason"])

    def _on_left(self, task: int, message: Message) -> None:
        for member in self.hosts.seats[task]:
            if (process := self.processes.get(member)) and not process.ended:
                process.ended = True
                self._lose(process, process.obituary_of_host(self.hosts.name(task), message["reason"]))

    def _on_started(self, process: Watched, message: Message) -> None:
        process.pid, process.host = message["pid"], message["host"]
        self.run.log(process.member, f"{time.strftime('%F %T %z')} started {process}")
        self.run.list_processes(self.living)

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
        self._shared[message["key"]] = message["value"]
        for other in self.living:
            if other.admitted or (other.member, message["key"]) in self._asked:
                self.hosts.send(other.member, "share", key=message["key"], value=message["value"])
        self._asked = {asked for asked in self._asked if asked[1] != message["key"]}

    def _on_ask(self, process: Watched, message: Message) -> None:
        if (key := message["key"]) in self._shared:
            self.hosts.send(process.member, "share", key=key, value=self._shared[key])
        else:
            self._asked.add((process.member, key))

    def _on_signalled(self, process: Watched, message: Message) -> None:
        """A worker that is asked to leave does so alone, unless it is the last."""
        others = [other for other in self.living if other is not process and self.is_expendable(other.member)]
        if self.is_expendable(process.member) and others and not self.interruption.number:
            self._lose(process, f"{process} was interrupted by signal {message['number']}.", 128 + message["number"])
        elif not process.dropped:
            self.interruption.number = self.interruption.number or message["number"]

    def _on_ready(self, process: Watched, message: Message) -> None:
        process.facts = message["facts"]
        self._admit()

    def _on_result(self, process: Watched, message: Message) -> None:
        self.complete = message["complete"]
        self.run.take(process.member, message)

    def _on_done(self, process: Watched, message: Message) -> None:
        if process.member == self.leader:
            self._end(*(("finished", 0) if self.complete else ("interrupted", 128 + (self.interruption.number or 0))))

    def _on_failed(self, process: Watched, message: Message) -> None:
        text = message["text"]
        self.run.log(process.member, text)
        remote = self.hosts.task_of[process.member] > 0
        if message["traceback"] or (remote and not process.admitted):
            process.place = {**process.place, **message["place"]}
            text = f"{process} failed {process.where}:\n{text}"
        if message["lost_peer"]:
            self._suspicions[process.member] = (time.monotonic() + CAUSE_SECONDS, text)
        elif remote and not process.admitted:
            self._lose(process, text, message["code"])
        else:  # Any other process would meet the same exception.
            self._end("failed", message["code"], text, explained=not message["traceback"])

    def _on_exit(self, process: Watched, message: Message) -> None:
        process.ended, process.place = True, message
        self._lose(process, process.obituary(message["code"]))
