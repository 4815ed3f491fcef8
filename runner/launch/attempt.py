"""One attempt at a run: when its training begins, which losses it survives, and how it ends."""

import re
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

from runner.comm import Message
from runner.config.script import is_script
from runner.contracts import Config, Member
from runner.errors import RunError, unwritable
from runner.launch.cluster.hosts import Hosts
from runner.launch.fits import read_earlier_fit
from runner.launch.interruption import Interruption
from runner.launch.monitor import POLL_SECONDS, Monitor
from runner.launch.quorum import Quorum
from runner.launch.watchdog import STARTING_SECONDS, ProcessState, deadlocked
from runner.records.checks.facts import differences_in_arithmetic, disagreement
from runner.records.run import Run
from runner.runtime.assignment import Assignment

# How long to wait for the cause of a lost connection.
CAUSE_SECONDS = 3
# A longer gap between two checks means that the supervisor itself was suspended.
SUSPENDED_SECONDS = 1
# What a progress bar has written over.
REDRAWN = re.compile(r"^.*\r(?=.)", re.MULTILINE)


@dataclass
class Outcome:
    status: str
    code: int = 0
    message: str = ""
    transient: bool = False
    """Whether new processes might get further."""
    settings: Config | None = None
    """If set, new processes will get further with these `trainer` settings."""
    is_resized: bool = False
    """Whether the run is to go on with the replicas that it has now."""
    starts_again: bool = False
    """Whether its processes were started with instructions that a host lacks. None of them has trained."""
    used_graphs: bool = False
    """Whether CUDA graphs could have caused the failure."""
    was_killed: bool = False


class Restarts:
    """What is left of trainer.max_restarts."""

    def __init__(self, run: Run) -> None:
        self._summary, self._used, self._most = run.summary, 0, run.job.config["trainer"]["max_restarts"]

    def take(self) -> str | None:
        """Returns the count to show, or None if there is none left."""
        if self._used >= self._most:
            return None
        self._used += 1
        self._summary["restarts"] = self._summary.get("restarts", 0) + 1
        return f"{self._used} of {self._most}"


class Attempt:
    def __init__(
        self, run: Run, hosts: Hosts, interruption: Interruption, assign: Callable[[Member, list[Member]], Assignment]
    ) -> None:
        self.run, self.hosts, self.interruption, self.assign = run, hosts, interruption, assign
        self.timeout, self.leader = hosts.timeout, hosts.task_members[0][0]
        self.members = run.batching.strategy.members(run.batching.replicas)
        self.quorum = Quorum(hosts, self.is_expendable, run.console)
        self.monitor = Monitor(hosts, self._on_process_event, self._on_task_event)
        self.outcome: Outcome | None = None
        self.training = self.stopping = False
        self.complete = False
        """Whether the leader's result is that of the whole run, rather than of one that was stopped."""
        self._checked = time.monotonic()
        self._raised: ProcessState | None = None
        """Under debug=pdb, the first process to raise. It alone gets the terminal."""

    def is_expendable(self, member: Member) -> bool:
        return not self.run.job.mode.needs_every_process and self.run.batching.strategy.is_expendable(member)

    def watch(self) -> Outcome:
        try:
            for task in filter(self.hosts.is_present, range(len(self.hosts.task_members))):
                self._start_task(task)
            while self.outcome is None:
                self.monitor.poll()
                if time.monotonic() - self._checked >= POLL_SECONDS:
                    self._check()
            if self.outcome.starts_again:
                # None ends before torch is imported, and a later exit would be taken for that of its successor.
                self.monitor.kill_all(STARTING_SECONDS, lambda: bool(self.interruption.number))
            return self.outcome
        finally:
            self._end("failed", 1)  # After an exception here, so that the last events start nothing.
            if not self.hosts.kept:
                self.monitor.kill_all()

    def _start_task(self, task: int) -> None:
        for member in self.hosts.task_members[task]:
            earlier = self.monitor.processes.get(member)
            if self.outcome is None and (earlier is None or earlier.ended):
                self._start(member)

    def _start(self, member: Member) -> None:
        self.monitor.start(self.assign(member, self.members))

    def _end(self, status: str, code: int = 0, message: str = "", explained: bool = False) -> None:
        """The first outcome stands. An `explained` failure, such as a loss that is not finite, would happen again."""
        if self.outcome is None:
            self.outcome = outcome = Outcome(status, code, message, transient=code == 1 and not explained)
            processes = [process for process in self.monitor.processes.values() if not process.dropped]
            if code == 1 and not any(process.is_lost for process in processes):
                outcome.used_graphs = any(process.uses_graphs for process in processes)
                outcome.was_killed = any(process.was_killed for process in processes)

    def _on_fault(self, process: ProcessState, message: str) -> None:
        """It has crashed or stalled. If its CUDA graphs may be the cause, the other processes would be next."""
        is_own_fault = not (process.was_killed or process.is_frozen(time.monotonic(), self.timeout))
        if process.uses_graphs and is_own_fault and not process.dropped:
            return self._end("failed", 1, message)
        self._lose(process, message)

    def _lose(self, process: ProcessState, message: str, code: int = 1) -> None:
        """End the run, unless it can do without this process."""
        if self.outcome or process.dropped:
            return
        if self.interruption.number and not self.training:  # The same signal may have ended a zygote that was starting.
            return self._end("interrupted", self.interruption.code)
        if not self.is_expendable(process.member):
            return self._end("failed", code, message)
        process.dropped = True
        self.hosts.send(process.member, "kill")
        self.quorum.lose(process.member, message)
        self.run.note(f"{message}\nThe run goes on without {process.member}.")
        self._list_processes()
        task = self.hosts.task_of[process.member]
        if not any(self.hosts.task_of[other.member] == task for other in self.monitor.living):
            self.hosts.dismiss(task, code, message)

    def _list_processes(self) -> None:
        self.run.list_processes(
            [{**one.member._asdict(), "host": one.host, "pid": one.pid} for one in self.monitor.living]
        )

    def _check(self) -> None:
        now = time.monotonic()
        pause, self._checked = now - self._checked, now
        if pause > SUSPENDED_SECONDS:  # That says nothing about the others.
            for process in self.monitor.living:
                process.beat_at += pause
                process.moved_at += pause
        if self.interruption.number and not self.stopping:
            self.stopping = True
            self.run.console.warn("Stopping after this step. Press Ctrl-C again to stop at once.")
            self._ask_to_stop()
        if self.interruption.urgent or (self.stopping and not self.training):
            return self._end("interrupted", self.interruption.code)
        for process in self.monitor.processes.values():
            if process.suspicion and now > process.suspicion[0]:
                self._lose(process, process.suspicion[1])
        self._check_progress(now)

    def _ask_to_stop(self) -> None:
        self.hosts.send(self.leader, "stop")

    def _check_progress(self, now: float) -> None:
        living = self.monitor.living
        if absence := self.quorum.check(living, now):
            self._end("failed", 1, absence)
        elif stuck := [process for process in living if process.is_stuck(now, self.timeout)]:
            vital = [process for process in stuck if not self.is_expendable(process.member)]
            others = [process for process in living if self.is_expendable(process.member) and process not in stuck]
            if vital or not others:  # The timeout has been waited for already.
                self._end("failed", 1, self.monitor.diagnose(vital or stuck))
            else:
                self._on_fault(stuck[0], self.monitor.diagnose(stuck[:1]))
        elif self.quorum.is_sufficient and deadlocked(living, now, self.timeout):
            advice = "Every process waits for another. Check the network, and any collective that your own code calls."
            self._end("failed", 1, f"{advice}\n{self.monitor.diagnose(living)}")

    def _admit(self) -> None:
        """Training begins once every vital process has loaded, and one expendable one if the strategy has any."""
        if not self._can_train():
            return
        leader = self.monitor.processes[self.leader]
        for process in self._newcomers():
            known = self.run.sources.files if self.training else {}
            if fault := disagreement(str(leader), leader.facts, str(process), process.facts, known):
                if self._is_remote(process):  # There it may be a slip. Here, the data itself is not repeatable.
                    self._lose(process, fault)
                else:
                    self._end("failed", 1, fault, explained=True)
        if self.outcome or not self._can_train():
            return
        if not self.training:
            if objection := self.run.objection(leader.facts):
                return self._end("failed", 2, objection)
            self._write(lambda: self._begin(leader))
            if self.outcome:
                return
        for process in self._newcomers():
            process.admitted = True
            for name, theirs, ours in differences_in_arithmetic(leader.facts, process.facts):
                self.run.mark_inexact(f"{process.host} has {name} {theirs}, and {leader.host} has {ours}")
            self._on_imported(process, process.facts["sources"])
            self._let_train(process)

    def _begin(self, leader: ProcessState) -> None:
        self.training = True
        self._list_processes()
        self.run.start(leader.facts)
        if self.run.has_been_resized and not self.hosts.is_elastic:
            self.run.train_on(self.run.batching.replicas, leader.facts["first_step"])

    def _let_train(self, process: ProcessState) -> None:
        # By the GPU's UUID, since Slurm may show each task its own GPU as number 0.
        peers = [other for other in self.monitor.living if other.member.role == process.member.role]
        sharers = sum(other.facts.get("gpu") == process.facts["gpu"] for other in peers)
        self.hosts.send(process.member, "share", key="gpu_sharers", value=sharers)
        self.hosts.send(process.member, "share", key="go", value=asdict(self.hosts.network(process.member)))

    def _newcomers(self) -> list[ProcessState]:
        """Those that have loaded, and wait to be admitted."""
        return [process for process in self.monitor.living if process.facts and not process.admitted]

    def _can_train(self) -> bool:
        return self.training or self.quorum.suffices(self._newcomers())

    def _is_remote(self, process: ProcessState) -> bool:
        return self.hosts.task_of[process.member] > 0

    def _on_task_event(self, message: Message) -> None:
        task = message["task"]
        if message["kind"] == "joined":
            if message["devices"] not in (None, devices := self.run.job.config["trainer"]["devices"]):
                self.run.note(
                    f"{self.hosts.name(task)} would have trainer.devices={message['devices']}, and takes {devices} "
                    f"from {self.hosts.name(0)}.\nTo use each GPU once, start one task for each."
                )
            if not self.run.started and self.hosts.lower_instructions(message["instructions"]):
                self.outcome = self.outcome or Outcome("interrupted", starts_again=True)
            self._start_task(task)
        elif all(map(self.is_expendable, self.hosts.task_members[task])) or self.hosts.is_present(task):
            self.run.note(message["reason"])
        else:
            self._end("failed", 2, message["reason"])

    def _on_process_event(self, process: ProcessState, message: Message) -> None:
        match message["kind"]:
            case "started":
                self.run.log(process.member, f"{time.strftime('%F %T %z')} started {process}")
                self._list_processes()
            case "output":
                self.run.log(process.member, message["text"])
                if process.member == self.leader and message["stream"] == "stdout":
                    self.run.console.say(REDRAWN.sub("", message["text"]))
                elif process.member == self.leader and is_script(self.run.job.config):
                    self.run.console.warn(REDRAWN.sub("", message["text"]))
            case "prompt" if self._raised in (None, process) and not self.outcome:
                self._raised = process if message["has_raised"] else None
                line = self.run.console.prompt(message["text"], lambda: bool(self.interruption.number))
                self.hosts.send(process.member, "answer", line=line)
            case "read":
                data = read_earlier_fit(self.run.job, message["fit"], message["name"], message["start"])
                self.hosts.send(process.member, "answer", data=data)
            case "next_fit":
                self._end_at_next_fit()
            case "ready":
                self._admit()
            case "imported":
                self._on_imported(process, message["sources"])
            case "restored" if not self.outcome:
                self._write(lambda: self.monitor.share("recorded", self.run.record_start()))
            case "result":
                self.complete = message["complete"]
                self.run.take(message)
            case "done" if process.member == self.leader:
                if self.complete:
                    self._end("finished")
                else:
                    self._end("interrupted", self.interruption.code)
            case "signalled":
                self._on_signalled(process, message["number"])
            case "failed":
                self._on_failed(process, message)
            case "exit":
                self._on_fault(process, process.exit_message(message["code"]))
            case "lost":
                self._lose(process, process.lost_host_message(message["cause"]))
            case _:
                self.run.take(message)

    def _end_at_next_fit(self) -> None:
        """Where the replicas keep the script's objects whole, they go on. New ones would run its beginning again."""
        if self.outcome is None:
            self.run.summary["has_next_fit"] = True
            if self.run.batching.strategy.lets_slices_meet and not self.hosts.is_elastic:
                self.hosts.kept = {one.member: (one.pid, one.host) for one in self.monitor.living}
        self._end("finished")

    def _write(self, action: Callable[[], None]) -> None:
        """New processes would find the folder no more writable."""
        try:
            action()
        except (OSError, RunError) as error:
            fault = unwritable(self.run.folder.path, error) if isinstance(error, OSError) else error
            self._end("failed", 1, str(fault), explained=True)

    def _on_imported(self, process: ProcessState, sources: Config) -> None:
        if fault := self.run.add_sources(str(process), sources):
            self._end("failed", 1, fault, explained=True)

    def _on_signalled(self, process: ProcessState, number: int) -> None:
        """A worker that is asked to leave does so alone, unless it is the last."""
        others = [other for other in self.monitor.living if other is not process and self.is_expendable(other.member)]
        if self.is_expendable(process.member) and others and not self.interruption.number:
            self._lose(process, f"{process} was interrupted by signal {number}.", 128 + number)
        elif not process.dropped:
            self.interruption.number = self.interruption.number or number

    def _on_failed(self, process: ProcessState, message: Message) -> None:
        text = message["text"]
        self.run.log(process.member, text)
        # A fault in loading on another host may be that host's own, such as a missing file.
        is_hosts_fault = self._is_remote(process) and not process.admitted
        if message["traceback"] or is_hosts_fault:
            process.place = {**process.place, **message["place"]}
            text = f"{process} failed {process.where}:\n{text}"
        if message["settings"]:
            self.outcome = self.outcome or Outcome("failed", 1, text, settings=message["settings"])
        elif message["lost_peer"]:
            process.suspicion = time.monotonic() + CAUSE_SECONDS, text
        elif is_hosts_fault:
            self._lose(process, text, message["code"])
        else:  # Any other process would meet the same exception.
            self._end("failed", message["code"], text, explained=not message["traceback"])
