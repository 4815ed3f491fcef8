"""Seeded faults to every kind of process, each in a run that must still end with the unbroken result. Linux only."""

import io
import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.common import show_heading, show_row, summary, verdict
from runner import cli
from runner.launch.spawner import Spawner
from runner.launch.status import SIZE, Status

STEPS = 24
TIMEOUT = 5
EXPERIMENT = [
    *("model.hidden=[16]", "model.batch_norm=true", "model.dropout=0.2", "optimizer=adam"),
    *("batch.size=128", "batch.slices=4", f"trainer.max_steps={STEPS}", "trainer.log_every_n_steps=1"),
    *("trainer.checkpoint_every_n_steps=4", f"trainer.timeout={TIMEOUT}", "trainer.accelerator=cpu", "logger=none"),
]
LAYOUTS = {
    "single": ([], ["replica"]),
    "ddp": (["trainer.nodes=2"], ["replica"]),
    "parameter_server": (["trainer.nodes=2", "strategy.servers=2"], ["server", "worker"]),
}
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP)
MOMENTS = ("start", "step", "step", "save", "save", "end")
OUTSIDERS = ("supervisor", "zygote")
HANG_SECONDS = 180
EXIT_SECONDS = 10
TRIES = 4

Reference = tuple[str, list[float]]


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
        self._statuses: dict[int, Status] = {}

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
                                self._statuses[pid] = Status(file.fileno())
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
    return "runner.launch.zygote" in " ".join(process.cmdline())


def leftovers(session: int, spared: Sequence[psutil.Process] = ()) -> list[str]:
    """Name and end the processes that remain in a session which the soak made. Orphans stay in their session."""

    def remaining() -> Iterator[psutil.Process]:
        for pid in psutil.pids():
            with suppress(OSError, psutil.NoSuchProcess):
                if os.getsid(pid) == session and (process := psutil.Process(pid)) not in spared and is_alive(process):
                    yield process

    deadline = time.monotonic() + EXIT_SECONDS
    while (left := list(remaining())) and time.monotonic() < deadline:
        time.sleep(0.1)
    for process in left:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return [f"process {process.pid} was left" for process in left]


def run_here(arguments: Sequence[str], log: Path, problems: list[str]) -> int:
    """Supervise in this process, whose zygote has imported torch already."""

    def give_up() -> None:
        problems.append("it hung")
        for _ in range(2):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.5)

    alarm, output = threading.Timer(HANG_SECONDS, give_up), io.StringIO()
    alarm.start()
    try:
        with redirect_stdout(output), redirect_stderr(output):
            code = cli.main(arguments)
    finally:
        alarm.cancel()
        with log.open("a") as file:
            file.write(output.getvalue())
    here = psutil.Process()
    problems += leftovers(here.pid, [here, *filter(is_zygote, here.children())])
    return code


def run_with_fault(arguments: Sequence[str], trial: Trial, folder: Path, log: Path) -> int:
    if trial.fault.victim not in OUTSIDERS:
        saboteur = Saboteur(trial, folder, psutil.Process())
        saboteur.start()
        code = run_here(arguments, log, trial.problems)
    else:
        with log.open("a") as file:
            command = subprocess.Popen(
                [sys.executable, "-m", "runner", *arguments], stdout=file, stderr=file, start_new_session=True
            )
        saboteur = Saboteur(trial, folder, psutil.Process(command.pid))
        saboteur.start()
        try:
            code = command.wait(HANG_SECONDS)
        except subprocess.TimeoutExpired:
            trial.problems.append("it hung")
            command.kill()
            code = command.wait()
        trial.problems += leftovers(command.pid)
    saboteur.over.set()
    saboteur.join()
    return code


def allowed_codes(trial: Trial) -> set[int]:
    """How the first command may end. A fault at the very end may come too late to matter."""
    fault = trial.fault
    if trial.phase is None or (fault.victim, fault.signal) == ("supervisor", signal.SIGSTOP):
        return {0}
    if fault.victim == "supervisor":
        return {0, -fault.signal, 128 + fault.signal}
    if fault.signal == signal.SIGTERM and fault.victim in ("replica", "server"):
        return {0, 128 + fault.signal}
    return {0} if fault.restarts else {0, 1}


def result_of(folder: Path) -> tuple[Reference, list[int]]:
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    losses = [record.get("train/loss") for record in records]
    return (summary(folder)["fingerprint"], losses), [record["step"] for record in records]


def try_once(fault: Fault, folder: Path, reference: Reference) -> Trial:
    trial, began, log = Trial(fault), time.monotonic(), folder.with_suffix(".log")
    layout = [f"strategy={fault.strategy}", *LAYOUTS[fault.strategy][0], f"trainer.max_restarts={fault.restarts}"]
    arguments = [*EXPERIMENT, *layout, f"hydra.run.dir='{folder}'"]
    code = run_with_fault(arguments, trial, folder, log)
    if code not in allowed_codes(trial):
        trial.problems.append(f"it exited with {code}")
    if code:
        has_begun = (folder / "summary.json").exists()
        trial.recovery = "resume" if has_begun else "the same command"
        code = run_here([f"resume='{folder}'"] if has_begun else arguments, log, trial.problems)
    elif summary(folder).get("restarts"):
        trial.recovery = "max_restarts"
    if code or summary(folder)["status"] != "finished":
        trial.problems.append(f"it did not finish (exit status {code})")
    else:
        result, steps = result_of(folder)
        if result != reference:
            trial.problems.append(f"its losses or its fingerprint {result[0]} are not the unbroken run's")
        if steps != list(range(1, STEPS + 1)):
            trial.problems.append(f"metrics.jsonl has the steps {steps}")
    trial.seconds = time.monotonic() - began
    return trial


def inflict(root: Path, reference: Reference, fault: Fault) -> list[Trial]:
    """A run may end before its fault lands. That run is checked too, and the fault gets another."""
    trials: list[Trial] = []
    while len(trials) < TRIES and not (trials and trials[-1].phase):
        trials.append(try_once(fault, root / f"fault-{fault.number}-{len(trials)}", reference))
    return trials


def unbroken(root: Path) -> Reference:
    folder, log, problems = root / "unbroken", root / "unbroken.log", list[str]()
    if run_here([*EXPERIMENT, f"hydra.run.dir='{folder}'"], log, problems) or problems:
        raise RuntimeError(f"The unbroken run failed: {problems}\n{log.read_text()}")
    return result_of(folder)[0]


_for_life = ExitStack()


def begin_job() -> None:
    os.setsid()
    _for_life.enter_context(Spawner.kept()).warm_up()


def soak(faults: Sequence[Fault], root: Path, jobs: int) -> list[Trial]:
    trials = []
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), begin_job) as pool:
        reference = pool.submit(unbroken, root).result()
        print(f"The unbroken fingerprint is {reference[0]}.", flush=True)
        for tries in pool.map(partial(inflict, root, reference), faults):
            for trial in tries:
                landing = f"while {trial.phase}" if trial.phase else "too late"
                outcome = "FAILED: " + "; ".join(trial.problems) if trial.problems else "ok"
                print(
                    f"{trial.fault}, {landing}; needed {trial.recovery}; {trial.seconds:.0f} s; {outcome}", flush=True
                )
            trials += tries
    return trials


def main(arguments: Sequence[str]) -> int:
    parser = ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    options = parser.parse_args(arguments)
    if min(options.faults, options.jobs) < 1:
        parser.error("--faults and --jobs must be 1 or more")
    root = Path(tempfile.mkdtemp(prefix="lockstep-soak-"))
    trials = soak([draw(options.seed, number) for number in range(options.faults)], root, options.jobs)
    landed, failed = [trial for trial in trials if trial.phase], [trial for trial in trials if trial.problems]
    counts = {
        "Signal": Counter(trial.fault.signal.name for trial in landed),
        "Victim": Counter(trial.fault.victim for trial in landed),
        "Strategy": Counter(trial.fault.strategy for trial in landed),
        "Phase": Counter(str(trial.phase) for trial in landed),
        "Needed": Counter(trial.recovery for trial in landed),
    }
    print()
    show_heading("By", "Faults that landed")
    for name, counter in counts.items():
        show_row([name, ", ".join(f"{key} {count}" for key, count in counter.most_common())])
    print(f"\n{len(landed)} of {options.faults} faults landed, in {len(trials)} runs, of which {len(failed)} failed.")
    if failed:
        print(f"The runs and their output are kept in {root}.")
    else:
        shutil.rmtree(root)
    met = not failed and len(landed) == options.faults
    return verdict(met, "every fault lands, and every run reaches the unbroken result with no hang and no process left")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
