"""One task of a run that a launcher elsewhere has started. Standard input and output are the channel to it."""

import os
import queue
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from runner.comm import LOOPBACK, Channel, Message, handshake
from runner.comm.channel import Pipes
from runner.config.job import Job
from runner.config.places import working_path
from runner.config.secrets import names_in
from runner.contracts import Config, Placement
from runner.errors import InputError, RunError
from runner.launch.cluster.rendezvous import PROTOCOL
from runner.launch.fits import first_folder
from runner.launch.interruption import Interruption
from runner.launch.local.spawner import Spawner
from runner.launch.monitor import POLL_SECONDS
from runner.launch.ssh import copies
from runner.launch.supervisor import supervise
from runner.records.folder import CONFIG, SUMMARY, StoredRun
from runner.records.remote.fetching import fetch
from runner.records.terminal.console import Console
from runner.runtime.assignment import Mode
from runner.text import url_of

# Once the launcher is gone, this long is left for finishing the step and saving.
GRACE_SECONDS = 10
# Until the job, and with it trainer.timeout, has arrived.
FIRST_TIMEOUT = 300


class RemoteConsole(Console):
    """A console whose calls are repeated on the launcher's. It also copies the run folder there."""

    def __init__(self, channel: Channel, job: Job, interruption: Interruption) -> None:
        super().__init__()
        self.channel, self.job, self.interruption = channel, job, interruption
        self._copied = first_folder(job)
        channel.connection.timeout = job.config["trainer"]["timeout"]
        self._answers: queue.Queue[Message] = queue.Queue(maxsize=16)  # A slow disk slows a copy's sender.
        threading.Thread(target=self._listen, daemon=True).start()

    def say(self, text: str = "") -> None:
        self.channel.emit("console", call="say", arguments=[text])

    def warn(self, text: str) -> None:
        self.channel.emit("console", call="warn", arguments=[text])

    def progress(self, label: str, done: int, total: int | None, unit: str, detail: str = "") -> None:
        self.channel.emit("console", call="progress", arguments=[label, done, total, unit, detail])

    def end_progress(self) -> None:
        self.channel.emit("console", call="end_progress", arguments=[])

    def opened(self, folder: Path, first: Path) -> None:
        """Send the config at once, so that the launcher can resume a run whose end it did not see."""
        super().opened(folder, first)
        self._copied = first
        if folder == first:
            self.offer(CONFIG, SUMMARY)

    def offer(self, *names: str) -> None:
        """Copy these parts of the run folder, if the launcher wants them. A script's later fits are inside it."""
        folder = self._copied
        if not self.job.scratch and (summaries := copies.summaries(folder)):
            self.channel.emit("offer", name=folder.name, summaries=summaries)
            if self._answer()["copy"]:
                copies.send(folder, self.channel, names)

    def catch_up(self, earlier: Config) -> None:
        """Resume from whichever of the two copies has got further."""
        folder, held = Path(self.job.folder), None
        if (folder / SUMMARY).exists():
            if StoredRun(folder, str(folder)).summary["id"] != earlier["id"]:
                raise InputError(f"{folder} on the first host holds another run. Move it away, or set cluster.workdir.")
            held = copies.newest_checkpoint(first_folder(self.job))
        self.channel.emit("catch_up", checkpoint=held)
        if self._answer()["copy"]:
            copies.receive(first_folder(self.job), self._answer, earlier["created"])
        self.job.earlier = StoredRun(folder, str(folder)).summary

    def _answer(self) -> Message:
        while not (self.channel.error or self.interruption.urgent):
            with suppress(queue.Empty):
                return self._answers.get(timeout=POLL_SECONDS)
        raise SystemExit(self.interruption.code)

    def _listen(self) -> None:
        for message in self.channel:
            if message["kind"] == "interrupt":
                self.interruption.number, self.interruption.urgent = message["number"], message["urgent"]
            else:
                self._answers.put(message)
        # Killing an ssh client leaves the remote command alive, so we end ourselves.
        self.interruption.number = self.interruption.number or signal.SIGHUP
        time.sleep(GRACE_SECONDS)
        self.interruption.urgent = True
        time.sleep(GRACE_SECONDS)
        os._exit(128 + signal.SIGHUP)


def main() -> int:
    with Interruption() as interruption, Spawner.kept() as spawner:
        spawner.warm_up({})
        channel = _connect()
        order = next(iter(channel), {})
        if (plain := order.get("job")) is None:
            return 128 + signal.SIGHUP
        os.environ[handshake.VARIABLE] = order["secret"]
        sys.argv[0] = order["program"]  # The commands that this task prints are typed on the launcher's host.
        parts = {"placement": Placement(**plain["placement"]), "mode": Mode(**plain["mode"])}
        places = {
            "working_folder": os.getcwd(),
            "folder": os.path.abspath(working_path(plain["folder"], "hydra.run.dir")),
        }
        job = Job(**{**plain, **parts, **places})
        os.environ.update({name: job.environment[name] for name in names_in(job.config) & job.environment.keys()})
        sys.path.insert(0, job.working_folder)
        console, first = RemoteConsole(channel, job, interruption), plain["placement"]["index"] == 0
        try:
            if first and job.earlier is not None and url_of(job.folder):
                fetch(Path(job.folder), below=True)
            elif first and job.earlier is not None:
                console.catch_up(job.earlier)
            ended = supervise(job, spawner, console, interruption)
            if first:
                console.offer(".")
        except (InputError, RunError) as error:
            channel.emit("error", text=str(error))
            return 2 if isinstance(error, InputError) else 1
        channel.emit("ended", summary=ended.summary, findings=ended.findings)
        return ended.code


def _connect() -> Channel:
    channel = Channel(Pipes(sys.stdin.buffer, os.fdopen(os.dup(1), "wb"), FIRST_TIMEOUT))
    os.dup2(2, 1)  # Nothing else may write into the channel.
    # Each address is followed by its port. A command other than ssh sets none, and is taken to stay on its host.
    launcher, _, host, *_ = os.environ.get("SSH_CONNECTION", "").split() or [LOOPBACK] * 3
    channel.emit("hello", protocol=PROTOCOL, launcher=launcher, host=host)
    channel.keep_alive()
    return channel


if __name__ == "__main__":
    os._exit(main())  # The launcher waits for our end, which a thread that a logger has left must not hold up.
