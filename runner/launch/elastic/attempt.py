"""An attempt that outlives its replicas.

If they can regroup, the survivors go on from the step that they are in. Otherwise the attempt ends, and the next
starts from the checkpoint with those that are left.
"""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from runner.comm import Message
from runner.contracts import Member
from runner.launch.attempt import CAUSE_SECONDS, Attempt, Outcome, Restarts
from runner.launch.cluster.hosts import Hosts
from runner.launch.elastic.folder_writer import RunFolderWriter
from runner.launch.elastic.membership import Membership
from runner.launch.elastic.quorum import LeastReplicas
from runner.launch.interruption import Interruption
from runner.launch.watchdog import ProcessState
from runner.records.run import Run
from runner.runtime.assignment import Assignment
from runner.text import counted

# Once enough replicas have loaded, a run waits this long for tasks that have never connected.
LAST_CALL_SECONDS = 10
# How often in one step the same replicas link up anew, before the fault counts as lasting.
MAX_RENEWALS = 2


@dataclass
class Absences:
    """What an attempt leaves to the next."""

    left_out: set[Member] = field(default_factory=set)
    """Lost replicas. They are started again only if their task connects anew."""
    reader_lost_at: int = -1
    """The step at which the first task last lost its only replica, which it needs to read a checkpoint."""


class ElasticAttempt(Attempt):
    quorum: LeastReplicas

    def __init__(
        self,
        run: Run,
        hosts: Hosts,
        interruption: Interruption,
        assign: Callable[[Member, list[Member]], Assignment],
        restarts: Restarts,
        absences: Absences,
    ) -> None:
        super().__init__(run, hosts, interruption, assign)
        self.restarts, self.absences = restarts, absences
        least = min(run.batching.strategy.min_replicas or 1, run.batching.replicas)
        self.quorum = LeastReplicas(hosts, least, run.console)
        if absences.left_out.issuperset(hosts.task_members[0]):  # Only there can the checkpoint be read.
            absences.left_out.remove(hosts.task_members[0][0])
        self.leader = next(member for member in hosts.task_members[0] if member not in absences.left_out)
        self.membership = Membership(hosts, [], least)
        self.folder_writer = RunFolderWriter(run, self.leader)
        self.regroups = False
        self._due_again: set[Member] = set()
        """Those that are to be started again once their last process has ended."""
        self._restarted: set[Member] = set()
        """Those that have used up one of trainer.max_restarts, and have not trained since."""
        self._last_call: float | None = None
        self._failed_link: tuple[int, float, str] | None = None
        """The membership's number, the time by which a lost replica would have explained it, and the message."""
        self._renewals: Counter[int] = Counter()
        self._resizing = ""
        """Why the replicas have been told to save and stop."""

    def is_expendable(self, member: Member) -> bool:
        return True

    def watch(self) -> Outcome:
        try:
            return super().watch()
        finally:
            self.folder_writer.drop_unfinished_files()

    # Starting.

    def _start(self, member: Member) -> None:
        if member not in self.absences.left_out:
            # A process takes the first member for the leader.
            members = sorted(self.members, key=lambda other: other != self.leader)
            self.monitor.start(self.assign(member, members))

    def _on_task_event(self, message: Message) -> None:
        if message["kind"] == "joined":
            self.absences.left_out.difference_update(self.hosts.task_members[message["task"]])
        super()._on_task_event(message)

    def _can_train(self) -> bool:
        loaded = self._newcomers()
        if self.training or len(loaded) < len(self.monitor.living) or not self.quorum.suffices(loaded):
            return self.training
        self._last_call = self._last_call or time.monotonic() + min(LAST_CALL_SECONDS, self.timeout / 2)
        return self.run.started or not self.hosts.awaited or time.monotonic() > self._last_call

    def _begin(self, leader: ProcessState) -> None:
        super()._begin(leader)
        self.regroups = leader.facts["regroups"]
        self.membership.members = sorted(process.member for process in self._newcomers())
        self.membership.without_state = set(self.membership.members)
        self.quorum.stop_waiting()
        self.run.train_on(len(self.membership.members), leader.facts["first_step"])

    def _let_train(self, process: ProcessState) -> None:
        if process.member in self.membership.members or self.regroups:
            self.hosts.send(process.member, "share", key="members", value=self.membership.members)
            super()._let_train(process)
        else:
            self._resize(f"{process} has arrived.")

    def _resize(self, reason: str) -> None:
        self._resizing = self._resizing or reason
        self._ask_to_stop()

    def _ask_to_stop(self) -> None:
        for member in self.membership.members:  # The leader may be lost before it has passed this on.
            self.hosts.send(member, "stop")

    def _check(self) -> None:
        super()._check()
        for member in [member for member in self._due_again if self.monitor.processes[member].ended]:
            self._due_again.remove(member)
            if self.outcome is None and self.hosts.is_present(self.hosts.task_of[member]):
                self._start(member)
        if self.stopping and self.quorum.is_waiting:  # The run is saved already.
            self._end("interrupted", self.interruption.code)
        if not (self.training or self.outcome):
            self._admit()
        if self._failed_link and self._failed_link[0] != self.membership.number:
            self._failed_link = None
        if self._failed_link and time.monotonic() > self._failed_link[1]:
            self._renew_links(self._failed_link[2])

    def _renew_links(self, message: str) -> None:
        step = self.monitor.processes[self.leader].place["step"]
        self._renewals[step] += 1
        if self._renewals[step] > MAX_RENEWALS:
            return self._end("failed", 1, f"{message}\nCheck that the hosts reach each other on any port.")
        self.run.console.end_progress()
        self.run.console.warn(f"Warning: {message}\nThe replicas connect again.")
        self.membership.renew()

    # Losing.

    def _lose(self, process: ProcessState, message: str, code: int = 1) -> None:
        if self.outcome or process.dropped:
            return
        if self.interruption.number and not self.training:
            return self._end("interrupted", self.interruption.code)
        member, is_needed = process.member, self._is_needed(process.member)
        self._restarted.discard(member)
        process.dropped = True
        self.hosts.send(member, "kill")
        self.quorum.lose(member, message)
        self._list_processes()
        is_failure = code == 1 and self.hosts.is_present(self.hosts.task_of[member])
        if is_failure and not self.interruption.number and (count := self.restarts.take()):
            self._due_again.add(member)
            self._restarted.add(member)
            message += f"\nIt is started again ({count})."
        elif not self._leave_out(member, is_needed, code, message):
            return self._end("failed", 1, message)
        if is_needed:
            self.outcome = Outcome("failed", 1, message, is_resized=True)
            if self._restarted:  # One fault may have ended them all, and it costs one restart.
                self.absences.left_out.difference_update(self.hosts.task_members[0])
        else:
            self._go_on_without(member, message)

    def _is_needed(self, member: Member) -> bool:
        """Whether the others must go back to the checkpoint without it."""
        membership = self.membership
        if not self.training:
            return member == self.leader
        if member not in membership.members:
            return False
        is_starting = member == self.leader and member in membership.without_state
        return not self.regroups or is_starting or set(membership.members) - membership.without_state <= {member}

    def _leave_out(self, member: Member, is_needed: bool, code: int, message: str) -> bool:
        """Returns whether the run can go on."""
        absences, task = self.absences, self.hosts.task_of[member]
        absences.left_out.add(member)
        if task and absences.left_out.issuperset(self.hosts.task_members[task]):
            self.hosts.dismiss(task, code, message)
        if not is_needed or self._restarted:
            return True
        if not self.monitor.living and len(self.hosts.task_members) == 1:
            return False
        if member in self.hosts.task_members[0] and absences.left_out.issuperset(self.hosts.task_members[0]):
            # A loss that comes again with no progress between would come for ever.
            earlier, absences.reader_lost_at = absences.reader_lost_at, self.run.summary["steps"]
            return absences.reader_lost_at > earlier
        return True

    def _go_on_without(self, member: Member, message: str) -> None:
        membership, belonged = self.membership, member in self.membership.members
        membership.remove(member)
        for process in self.monitor.living:
            if process.waiting:  # Perhaps for the whole timeout, which was no deadlock.
                process.moved_at = time.monotonic()
        self.run.console.end_progress()
        if not belonged:
            return self.run.console.warn(f"Warning: {message}\nThe run goes on without {member}.")
        if len(membership.members) < self.quorum.least:
            outlook = f"That is below strategy.min_replicas={self.quorum.least}, so the run saves and waits."
        else:
            outlook = "The run goes on."
        self.run.console.warn(f"Warning: {message}\n{counted(len(membership.members), 'replica')} left. {outlook}")
        step = max(self.monitor.processes[one].place["step"] for one in (member, *membership.members))
        self.run.record_membership(step, len(membership.members), f"{member} left")
        if member == self.leader:
            self.leader = membership.members[0]
            self._write(lambda: self.folder_writer.follow(self.leader))

    def _on_signalled(self, process: ProcessState, number: int) -> None:
        """Where replicas cannot regroup, one that is asked to leave first helps to save."""
        others = [member for member in self.membership.members if member != process.member]
        if self.regroups or self.interruption.number or process.member not in self.membership.members or not others:
            return super()._on_signalled(process, number)
        self.absences.left_out.add(process.member)
        self._resize(f"{process} was interrupted by signal {number}.")

    def _on_failed(self, process: ProcessState, message: Message) -> None:
        """A newcomer that cannot take up the state ends no run."""
        membership, member = self.membership, process.member
        is_joining = member not in membership.members or (
            member in membership.without_state and self.leader not in membership.without_state
        )
        if self.training and is_joining and not message["settings"]:
            self.run.log(member, message["text"])
            return self._lose(process, f"{process} could not join:\n{message['text']}", message["code"])
        super()._on_failed(process, message)

    # What replicas that regroup send.

    def _on_process_event(self, process: ProcessState, message: Message) -> None:
        member, kind = process.member, message["kind"]
        if process.dropped and kind != "output":
            return
        match kind:
            case "listening":
                self.membership.add_address(member, message["address"])
            case "admit" if message["number"] == self.membership.number:
                self._let_in(message["step"])
            case "link_failed" if message["number"] == self.membership.number:
                if not self._failed_link or self._failed_link[0] != self.membership.number:
                    text = f"{process} lost its link to another replica: {message['text']}."
                    self._failed_link = message["number"], time.monotonic() + CAUSE_SECONDS, text
            case "entered":
                self.membership.without_state.discard(member)
                self._restarted.discard(member)
            case "paused":
                self.quorum.is_waiting = len(self.membership.members) < self.quorum.least
            case "record" if self.regroups:
                self._write(lambda: self.folder_writer.take_record(member, message))
            case "folder":
                self._write(lambda: self.folder_writer.serve(message))
                if not self.outcome:
                    self.hosts.send(member, "answer")
            case "done" if self.regroups or member == self.leader:
                self._on_done()
            case _:
                super()._on_process_event(process, message)

    def _let_in(self, step: int) -> None:
        admitted, count = self.membership.admit(), len(self.membership.members)
        if count >= self.quorum.least:
            self.quorum.stop_waiting()
        for member in admitted:
            self.run.console.end_progress()
            joined = f"{self.monitor.processes[member]} joins after step {step:,}"
            self.run.console.say(f"{joined}, which makes {counted(count, 'replica')}.")
            self.run.record_membership(step, count, f"{member} joined")

    def _on_done(self) -> None:
        """Replicas that regroup get this far only once the leader's result has arrived."""
        if self.complete:
            return self._end("finished")
        if self.interruption.number or not self._resizing:
            return self._end("interrupted", self.interruption.code)
        self.outcome = self.outcome or Outcome("failed", 1, self._resizing, is_resized=True)
        for task, members in enumerate(self.hosts.task_members):
            if task and self.absences.left_out.issuperset(members):
                self.hosts.dismiss(task, 1, self._resizing)
