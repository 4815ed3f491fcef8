"""The soak's faults: drawing one from a seed, and sending it to a running process at its moment."""

import json
import os
import random
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from runner.runtime.heartbeat import SIZE, Heartbeat

STEPS = 24
TIMEOUT = 5
LAYOUTS = {
    "single": (["strategy=single"], ["replica"]),
    "ddp": (["strategy=ddp", "trainer.nodes=2"], ["replica"]),
    "elastic": (["strategy=ddp", "trainer.nodes=3", "strategy.min_replicas=2"], ["replica"]),
    "parameter_server": (["strategy=parameter_server", "trainer.nodes=2", "strategy.servers=2"], ["server", "worker"]),
}
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP)
MOMENTS = ("start", "step", "step", "save", "save", "end")
OUTSIDERS = ("supervisor", "zygote")


@dataclass(frozen=True)
class Fault:
    number: int
    strategy: str
    signal: signal.Signals
    victim: str
    rank: int
    moment: str
    step: int
    delay: float
    """From 0 to 1: how late within the moment."""
    restarts: int

    def __str__(self) -> str:
        who = self.victim if self.victim in OUTSIDERS else f"{self.victim} {self.rank}"
        return f"{self.number}: {self.strategy}, {self.signal.name} to {who}, max_restarts={self.restarts}"


@dataclass
class Trial:
    fault: Fault
    phase: str | None = None
    """Where the victim was when the signal reached it. None if the run ended first."""
    step: int = 0
    recovery: str = "nothing"
    problems: list[str] = field(default_factory=list)
    seconds: float = 0.0


def draw(seed: int, number: int) -> Fault:
    chance = random.Random(f"{seed} {number}")
    strategy = list(LAYOUTS)[number % len(LAYOUTS)]
    victim = chance.choice(OUTSIDERS if chance.random() < 0.25 else LAYOUTS[strategy][1])
    rank = 0 if strategy == "single" else chance.randrange(2)
    kind, moment, step = chance.choice(SIGNALS), chance.choice(MOMENTS), chance.randint(1, STEPS)
    return Fault(number, strategy, kind, victim, rank, moment, step, chance.random(), chance.randrange(2))


class Saboteur(threading.Thread):
    """Sends one signal to one process of the run in `folder`."""

    def __init__(self, trial: Trial, folder: Path, supervisor: psutil.Process) -> None:
        super().__init__(daemon=True)
        self.trial, self.folder, self.supervisor = trial, folder, supervisor
        self.over = threading.Event()
        self._statuses: dict[int, Heartbeat] = {}

    def run(self) -> None:
        fault = self.trial.fault
        with suppress(psutil.NoSuchProcess, TimeoutError):
            self._await_moment()
            victim = self._until(self._victim)
            # The supervisor and the zygote have no phase of their own, so they are counted under the leader's.
            watched = [one["pid"] for one in listed(self.folder)[:1]] if fault.victim in OUTSIDERS else [victim.pid]
            place = self._place(watched[0]) if watched else None
            if not is_alive(victim) or self.over.is_set():
                return
            victim.send_signal(fault.signal)
            self.trial.phase = place["phase"] if place else "starting"
            self.trial.step = place["step"] if place else 0
            if (fault.victim, fault.signal) == ("supervisor", signal.SIGSTOP):
                # Nothing stands above it. It must go on after a pause longer than the timeout, and blame nobody.
                time.sleep(TIMEOUT + 1)
                victim.resume()

    def _await_moment(self) -> None:
        fault = self.trial.fault
        if fault.moment == "start" and fault.victim in OUTSIDERS:
            self.over.wait(6 * fault.delay)  # About as long as composing and importing take.
            return
        leader = self._until(lambda: listed(self.folder))[0]["pid"]
        step = {"start": 0, "end": STEPS}.get(fault.moment, fault.step)

        def is_due() -> bool:
            place = self._place(leader) or {"step": 0, "phase": ""}
            return place["step"] >= step and (fault.moment != "save" or place["phase"].startswith("saving"))

        self._until(is_due)
        self.over.wait(fault.delay * {"start": 0.2, "save": 0.003}.get(fault.moment, 0.03))

    def _victim(self) -> psutil.Process | None:
        fault = self.trial.fault
        if fault.victim == "supervisor":
            return self.supervisor
        if fault.victim == "zygote":
            return next(filter(is_zygote, self.supervisor.children()), None)
        pids = [one["pid"] for one in listed(self.folder) if (one["role"], one["rank"]) == (fault.victim, fault.rank)]
        process = psutil.Process(pids[0]) if pids else None
        return process if process and self.supervisor in process.parents() else None

    def _place(self, pid: int) -> dict[str, Any] | None:
        """Read the shared memory in which a process keeps its step and phase."""
        if pid not in self._statuses:
            with suppress(OSError):
                for link in Path(f"/proc/{pid}/fd").iterdir():
                    with suppress(OSError):
                        if link.stat().st_size == SIZE and os.readlink(link).endswith("(deleted)"):
                            with link.open("r+b") as file:
                                self._statuses[pid] = Heartbeat(file.fileno())
        return self._statuses[pid].read() if pid in self._statuses else None

    def _until(self, condition: Callable[[], Any]) -> Any:
        while not (value := condition()):
            if self.over.wait(0.002):
                raise TimeoutError
        return value


def listed(folder: Path) -> list[dict[str, Any]]:
    path = folder / "processes.json"
    return json.loads(path.read_text()) if path.exists() else []


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def is_zygote(process: psutil.Process) -> bool:
    return "runner.launch.local.zygote" in " ".join(process.cmdline())
