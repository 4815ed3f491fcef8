"""The soak's faults for a run at a URL: its machine vanishes with its disk, or the store fails for a while."""

import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from pathlib import Path

from benchmarks.soak.faults import STEPS, listed
from benchmarks.storage.bucket import NAME, Bucket, serving
from runner import cli
from runner.config.places import working_path
from runner.launch.local.spawner import Spawner

PAUSE = 0.1
SETTINGS = ["trainer.timeout=120", f"+callbacks.pause={{_target_: benchmarks.peers.pause.Pause, seconds: {PAUSE}}}"]
LAYOUTS = {
    "ddp": ["strategy=ddp", "trainer.nodes=2"],
    "fsdp": ["strategy=fsdp", "trainer.nodes=2"],
    "single": ["strategy=single"],
}
KINDS = ("killed in an upload", "killed after an upload", "killed in an upload", "killed after an upload", "outage")
# A run makes at least so many changes to its store.
CHANGES = {"ddp": 24, "fsdp": 36}
LONGEST_OUTAGE = 20
HANG_SECONDS = 300


@dataclass
class StoreFault:
    number: int
    kind: str
    first: str
    second: str
    change: int
    """The upload or deletion at which it begins."""
    delay: float
    """From 0 to 1: how much later the kill comes, or how long the outage is."""
    landing: str | None = None
    problems: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.number}: {self.first} at a URL, {self.kind}, at {self.landing}"


def draw_for_store(seed: int, number: int) -> StoreFault:
    chance = random.Random(f"{seed} {number}")
    first = chance.choice(list(CHANGES))
    second = chance.choice([name for name in LAYOUTS if name != first])
    return StoreFault(number, chance.choice(KINDS), first, second, chance.randint(1, CHANGES[first]), chance.random())


def start(arguments: Sequence[str], log: Path) -> BaseProcess:
    """A supervisor that can be killed. It is forked, so that its replicas come from this process's warm zygote."""

    def supervise() -> None:
        sys.stdout = sys.stderr = log.open("a", buffering=1)
        with Spawner.kept() as spawner:
            vars(spawner)["warm_up"] = lambda _: None
            sys.exit(cli.main(arguments))

    process = multiprocessing.get_context("fork").Process(target=supervise)
    process.start()
    return process


def inflict_on_store(fault: StoreFault, experiment: Sequence[str], reference: object, root: Path) -> StoreFault:
    disk, log, name = root / f"disk-{fault.number}", root / f"store-{fault.number}.log", f"run-{fault.number}"
    arguments = [*experiment, *SETTINGS, f"hydra.run.dir=s3://{NAME}/{name}"]

    def status(process: BaseProcess) -> int | None:
        process.join(HANG_SECONDS)
        code = process.exitcode
        process.kill()
        return code

    with serving() as bucket:
        os.environ.update(bucket.environment, LOCKSTEP_CACHE=str(disk))
        first = start([*arguments, *LAYOUTS[fault.first]], log)
        _strike(fault, bucket, first, working_path(f"s3://{NAME}/{name}", ""))
        code = status(first)
        if code == -signal.SIGKILL and fault.kind != "outage":
            shutil.rmtree(disk, ignore_errors=True)
            os.environ["LOCKSTEP_CACHE"] = str(disk := disk.with_suffix(".new"))
            stored = bucket.objects(name)
            is_over = json.loads(stored.get("summary.json", "{}")).get("status") == "finished"
            code = status(
                start([f"resume=s3://{NAME}/{name}"] if is_over else [*arguments, *LAYOUTS[fault.second]], log)
            )
            steps = [int(key[-14:-5]) for key in stored if key.startswith("checkpoints/step-")]
            if steps and not is_over and f"Resuming from step {max(steps)}." not in log.read_text():
                fault.problems.append(f"it did not go on from step {max(steps)}")
        elif fault.kind != "outage":
            fault.landing = None
        fault.problems += bucket.faults + (
            [f"it ended with {code}"] if code != 0 else _differences(bucket, name, reference)
        )
    if not fault.problems:
        shutil.rmtree(disk)
    return fault


def _strike(fault: StoreFault, bucket: Bucket, supervisor: BaseProcess, folder: Path) -> None:
    changes, began = 0, 0.0

    def kill() -> None:
        pids = [one["pid"] for one in listed(folder)]
        supervisor.kill()
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def refuses(method: str, key: str) -> bool:
        nonlocal changes, began
        if not began and method in ("PUT", "DELETE") and not key.endswith(".writer"):
            changes += 1
            if changes == fault.change:
                began, fault.landing = time.monotonic(), f"{method} {key.partition('/')[2]}"
                if fault.kind == "killed in an upload":
                    kill()
                    return True
        return fault.kind == "outage" and bool(began) and time.monotonic() < began + LONGEST_OUTAGE * fault.delay

    bucket.refuses, deadline = refuses, time.monotonic() + HANG_SECONDS
    while not began and supervisor.is_alive() and time.monotonic() < deadline:
        time.sleep(0.01)
    if fault.kind == "killed after an upload":
        supervisor.join(4 * PAUSE * fault.delay)
        if supervisor.is_alive():
            kill()


def _differences(bucket: Bucket, name: str, reference: object) -> list[str]:
    objects = bucket.objects(name)
    summary, lines = json.loads(objects["summary.json"]), list(map(json.loads, objects["metrics.jsonl"].splitlines()))
    found = []
    if (summary["fingerprint"], [line.get("train/loss") for line in lines]) != reference:
        found.append(f"its losses or its fingerprint {summary['fingerprint']} are not the unbroken run's")
    if (steps := [line["step"] for line in lines]) != list(range(1, STEPS + 1)):
        found.append(f"metrics.jsonl has the steps {steps}")
    return found
