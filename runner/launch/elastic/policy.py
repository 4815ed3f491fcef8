"""The policy of an elastic run, which survives the loss of replicas and takes in new ones.

If the strategy can regroup, the survivors continue from the current step. Otherwise the attempt ends, and the next one
starts from the last checkpoint with the replicas that are left.
"""

import time
from collections import Counter
from dataclasses import dataclass, field

from runner.comm import Message
from runner.contracts import Member
from runner.launch.elastic.folder_writer import RunFolderWriter
from runner.launch.elastic.membership import Membership
from runner.launch.interruption import Interruption
from runner.launch.monitor import Monitor
from runner.launch.policy import CAUSE_SECONDS, Assign, Outcome, Policy, Restarts
from runner.launch.watchdog import ProcessState
from runner.records.run import Run
from runner.text import counted

# Once enough replicas have loaded, a run waits this long for tasks that have never connected.
LAST_CALL_SECONDS = 10
# How often in one step the same replicas link up anew, before the fault counts as lasting.
MAX_RENEWALS = 2


@dataclass
class Absences:
    """The missing replicas, which one attempt passes on to the next."""

    left_out: set[Member] = field(default_factory=set)
    """Lost replicas. They are started again only if their task connects anew."""
    reader_lost_at: int = -1
    """The step at which the first task last lost its only replica, which it needs to read a checkpoint."""


class ElasticPolicy(Policy):
    """Any replica may be lost, even the leader, as long as strategy.min_replicas remain or return in time."""

    def __init__(
        self,
        run: Run,
        interruption: Interruption,
        assign: Assign,
        restarts: Restarts,
        absences: Absences,
        monitor: Monitor,
    ) -> None:
        min_replicas = min(run.batching.strategy.min_replicas or 1, run.batching.replicas)
        super().__init__(run, interruption, assign, monitor, min_replicas)
        self.restarts, self.absences, hosts = restarts, absences, self.hosts
        if absences.left_out.issuperset(hosts.task_members[0]):  # Only the first host can read the checkpoint.
            absences.left_out.remove(hosts.task_members[0][0])
        self.leader = next(member for member in hosts.task_members[0] if member not in absences.left_out)
        self.membership = Membership(hosts, min_replicas)
        self.folder_writer = RunFolderWriter(run, self.leader)
        self.regroups = False
        self._to_restart: set[Member] = set()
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

    def close(self) -> None:
        self.folder_writer.drop_unfinished_files()

    # Starting.

    def start(self, member: Member) -> None:
        if member not in self.absences.left_out:
            # A process takes the first member for the leader.
            members = sorted(self.members, key=lambda other: other != self.leader)
            self.monitor.start(self.assign(member, members))

    def on_join(self, task: int) -> None:
        self.absences.left_out.difference_update(self.hosts.task_members[task])

    def can_begin(self) -> bool:
        loaded = self.monitor.newcomers
        if len(loaded) < len(self.monitor.living) or not self.quorum.is_met_by(loaded):
            return False
        self._last_call = self._last_call or time.monotonic() + min(LAST_CALL_SECONDS, self.hosts.timeout / 2)
        return self.run.started or not self.hosts.awaited or time.monotonic() > self._last_call

    def begin(self, leader: ProcessState) -> None:
        self.regroups = leader.facts["regroups"]
        self.membership.members = sorted(process.member for process in self.monitor.newcomers)
        self.membership.without_state = set(self.membership.members)
        self.quorum.stop_enforcing()
        self.run.train_on(len(self.membership.members), leader.facts["first_step"])

    def accept(self, process: ProcessState) -> bool:
        if process.member in self.membership.members or self.regroups:
            self.hosts.send(process.member, "share", key="members", value=self.membership.members)
            return True
        self._resize(f"{process} has arrived.")
        return False

    def _resize(self, reason: str) -> None:
        self._resizing = self._resizing or reason
        self.request_stop()

    def request_stop(self) -> None:
        for member in self.membership.members:  # The leader may be lost before it has passed this on.
            self.hosts.send(member, "stop")

    def check(self) -> None:
        for member in [member for member in self._to_restart if self.monitor.processes[member].ended]:
            self._to_restart.remove(member)
            if self.outcome is None and self.hosts.is_present(self.hosts.task_of[member]):
                self.start(member)
        if self.stopping and self.quorum.is_enforced:  # The run is saved already.
            self.end_as_interrupted()
        if self._failed_link and self._failed_link[0] != self.membership.number:
            self._failed_link = None
        if self._failed_link and time.monotonic() > self._failed_link[1]:
            self._renew_links(self._failed_link[2])

    def _renew_links(self, message: str) -> None:
        step = self.monitor.processes[self.leader].place["step"]
        self._renewals[step] += 1
        if self._renewals[step] > MAX_RENEWALS:
            return self.end("failed", 1, f"{message}\nCheck that the hosts reach each other on any port.")
        self.run.console.end_progress()
        self.run.console.warn(f"Warning: {message}\nThe replicas connect again.")
        self.membership.renew()

    # Losing.

    def _after_loss(self, member: Member, message: str, code: int) -> None:
        is_needed = self._is_needed(member)
        self._restarted.discard(member)
        is_failure = code == 1 and self.hosts.is_present(self.hosts.task_of[member])
        if is_failure and not self.interruption.number and (count := self.restarts.take()):
            self._to_restart.add(member)
            self._restarted.add(member)
            message += f"\nIt is started again ({count})."
        elif not self._leave_out(member, is_needed, code, message):
            return self.end("failed", 1, message)
        if is_needed:
            self.outcome = Outcome("failed", 1, message, is_resized=True)
            if self._restarted:  # One fault may have ended them all, and it costs one restart.
                self.absences.left_out.difference_update(self.hosts.task_members[0])
        else:
            self._go_on_without(member, message)

    def _is_needed(self, member: Member) -> bool:
        """Whether losing this member forces the others back to the last checkpoint."""
        membership = self.membership
        if not self.training:
            return member == self.leader
        if member not in membership.members:
            return False
        is_starting = member == self.leader and member in membership.without_state
        return not self.regroups or is_starting or set(membership.members) - membership.without_state <= {member}

    def _leave_out(self, member: Member, is_needed: bool, code: int, message: str) -> bool:
        """Continue without a member. Returns whether that is possible."""
        absences, task = self.absences, self.hosts.task_of[member]
        absences.left_out.add(member)
        if task and absences.left_out.issuperset(self.hosts.task_members[task]):
            self.hosts.dismiss(task, code, message)
        if not is_needed or self._restarted:
            return True
        if not self.monitor.living and len(self.hosts.task_members) == 1:
            return False
        if member in self.hosts.task_members[0] and absences.left_out.issuperset(self.hosts.task_members[0]):
            # Losing a replica again with no progress in between would repeat forever.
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
        if len(membership.members) < self.quorum.minimum:
            outlook = f"That is below strategy.min_replicas={self.quorum.minimum}, so the run saves and waits."
        else:
            outlook = "The run goes on."
        self.run.console.warn(f"Warning: {message}\n{counted(len(membership.members), 'replica')} left. {outlook}")
        step = max(self.monitor.processes[one].place["step"] for one in (member, *membership.members))
        self.run.record_membership(step, len(membership.members), f"{member} left")
        if member == self.leader:
            self.leader = membership.members[0]
            self.write(lambda: self.folder_writer.follow(self.leader))

    # Events.

    def handle(self, process: ProcessState, message: Message) -> bool:
        member, kind = process.member, message["kind"]
        if process.dropped:
            return kind != "output"
        match kind:
            case "signalled" if self._must_save_before_leaving(member):
                self.absences.left_out.add(member)
                self._resize(f"{process} was interrupted by signal {message['number']}.")
            case "failed" if self._is_joining(member) and not message["settings"]:  # This does not fail the run.
                self.run.log(member, message["text"])
                self.lose(process, f"{process} could not join:\n{message['text']}", message["code"])
            case "listening":
                self.membership.add_address(member, message["address"])
            case "admit" if message["number"] == self.membership.number:
                self._admit_candidates(message["step"])
            case "link_failed" if message["number"] == self.membership.number:
                if not self._failed_link or self._failed_link[0] != self.membership.number:
                    text = f"{process} lost its link to another replica: {message['text']}."
                    self._failed_link = message["number"], time.monotonic() + CAUSE_SECONDS, text
            case "entered":
                self.membership.without_state.discard(member)
                self._restarted.discard(member)
            case "paused":
                self.quorum.is_enforced = len(self.membership.members) < self.quorum.minimum
            case "record" if self.regroups:
                self.write(lambda: self.folder_writer.take_record(member, message))
            case "folder":
                self.write(lambda: self.folder_writer.serve(message))
                if not self.outcome:
                    self.hosts.send(member, "answer")
            case "done" if self.regroups or member == self.leader:
                self._on_done()
            case _:
                return False
        return True

    def _must_save_before_leaving(self, member: Member) -> bool:
        """If the replicas cannot regroup, one that is asked to leave first helps the others to save a checkpoint."""
        members = self.membership.members
        return not (self.regroups or self.interruption.number) and member in members and len(members) > 1

    def _is_joining(self, member: Member) -> bool:
        """Whether it is a newcomer to a run that is already training, and has yet to load the training state."""
        without_state = self.membership.without_state
        is_loading = member in without_state and self.leader not in without_state
        return self.training and (member not in self.membership.members or is_loading)

    def _admit_candidates(self, step: int) -> None:
        admitted, count = self.membership.admit(), len(self.membership.members)
        if count >= self.quorum.minimum:
            self.quorum.stop_enforcing()
        for member in admitted:
            self.run.console.end_progress()
            joined = f"{self.monitor.processes[member]} joins after step {step:,}"
            self.run.console.say(f"{joined}, which makes {counted(count, 'replica')}.")
            self.run.record_membership(step, count, f"{member} joined")

    def _on_done(self) -> None:
        """End the attempt. Replicas that regroup get this far only once the leader's result has arrived."""
        if self.complete:
            return self.end("finished")
        if self.interruption.number or not self._resizing:
            return self.end_as_interrupted()
        self.outcome = self.outcome or Outcome("failed", 1, self._resizing, is_resized=True)
        for task, members in enumerate(self.hosts.task_members):
            if task and self.absences.left_out.issuperset(members):
                self.hosts.dismiss(task, 1, self._resizing)
