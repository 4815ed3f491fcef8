"""The supervisor's event loop for one attempt at a run, from starting its processes until they have ended."""

import re
import time
from collections.abc import Callable
from dataclasses import asdict

from runner.comm import Message
from runner.config.script import is_script
from runner.contracts import Config
from runner.launch.cluster.hosts import Hosts
from runner.launch.fits import read_earlier_fit
from runner.launch.monitor import POLL_SECONDS, Monitor
from runner.launch.policy import CAUSE_SECONDS, Outcome, Policy
from runner.launch.watchdog import STARTING_SECONDS, ProcessState, deadlocked
from runner.records.checks.facts import differences_in_arithmetic, disagreement

# A longer gap between two checks means that the supervisor itself was suspended.
SUSPENDED_SECONDS = 1
# Matches text that a progress bar has overwritten.
REDRAWN = re.compile(r"^.*\r(?=.)", re.MULTILINE)


class Attempt:
    """Starts the processes, checks that they agree, records their events and detects stalls. A `Policy` decides."""

    def __init__(self, hosts: Hosts, make_policy: Callable[[Monitor], Policy]) -> None:
        self.hosts, self.timeout = hosts, hosts.timeout
        self.monitor = Monitor(hosts, self._on_process_event, self._on_task_event)
        self.policy = policy = make_policy(self.monitor)
        self.run, self.interruption = policy.run, policy.interruption
        self._checked = time.monotonic()
        self._raised: ProcessState | None = None
        """Under debug=pdb, the first process to raise an exception. Only that one gets the terminal."""

    def watch(self) -> Outcome:
        try:
            for task in filter(self.hosts.is_present, range(len(self.hosts.task_members))):
                self._start_task(task)
            while self.policy.outcome is None:
                self.monitor.poll()
                if time.monotonic() - self._checked >= POLL_SECONDS:
                    self._check()
            if self.policy.outcome.starts_again:
                # None ends before torch is imported, and a later exit would be taken for that of its successor.
                self.monitor.kill_all(STARTING_SECONDS, lambda: bool(self.interruption.number))
            return self.policy.outcome
        finally:
            self.policy.end("failed", 1)  # After an exception here, so that the last events start nothing.
            if not self.hosts.kept:
                self.monitor.kill_all()
            self.policy.close()

    def _start_task(self, task: int) -> None:
        for member in self.hosts.task_members[task]:
            earlier = self.monitor.processes.get(member)
            if self.policy.outcome is None and (earlier is None or earlier.ended):
                self.policy.start(member)

    def _on_fault(self, process: ProcessState, message: str) -> None:
        """Handle a crashed or stalled process. If its CUDA graphs may be the cause, the whole attempt ends."""
        is_own_fault = not (process.was_killed or process.is_frozen(time.monotonic(), self.timeout))
        if process.uses_graphs and is_own_fault and not process.dropped:
            return self.policy.end("failed", 1, message)
        self.policy.lose(process, message)

    def _check(self) -> None:
        now = time.monotonic()
        pause, self._checked = now - self._checked, now
        if pause > SUSPENDED_SECONDS:  # That says nothing about the others.
            for process in self.monitor.living:
                process.beat_at += pause
                process.moved_at += pause
        if self.interruption.number and not self.policy.stopping:
            self.policy.stopping = True
            self.run.console.warn("Stopping after this step. Press Ctrl-C again to stop at once.")
            self.policy.request_stop()
        if self.interruption.urgent or (self.policy.stopping and not self.policy.training):
            return self.policy.end_as_interrupted()
        for process in self.monitor.processes.values():
            if process.pending_failure and now > process.pending_failure[0]:
                self.policy.lose(process, process.pending_failure[1])
        self._check_progress(now)
        self.policy.check()
        if not (self.policy.training or self.policy.outcome):  # The policy may have stopped waiting for late tasks.
            self._admit()

    def _check_progress(self, now: float) -> None:
        living, policy = self.monitor.living, self.policy
        if absence := policy.quorum.check(living, now):
            policy.end("failed", 1, absence)
        elif stuck := [process for process in living if process.is_stuck(now, self.timeout)]:
            required = [process for process in stuck if not policy.is_expendable(process.member)]
            others = [process for process in living if policy.is_expendable(process.member) and process not in stuck]
            if required or not others:  # The timeout has been waited for already.
                policy.end("failed", 1, self.monitor.diagnose(required or stuck))
            else:
                self._on_fault(stuck[0], self.monitor.diagnose(stuck[:1]))
        elif not policy.quorum.is_short and deadlocked(living, now, self.timeout):
            advice = "Every process waits for another. Check the network, and any collective that your own code calls."
            policy.end("failed", 1, f"{advice}\n{self.monitor.diagnose(living)}")

    def _admit(self) -> None:
        """Training begins once every required process has loaded, and one expendable one if the strategy has any."""
        policy = self.policy
        if not self._can_train():
            return
        leader = self.monitor.processes[policy.leader]
        for process in self.monitor.newcomers:
            known = self.run.sources.files if policy.training else {}
            if fault := disagreement(str(leader), leader.facts, str(process), process.facts, known):
                # On another host it may be the wrong file. On this one, the data itself is not repeatable.
                if self._is_remote(process):
                    policy.lose(process, fault)
                else:
                    policy.end("failed", 1, fault, permanent=True)
        if policy.outcome or not self._can_train():
            return
        if not policy.training:
            if objection := self.run.objection(leader.facts):
                return policy.end("failed", 2, objection)
            policy.write(lambda: self._begin(leader))
            if policy.outcome:
                return
        for process in self.monitor.newcomers:
            process.admitted = True
            for name, theirs, ours in differences_in_arithmetic(leader.facts, process.facts):
                self.run.mark_inexact(f"{process.host} has {name} {theirs}, and {leader.host} has {ours}")
            self._on_imported(process, process.facts["sources"])
            if policy.accept(process):
                self._let_train(process)

    def _begin(self, leader: ProcessState) -> None:
        self.policy.training = True
        self.policy.list_processes()
        self.run.start(leader.facts)
        self.policy.begin(leader)

    def _let_train(self, process: ProcessState) -> None:
        # By the GPU's UUID, since Slurm may show each task its own GPU as number 0.
        peers = [other for other in self.monitor.living if other.member.role == process.member.role]
        sharers = sum(other.facts.get("gpu") == process.facts["gpu"] for other in peers)
        self.hosts.send(process.member, "share", key="gpu_sharers", value=sharers)
        self.hosts.send(process.member, "share", key="go", value=asdict(self.hosts.network(process.member)))

    def _can_train(self) -> bool:
        return self.policy.training or self.policy.can_begin()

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
                self.policy.outcome = self.policy.outcome or Outcome("interrupted", starts_again=True)
            self.policy.on_join(task)
            self._start_task(task)
        elif all(map(self.policy.is_expendable, self.hosts.task_members[task])) or self.hosts.is_present(task):
            self.run.note(message["reason"])
        else:
            self.policy.end("failed", 2, message["reason"])

    def _on_process_event(self, process: ProcessState, message: Message) -> None:
        if self.policy.handle(process, message):
            return
        match message["kind"]:
            case "started":
                self.run.log(process.member, f"{time.strftime('%F %T %z')} started {process}")
                self.policy.list_processes()
            case "output":
                self.run.log(process.member, message["text"])
                if process.member == self.policy.leader and message["stream"] == "stdout":
                    self.run.console.say(REDRAWN.sub("", message["text"]))
                elif process.member == self.policy.leader and is_script(self.run.job.config):
                    self.run.console.warn(REDRAWN.sub("", message["text"]))
            case "prompt" if self._raised in (None, process) and not self.policy.outcome:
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
            case "restored" if not self.policy.outcome:
                self.policy.write(lambda: self.monitor.share("recorded", self.run.record_start()))
            case "result":
                self.policy.complete = message["complete"]
                self.run.take(message)
            case "done" if process.member == self.policy.leader:
                if self.policy.complete:
                    self.policy.end("finished")
                else:
                    self.policy.end_as_interrupted()
            case "signalled":
                self._on_signalled(process, message["number"])
            case "failed":
                self._on_failed(process, message)
            case "exit":
                self._on_fault(process, process.exit_message(message["code"]))
            case "lost":
                self.policy.lose(process, process.lost_host_message(message["cause"]))
            case _:
                self.run.take(message)

    def _end_at_next_fit(self) -> None:
        """End the attempt at a script's next fit. Replicas with whole models are kept, and continue the script."""
        if self.policy.outcome is None:
            self.run.summary["has_next_fit"] = True
            if self.run.batching.strategy.lets_slices_meet and not self.hosts.is_elastic:
                self.hosts.kept = {one.member: (one.pid, one.host) for one in self.monitor.living}
        self.policy.end("finished")

    def _on_imported(self, process: ProcessState, sources: Config) -> None:
        if fault := self.run.add_sources(str(process), sources):
            self.policy.end("failed", 1, fault, permanent=True)

    def _on_signalled(self, process: ProcessState, number: int) -> None:
        """Handle a signal to one process. A worker leaves alone, unless it is the last; otherwise the run stops."""
        others = [one for one in self.monitor.living if one is not process and self.policy.is_expendable(one.member)]
        if self.policy.is_expendable(process.member) and others and not self.interruption.number:
            self.policy.lose(process, f"{process} was interrupted by signal {number}.", 128 + number)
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
            self.policy.outcome = self.policy.outcome or Outcome("failed", 1, text, settings=message["settings"])
        elif message["lost_peer"]:
            process.pending_failure = time.monotonic() + CAUSE_SECONDS, text
        elif is_hosts_fault:
            self.policy.lose(process, text, message["code"])
        else:  # Any other process would meet the same exception.
            self.policy.end("failed", message["code"], text, permanent=not message["traceback"])
