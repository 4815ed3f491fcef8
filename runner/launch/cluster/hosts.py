"""All hosts of a run, as its supervisor reaches them: its own directly, and each other task through its agent."""

import queue
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from runner.comm import Channel, Message, network
from runner.comm.network import Network
from runner.config.batching import Batching
from runner.config.job import Job
from runner.contracts import Config, Member, Placement
from runner.launch.cluster import rendezvous
from runner.launch.cluster.secret import Authenticator
from runner.launch.local.host import Host
from runner.launch.local.spawner import Spawner
from runner.runtime import instructions

CLOSE_SECONDS = 2
MAX_QUEUED = 32
MAX_HOLD_SECONDS = 0.5


def task_members(batching: Batching, placement: Placement | None) -> list[list[Member]]:
    """The processes of each task. A local run has one task."""
    members = batching.strategy.members(batching.replicas)
    if placement is None:
        return [members]
    servers, replicas = members[: -batching.replicas], members[-batching.replicas :]
    assigned: list[list[Member]] = [[] for _ in placement.tasks]
    for number, server in enumerate(servers):
        assigned[number % len(assigned)].append(server)
    for task, count in zip(assigned, placement.replicas, strict=True):
        task += replicas[:count]
        del replicas[:count]
    return assigned


class Hosts:
    """The run's hosts. Their events are (member, message), with no member for a task's `joined` or `refused`."""

    def __init__(
        self,
        job: Job,
        task_members: Sequence[Sequence[Member]],
        spawner: Spawner,
        is_elastic: bool = False,
        composed: Config | None = None,
    ) -> None:
        """`composed` is what the tasks must agree on, where the job's config has changed since it was composed."""
        self.is_elastic = is_elastic
        """Whether a task that loses its connection is to come again."""
        self.task_members, self.placement = task_members, job.placement
        self.timeout = job.config["trainer"]["timeout"]
        self.events: queue.SimpleQueue[tuple[Member | None, Message]] = queue.SimpleQueue()
        self.task_of = {member: task for task, members in enumerate(task_members) for member in members}
        self.awaited = set(range(1, len(task_members)))
        """The tasks that have never arrived."""
        self.kept: dict[Member, tuple[int | None, str]] = {}
        """The pid and host of each process that waits, inside a script, for the run of its next fit."""
        self._start_timeout = rendezvous.start_timeout(job)
        levels = instructions.own(job.environment), instructions.of_run(job.earlier), job.instructions
        self.instructions = instructions.lowest(*levels)
        """The vector instructions that processes are started with."""
        self.authenticator = Authenticator(job)
        self._local = Host(job, task_members[0], spawner, self._report)
        self._agents: dict[int, Channel] = {}
        self._hellos: dict[int, rendezvous.Hello] = {}
        self._lock = threading.Lock()
        self._ending: tuple[int, str] | None = None
        interface = job.config["cluster"].get("interface")
        self._chosen = network.address_of(interface) if interface else None
        self._listener: socket.socket | None = None
        if job.placement and self.awaited:
            self._listener, self._settings = (
                rendezvous.listen(job.placement),
                composed or rendezvous.agreed_settings(job),
            )
            network.serve(self._listener, self._admit)

    def name(self, task: int) -> str:
        return self.placement.tasks[task] if self.placement else "this host"

    @property
    def wait_limit(self) -> tuple[str, float]:
        """The setting that says how long too few tasks are waited for, and its seconds."""
        return self._start_timeout if self.awaited else ("trainer.timeout", self.timeout)

    def lower_instructions(self, level: instructions.Level) -> bool:
        """Lower the vector instruction level to what a task's host supports. Returns whether it changed."""
        before, self.instructions = self.instructions, instructions.lowest(level, self.instructions)
        return self.instructions != before

    def is_present(self, task: int) -> bool:
        return task == 0 or task in self._agents

    def send(self, member: Member, kind: str, **content: Any) -> None:
        """Send a message to the member's `Host.deliver`, on whichever host it runs."""
        if self.task_of[member] == 0:
            self._local.deliver(member, {"kind": kind, **content})
        elif agent := self._agents.get(self.task_of[member]):
            agent.emit(kind, **content, recipient=member)

    def network(self, member: Member) -> Network:
        """A member's addresses. They come from the tasks' connections, so no host needs to know its own name."""
        if self.placement is None or self._listener is None:
            return Network()
        if self._is_one_host():
            return Network()
        bind, hello = self.placement.bind, self._hellos.get(self.task_of[member])
        if hello and (hello.chosen or not network.is_loopback(hello.address)):  # On another host.
            return Network(hello.address, hello.address, self._chosen or hello.leader, hello.address)
        outside = (one.leader for one in list(self._hellos.values()) if not network.is_loopback(one.leader))
        ours = self._chosen or next(outside, None) or bind or network.LOOPBACK
        return Network(ours, network.EVERYWHERE if self._chosen else bind, bind or network.LOOPBACK)

    def _is_one_host(self) -> bool:
        """Whether every task has come from this host, though the cluster names it by an outside address."""
        hellos = list(self._hellos.values())
        is_complete = len(hellos) == sum(map(bool, self.task_members[1:])) and not (self.is_elastic or self._chosen)
        return is_complete and all(
            not one.chosen and (one.address == one.leader or network.is_loopback(one.address)) for one in hellos
        )

    def dismiss(self, task: int, code: int, message: str) -> None:
        if agent := self._agents.get(task):
            agent.emit("end", code=code, message=message)

    def dismiss_all(self, code: int, message: str) -> None:
        """Tell all tasks that the run has ended, including any that arrive later."""
        with self._lock:
            self._ending = code, f"{message} It ended before this task arrived, so there is nothing left to do."
        self.authenticator.ready.set()
        for task in list(self._agents):
            self.dismiss(task, code, message)

    def close(self) -> None:
        # Closing a socket with unread data resets it, which could destroy the last message.
        deadline = time.monotonic() + CLOSE_SECONDS
        while self._agents and time.monotonic() < deadline:
            time.sleep(0.01)
        self.authenticator.close()
        if self._listener:
            with self._listener, suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)

    def _report(self, member: Member, message: Message) -> None:
        """Queue an event. Output waits for room, so that a process that floods it does not delay other events."""
        deadline = time.monotonic() + MAX_HOLD_SECONDS
        while message["kind"] == "output" and self.events.qsize() > MAX_QUEUED and time.monotonic() < deadline:
            time.sleep(0.002)
        self.events.put((member, message))

    def _admit(self, connection: socket.socket) -> None:
        """Authenticate a task, and then serve it for as long as it is connected."""
        assert self.placement
        channel = Channel(connection)
        hello = rendezvous.await_hello(channel, self.placement, self.authenticator)
        task, name, members = hello.task, self.name(hello.task), self.task_members[hello.task]
        with self._lock:
            if reason := rendezvous.objection(hello, self._settings, self.placement.tasks):
                channel.emit("end", code=2, message=reason)
                self.events.put((None, {"kind": "refused", "task": task, "reason": reason}))
            elif self._ending:
                channel.emit("end", code=self._ending[0], message=self._ending[1])
            elif task in self._agents:
                # It may replace one whose silence is yet to be noticed.
                message = f"{name} has already joined. Give each task its own index."
                channel.emit("end", code=2, message=message, again=self.is_elastic)
            elif not members:
                channel.emit("end", code=0, message=f"The strategy has no process for {name}.")
            else:
                terms = {"timeout": self.timeout, "replicas": self.placement.replicas, "is_elastic": self.is_elastic}
                channel.emit("welcome", members=members, **terms)
                self._agents[task], self._hellos[task] = channel, hello
            self.awaited.discard(task)
        if self._agents.get(task) is channel:
            self._follow(task, channel)
        channel.close()

    def _follow(self, task: int, channel: Channel) -> None:
        """Pass on the task's events, until its connection closes or falls silent."""
        # Just short of the timeout, so that the host is named rather than the processes on it.
        silence = max(self.timeout - 1, 0.8 * self.timeout)
        channel.connection.settimeout(silence)
        channel.keep_alive()
        hello = self._hellos[task]
        found = {"instructions": hello.instructions, "devices": (hello.settings or {}).get("trainer.devices")}
        self.events.put((None, {"kind": "joined", "task": task, **found}))
        for message in channel:
            self._report(Member(*message.pop("sender")), message)
        silent = isinstance(channel.error, TimeoutError)
        reason = f"it has been silent for {silence:.0f} s" if silent else "its connection closed"
        with self._lock:
            for member in self.task_members[task]:
                self.events.put((member, {"kind": "lost", "cause": f"{self.name(task)} is lost: {reason}"}))
            del self._agents[task], self._hellos[task]
        if silent:  # If it wakes up, it should not blame this host.
            channel.emit("end", code=1, message=f"{self.name(0)} gave this task up: {reason}.", again=self.is_elastic)
