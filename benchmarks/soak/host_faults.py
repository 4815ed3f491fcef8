"""The soak's faults to whole hosts. One elastic run on four network namespaces meets them all, one after another."""

import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import records, summary
from tests.support.runs import Command, wait_until
from tests.support.stand_ins.elastic import FAULTS, ElasticRun
from tests.support.stand_ins.hosts import UnavailableError, hosts
from tests.support.user_code.braked import Braked

HOSTS = 4
TIMEOUT = 10
# Until the last fault is over, a step takes half a second or more.
STEPS_PER_FAULT = 80


class HostFault(NamedTuple):
    number: int
    kind: str
    host: int
    delay: float
    """In seconds, from the end of a step."""

    def __str__(self) -> str:
        return f"{self.number}: {HOSTS} hosts, {self.kind}" + ("" if self.kind == FAULTS[0] else f" host {self.host}")


class Outcome(NamedTuple):
    landed: list[HostFault]
    problems: list[str]


def draw_for_hosts(seed: int, numbers: Sequence[int]) -> list[HostFault]:
    """The kinds take turns, so that a few faults cover them all."""
    chance = random.Random(f"{seed} hosts")
    return [
        HostFault(number, FAULTS[turn % len(FAULTS)], chance.randrange(1, HOSTS), chance.random())
        for turn, number in enumerate(numbers)
    ]


def why_no_hosts(root: Path) -> str | None:
    try:
        with hosts(root, 1):
            return None
    except UnavailableError as error:
        return str(error)


def inflict_on_hosts(faults: Sequence[HostFault], root: Path, train: Callable[[Sequence[str]], int]) -> Outcome:
    """`train` runs the unbroken experiment on one device."""
    steps, brake, outcome = STEPS_PER_FAULT * (len(faults) + 1), root / "brake", Outcome([], [])
    experiment = [
        *(f"model._target_={Braked.__module__}.Braked", "optimizer=adam", "batch.size=32", "batch.slices=4"),
        *(f"trainer.max_steps={steps}", "trainer.log_every_n_steps=1", "trainer.checkpoint_every_n_steps=4"),
        *("trainer.accelerator=cpu", "logger=none"),
    ]
    layout = ["strategy=ddp", "strategy.min_replicas=2", f"trainer.timeout={TIMEOUT}", "hydra.run.dir=run"]
    layout.append(f"trainer.max_restarts={sum(fault.kind == FAULTS[0] for fault in faults)}")  # For replica 0's return.
    brake.mkdir(parents=True)
    with hosts(root / "net", HOSTS) as made:

        def launch(index: int, env: dict[str, str]) -> Command:
            task: Command = made[index].launch(*experiment, *layout, env={**env, "BRAKE": str(brake), "TASK": "any"})
            return task

        run = ElasticRun(launch, [f"{host.name}:2222" for host in made], made)
        try:
            run.start(*range(HOSTS))
            run.wait_for_replicas(HOSTS)
            for fault in faults:
                time.sleep(fault.delay)
                run.leave_and_return(fault.kind, fault.host)
                outcome.landed.append(fault)
            brake.rename(root / "released")
            ended, *_ = (task.wait(0) for task in run.tasks.values())
            wait_until(lambda: not any(host.work() for host in made), 10)
        except Exception as error:  # The helpers assert, and their waits run out.
            return Outcome(outcome.landed, [f"{type(error).__name__}: {error}"])
    if "Restarting" in ended.output:
        outcome.problems.append("it went back to a checkpoint")
    if train([*experiment, f"hydra.run.dir='{root / 'unbroken'}'"]):
        outcome.problems.append("the unbroken run failed")
    elif _result(ended.folder) != _result(root / "unbroken"):
        outcome.problems.append("its steps, its losses or its fingerprint are not the unbroken run's")
    return outcome


def _result(folder: Path) -> tuple[str, list[tuple[int, float]]]:
    return summary(folder)["fingerprint"], [(line["step"], line["train/loss"]) for line in records(folder)]
