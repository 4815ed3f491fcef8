"""Seeded faults to every kind of process, each in a run that must still end with the unbroken result. Linux only."""

import io
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from functools import partial
from pathlib import Path

import psutil

from benchmarks.common import records, show_heading, show_row, summary, verdict
from benchmarks.soak.faults import LAYOUTS, OUTSIDERS, STEPS, TIMEOUT, Fault, Saboteur, Trial, draw, is_alive, is_zygote
from benchmarks.soak.host_faults import HostFault, Outcome, draw_for_hosts, inflict_on_hosts, why_no_hosts
from benchmarks.soak.store_faults import StoreFault, draw_for_store, inflict_on_store
from runner import cli
from runner.launch.local.spawner import Spawner

EXPERIMENT = [
    *("model.hidden=[16]", "model.batch_norm=true", "model.dropout=0.2", "optimizer=adam"),
    *("batch.size=128", "batch.slices=4", f"trainer.max_steps={STEPS}", "trainer.log_every_n_steps=1"),
    *("trainer.checkpoint_every_n_steps=4", f"trainer.timeout={TIMEOUT}", "trainer.accelerator=cpu", "logger=none"),
]
HANG_SECONDS = 180
EXIT_SECONDS = 10
TRIES = 4
# One fault in so many goes to a whole host.
HOSTS_EVERY = 10

Reference = tuple[str, list[float]]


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
    if (fault.strategy, fault.victim) == ("elastic", "replica"):
        return {0}
    if fault.signal == signal.SIGTERM and fault.victim in ("replica", "server"):
        return {0, 128 + fault.signal}
    return {0} if fault.restarts else {0, 1}


def result_of(folder: Path) -> tuple[Reference, list[int]]:
    lines = records(folder)
    losses = [line.get("train/loss") for line in lines]
    return (summary(folder)["fingerprint"], losses), [line["step"] for line in lines]


def try_once(fault: Fault, folder: Path, reference: Reference) -> Trial:
    trial, began, log = Trial(fault), time.monotonic(), folder.with_suffix(".log")
    layout = [*LAYOUTS[fault.strategy][0], f"trainer.max_restarts={fault.restarts}"]
    arguments = [*EXPERIMENT, *layout, f"hydra.run.dir='{folder}'"]
    code = run_with_fault(arguments, trial, folder, log)
    if code not in allowed_codes(trial):
        trial.problems.append(f"it exited with {code}")
    if (fault.strategy, fault.victim) == ("elastic", "replica") and trial.step and "Restarting" in log.read_text():
        trial.problems.append("it went back to a checkpoint")
    if code:
        has_begun = (folder / "summary.json").exists()
        trial.recovery = "resume" if has_begun else "the same command"
        code = run_here([f"resume='{folder}'"] if has_begun else arguments, log, trial.problems)
    elif summary(folder).get("membership"):
        trial.recovery = "regrouping"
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
    _for_life.enter_context(Spawner.kept()).warm_up({})


def on_hosts(faults: Sequence[HostFault], root: Path) -> Outcome:
    if not faults:
        return Outcome([], [])
    return inflict_on_hosts(faults, root / "hosts", partial(run_here, log=root / "hosts.log", problems=[]))


def on_store(root: Path, reference: Reference, fault: StoreFault) -> StoreFault:
    """A fault that came too late gets another run, in which it comes earlier."""
    while not (inflict_on_store(fault, EXPERIMENT, reference, root).landing or fault.problems or fault.change == 1):
        fault.change //= 2
    here = psutil.Process()
    fault.problems += leftovers(here.pid, [here, *filter(is_zygote, here.children())])
    print(f"{fault}; {'FAILED: ' + '; '.join(fault.problems) if fault.problems else 'ok'}", flush=True)
    return fault


def soak(
    faults: Sequence[Fault], host_faults: Sequence[HostFault], store_faults: list[StoreFault], root: Path, jobs: int
) -> tuple[list[Trial], Outcome]:
    """Each of `store_faults` is replaced by one that says how it went."""
    trials = []
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), begin_job) as pool:
        reference = pool.submit(unbroken, root).result()
        print(f"The unbroken fingerprint is {reference[0]}.", flush=True)
        hosts_run = pool.submit(on_hosts, host_faults, root)
        for tries in pool.map(partial(inflict, root, reference), faults):
            for trial in tries:
                landing = f"while {trial.phase}" if trial.phase else "too late"
                result = "FAILED: " + "; ".join(trial.problems) if trial.problems else "ok"
                print(f"{trial.fault}, {landing}; needed {trial.recovery}; {trial.seconds:.0f} s; {result}", flush=True)
            trials += tries
        store_faults[:] = pool.map(partial(on_store, root, reference), store_faults)
        outcome = hosts_run.result()
    for fault in outcome.landed:
        print(f"{fault}; it left and came back")
    if outcome.problems:
        print(f"The run on hosts FAILED: {'; '.join(outcome.problems)}")
    return trials, outcome


def main(arguments: Sequence[str]) -> int:
    parser = ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--store-faults", type=int, default=100, help="further ones, to runs at a URL")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    options = parser.parse_args(arguments)
    if min(options.faults, options.store_faults) < 0 or min(options.faults + options.store_faults, options.jobs) < 1:
        parser.error("there must be a fault and a job at least")
    root = Path(tempfile.mkdtemp(prefix="lockstep-soak-"))
    numbers = range(options.faults)
    for_hosts = numbers[HOSTS_EVERY - 1 :: HOSTS_EVERY]
    if for_hosts and (reason := why_no_hosts(root / "probe")):
        print(f"No fault goes to a whole host, because {reason}. That needs root.")
        for_hosts = range(0)
    local = [draw(options.seed, number) for number in numbers if number not in for_hosts]
    at_urls = [draw_for_store(options.seed, len(numbers) + number) for number in range(options.store_faults)]
    trials, hosts_run = soak(local, draw_for_hosts(options.seed, for_hosts), at_urls, root, options.jobs)
    landed, failed = [trial for trial in trials if trial.phase], [trial for trial in trials if trial.problems]
    counts = {
        "Signal": Counter(trial.fault.signal.name for trial in landed),
        "Victim": Counter(trial.fault.victim for trial in landed),
        "Strategy": Counter(trial.fault.strategy for trial in landed),
        "Phase": Counter(str(trial.phase) for trial in landed),
        "Needed": Counter(trial.recovery for trial in landed),
        "On hosts": Counter(fault.kind for fault in hosts_run.landed),
        "At a URL": Counter(f"{fault.first} {fault.kind}" for fault in at_urls if fault.landing),
    }
    print()
    show_heading("By", "Faults that landed")
    for name, counter in counts.items():
        if counter:
            show_row([name, ", ".join(f"{key} {count}" for key, count in counter.most_common())])
    total = len(landed) + len(hosts_run.landed) + sum(bool(fault.landing) for fault in at_urls)
    runs, wanted = len(trials) + bool(for_hosts) + len(at_urls), options.faults + options.store_faults
    failures = len(failed) + bool(hosts_run.problems) + sum(bool(fault.problems) for fault in at_urls)
    print(f"\n{total} of {wanted} faults landed, in {runs} runs, of which {failures} failed.")
    if failures:
        print(f"The runs and their output are kept in {root}.")
    else:
        shutil.rmtree(root)
    met = not failures and total == wanted
    return verdict(met, "every fault lands, and every run reaches the unbroken result with no hang and no process left")
