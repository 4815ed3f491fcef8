"""Writing the run folder for replicas that regroup, whose leader may be any of them, on any host."""

from collections import defaultdict

from runner.comm import Message
from runner.comm.transfer import FileReceiver, inside
from runner.contracts import Member
from runner.files import PARTIAL, discard, flush, remove
from runner.records.folder import CHECKPOINTS, METRICS, remove_outdated_checkpoints
from runner.records.metrics import add_line
from runner.records.run import Run


class RunFolderWriter:
    """Writes the run folder for the current leader. Its methods raise an OSError or a RunError if they fail."""

    def __init__(self, run: Run, leader: Member) -> None:
        self._run, self._folder, self._leader = run, run.folder.path, leader
        self._step = -1
        self._unwritten: dict[Member, list[Message]] = defaultdict(list)
        """The others' lines for the steps that the leader has yet to report, and perhaps never will."""
        self._receiver = FileReceiver(self._folder)

    def take_record(self, member: Member, message: Message) -> None:
        """Take a line of metrics.jsonl. Only the leader's copy is written, as hooks may log there alone."""
        if (step := message["record"]["step"]) <= self._step:
            return
        if member != self._leader:
            return self._unwritten[member].append(message)
        add_line(self._folder / METRICS, message["record"])
        self._step = step
        self._run.take(message)
        for held in self._unwritten.values():
            held[:] = [later for later in held if later["record"]["step"] > step]

    def follow(self, leader: Member) -> None:
        """Switch to a new leader after the old one is lost, and write the lines that it has sent."""
        self.drop_unfinished_files()
        self._leader = leader
        for message in self._unwritten.pop(leader, []):
            self.take_record(leader, message)

    def drop_unfinished_files(self) -> None:
        self._receiver.abandon()
        remove((self._folder / CHECKPOINTS).glob(f"*{PARTIAL}"))

    def serve(self, request: Message) -> None:
        """Carry out a request from `runner.engine.checkpoint.relay`."""
        match request:
            case {"action": "sync"}:
                flush(self._folder / METRICS)
            case {"action": "write", "data": piece}:
                self._receiver.take(piece)
                if not piece:  # The file is whole.
                    remove_outdated_checkpoints(self._folder, self._run.job.config["trainer"]["keep_checkpoints"])
            case {"action": "abandon"}:
                self.drop_unfinished_files()
            case {"action": "remove", "name": name}:  # A user's ModelCheckpoint deletes a file that it wrote.
                discard([inside(self._folder, name)])
