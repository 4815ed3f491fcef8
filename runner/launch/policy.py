"""The decisions of an attempt: which processes train, which losses the run survives, and what the outcome is."""

from collections.abc import Callable
from dataclasses import dataclass

from runner.comm import Message
from runner.contracts import Config, Member
from runner.errors import RunError, unwritable
from runner.launch.interruption import Interruption
from runner.launch.monitor import Monitor
from runner.launch.quorum import Quorum
from runner.launch.watchdog import ProcessState
from runner.records.run import Run
from runner.runtime.assignment import Assignment

# How long to wait for the cause of a lost connection, which is usually the death of the peer.
CAUSE_SECONDS = 3

Assign = Callable[[Member, list[Member]], Assignment]
"""Makes a process's assignment, given the process and all members of the run with the leader first."""


@dataclass
class Outcome:
    """How an attempt ended. The supervisor decides from this whether to make another."""

    status: str
    code: int = 0
    message: str = ""
    transient: bool = False
    """Whether a restart might get further."""
    settings: Config | None = None
    """If set, a restart will get further with these `trainer` settings."""
    is_resized: bool = False
    """Whether the run should restart with the replicas that it has now."""
    starts_again: bool = False
    """Whether the processes were started with CPU instructions that a host lacks. None of them has trained."""
    used_graphs: bool = False
    """Whether CUDA graphs could have caused the failure."""
    was_killed: bool = False


class Restarts:
    """Counts restarts against trainer.max_restarts."""

    def __init__(self, run: Run) -> None:
        self._summary, self._used, self._limit = run.summary, 0, run.job.config["trainer"]["max_restarts"]

    def take(self) -> str | None:
        """Use up one restart. Returns text such as "1 of 3", or None if none is left."""
        if self._used >= self._limit:
            return None
        self._used += 1
        self._summary["restarts"] = self._summary.get("restarts", 0) + 1
        return f"{self._used} of {self._limit}"


class Policy:
    """The policy for a fixed set of processes: losing one fails the attempt, unless the strategy can do without it.

    `Attempt` reports what happens, and runs until `outcome` is set. `ElasticPolicy` overrides the last section.
    """

    def __init__(
        self, run: Run, interruption: Interruption, assign: Assign, monitor: Monitor, min_replicas: int | None = None
    ) -> None:
        self.run, self.interruption, self.assign = run, interruption, assign
        self.monitor, self.hosts = monitor, monitor.hosts
        self.members = run.batching.strategy.members(run.batching.replicas)
        self.leader = self.hosts.task_members[0][0]
        self.quorum = Quorum(self.hosts, self.is_expendable, run.console, min_replicas)
        self.outcome: Outcome | None = None
        self.training = self.stopping = False
        self.complete = False
        """Whether the leader has reported the result of the whole run, rather than of a run that was stopped."""

    def end(self, status: str, code: int = 0, message: str = "", permanent: bool = False) -> None:
        """Set the outcome, unless it is set already. A `permanent` failure, such as a NaN loss, would recur."""
        if self.outcome is None:
            self.outcome = outcome = Outcome(status, code, message, transient=code == 1 and not permanent)
            processes = [process for process in self.monitor.processes.values() if not process.dropped]
            if code == 1 and not any(process.is_lost for process in processes):
                outcome.used_graphs = any(process.uses_graphs for process in processes)
                outcome.was_killed = any(process.was_killed for process in processes)

    def end_as_interrupted(self) -> None:
        self.end("interrupted", self.interruption.code)

    def lose(self, process: ProcessState, message: str, code: int = 1) -> None:
        """Drop a process that has died, stalled or left. This fails the attempt if the process is required."""
        if self.outcome or process.dropped:
            return
        if self.interruption.number and not self.training:  # The same signal may have ended a zygote that was starting.
            return self.end_as_interrupted()
        if not self.is_expendable(process.member):
            return self.end("failed", code, message)
        process.dropped = True
        self.hosts.send(process.member, "kill")
        self.quorum.record_loss(process.member, message)
        self.list_processes()
        self._after_loss(process.member, message, code)

    def write(self, action: Callable[[], None]) -> None:
        """Run `action`, which writes to the run folder. A failure is permanent, since a restart would meet it too."""
        try:
            action()
        except (OSError, RunError) as error:
            fault = unwritable(self.run.folder.path, error) if isinstance(error, OSError) else error
            self.end("failed", 1, str(fault), permanent=True)

    def list_processes(self) -> None:
        self.run.list_processes(
            [{**one.member._asdict(), "host": one.host, "pid": one.pid} for one in self.monitor.living]
        )

    # What differs between policies.

    def is_expendable(self, member: Member) -> bool:
        return not self.run.job.mode.needs_every_process and self.run.batching.strategy.is_expendable(member)

    def start(self, member: Member) -> None:
        self.monitor.start(self.assign(member, self.members))

    def can_begin(self) -> bool:
        """Whether enough processes have loaded the experiment for training to begin."""
        return self.quorum.is_met_by(self.monitor.newcomers)

    def begin(self, leader: ProcessState) -> None:
        """Called once, when training begins."""
        if self.run.has_been_resized:
            self.run.train_on(self.run.batching.replicas, leader.facts["first_step"])

    def accept(self, process: ProcessState) -> bool:
        """Take in a process that has passed its checks. Returns whether it may train in this attempt."""
        return True

    def request_stop(self) -> None:
        """Ask the replicas to save and stop after this step."""
        self.hosts.send(self.leader, "stop")

    def on_join(self, task: int) -> None:
        """Called when a cluster's task connects, before its processes are started."""

    def handle(self, process: ProcessState, message: Message) -> bool:
        """Act on a process's event in place of `Attempt`. Returns False to leave the event to it."""
        return False

    def check(self) -> None:
        """Called several times a second."""

    def close(self) -> None:
        """Called once the attempt's processes have ended."""

    def _after_loss(self, member: Member, message: str, code: int) -> None:
        self.run.note(f"{message}\nThe run goes on without {member}.")
        task = self.hosts.task_of[member]
        if not any(self.hosts.task_of[other.member] == task for other in self.monitor.living):
            self.hosts.dismiss(task, code, message)
