"""The agent that runs in every task but the first. It starts processes when told to, and writes no files."""

import threading
import time
from dataclasses import replace

from runner.comm import Channel, Message
from runner.config.job import Job
from runner.contracts import Member, Placement
from runner.errors import RunError
from runner.launch.cluster import rendezvous
from runner.launch.interruption import Interruption
from runner.launch.local.host import Host
from runner.launch.local.spawner import Spawner
from runner.records.terminal.console import Console

POLL_SECONDS = 0.2
NOTICE_SECONDS = 5
RECONNECT_SECONDS = 1


class Agent:
    def __init__(self, job: Job, members: list[Member], spawner: Spawner, console: Console, stop: Interruption) -> None:
        assert job.placement
        self.job, self.members, self.spawner, self.console, self.interruption = job, members, spawner, console, stop
        self.placement, self.timeout = job.placement, job.config["trainer"]["timeout"]
        self.first = self.placement.tasks[0]
        self._ending: Message | None = None
        """The first task's last message, with this task's exit status."""
        self._is_elastic = False
        self._welcomed_until = time.monotonic()

    def serve(self) -> int:
        """Returns the exit status."""
        if self.members:
            self.spawner.warm_up(self.job.environment)
        while channel := self._connect():
            self._relay(channel)
            if not self._may_reconnect():
                break
            time.sleep(RECONNECT_SECONDS)
        if self._ending is None and self.interruption.number:
            return self.interruption.code
        if self._ending is None:
            raise RunError(
                f"{self.first} is gone, or was silent for trainer.timeout={self.timeout:g} s. See its output."
            )
        code, message = self._ending["code"], self._ending["message"]
        if code == 0:
            self.console.say(message)
        else:
            self.console.warn(f"Error: {message}" if code in (1, 2) else message)  # An interruption is no error.
        return code

    def _may_reconnect(self) -> bool:
        """Whether to connect again. An elastic run takes back a task that was frozen or cut off."""
        is_open = self._ending.get("again") if self._ending else self._is_elastic
        if not is_open or self.interruption.number or time.monotonic() - self._welcomed_until > self.timeout:
            return False
        self._ending = None
        return True

    def _connect(self) -> Channel | None:
        """Connect to the first task, or return None after an interruption."""
        began, noticed, place = time.monotonic(), False, f"{self.placement.host}:{self.placement.ports[0]}"
        key, seconds = ("trainer.timeout", self.timeout) if self._is_elastic else rendezvous.start_timeout(self.job)
        while not self.interruption.number:
            try:
                return rendezvous.connect(self.job, self.placement)
            except OSError as error:
                fault = error.strerror or str(error)
            if time.monotonic() - began > seconds:
                raise RunError(
                    f"{self.first} was not reached at {place} within {key}={seconds:g} s: {fault}.\n"
                    "Check that it has started, that the run is not already over, and that no firewall is between."
                    f"\n{self.placement.advice}".rstrip()
                )
            if time.monotonic() - began > NOTICE_SECONDS and not noticed:
                noticed = True
                advice = self.placement.advice if self.placement.restarted else ""
                self.console.say(f"Waiting for {self.first} at {place}: {fault}.\n{advice}".rstrip())
            time.sleep(POLL_SECONDS)
        return None

    def _relay(self, channel: Channel) -> None:
        def report(member: Member, message: Message) -> None:
            channel.emit(**message, sender=member)

        channel.connection.settimeout(self.timeout)
        rendezvous.say_hello(channel, self.job, self.placement)
        channel.keep_alive()
        host, told = Host(self.job, self.members, self.spawner, report), False
        listener = threading.Thread(target=self._follow_orders, args=(channel, host), daemon=True)
        listener.start()
        while listener.is_alive() and not self.interruption.urgent:
            if self.interruption.number and not told:
                told = True
                for member in self.members:
                    report(member, {"kind": "signalled", "number": self.interruption.number})
            listener.join(POLL_SECONDS)
        host.kill_all()
        channel.close()

    def _follow_orders(self, channel: Channel, host: Host) -> None:
        is_welcome = False
        for message in channel:
            match message["kind"]:
                case _ if "recipient" in message:
                    host.deliver(Member(*message.pop("recipient")), message)
                case "welcome":
                    is_welcome, self.timeout, self._is_elastic = True, message["timeout"], message["is_elastic"]
                    self.members[:] = [Member(*member) for member in message["members"]]
                    self.job.placement = with_replicas(self.placement, message["replicas"])
                    channel.connection.settimeout(self.timeout)
                    self.console.say(f"Joined {self.first}, which shows and records the run.")
                case "end":
                    self._ending = message
                    break
        if is_welcome:
            self._welcomed_until = time.monotonic()


def with_replicas(placement: Placement, replicas: list[int]) -> Placement:
    """Correct a task's placement by the first task's counts. On a resume, only the first has read trainer.devices."""
    assumed, actual = max(placement.replicas), max(replicas)
    if assumed == actual:
        return placement
    return replace(
        placement,
        replicas=replicas,
        first_device=placement.first_device // assumed * actual,
        replicas_on_host=placement.replicas_on_host // assumed * actual,
    )
