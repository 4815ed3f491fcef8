"""Step time and bytes sent per replica, with each replica on a host of its own behind a 1 Gbit/s link.

The hosts are network namespaces, so this needs Linux and root.
Run it from the repository's root: python -m benchmarks.links
"""

import argparse
import math
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import show_heading, show_row, summary, verdict
from runner import cli, tree
from runner.launch.local.spawner import Spawner
from runner.plan import even_ranges
from runner.plugins.strategies.ddp.reduction.routes import busiest, lightest_routes
from tests.support.runs import records, wait_until
from tests.support.stand_ins.hosts import Host, UnavailableError, hosts

BITS_PER_SECOND = 10**9
FIRST_PORT = 23456
PARITIES = ("exact", "fast")
# The counters are read at these steps, clear of the start's and the end's own messages.
FIRST, LAST, STEPS = 5, 45, 50
# Packet headers, the step's message, and counters that are read a little after their step's end.
MAX_OVER_FORMULA = 1.05
MAX_OVER_FAST = 1.15
EXPERIMENT = [
    *("data._target_=benchmarks.growth.synthetic", f"+data.rows={64 * STEPS}", "batch.size=64"),
    *("model=mlp", "model.hidden=[1024,1024]", "logger=none", "trainer.accelerator=cpu"),
    *("trainer.threads=1", f"trainer.max_steps={STEPS}", "trainer.log_every_n_steps=1"),
]


class Job(NamedTuple):
    replicas: int
    parity: str
    strategy: str

    @property
    def folder(self) -> str:
        return f"{self.replicas}-{self.parity}"


@dataclass(frozen=True)
class Step:
    seconds: float
    sent: list[float]
    """Bytes, by replica."""
    gradient: int


def serve(rank: int, jobs: Sequence[Job], slices: int) -> int:
    """One host's part in every job, from one import of torch."""
    with Spawner.kept():
        for port, job in enumerate(jobs, FIRST_PORT):
            if rank < job.replicas:
                os.environ.update(
                    MASTER_ADDR="host0", MASTER_PORT=str(port), WORLD_SIZE=str(job.replicas), RANK=str(rank)
                )
                settings = [f"parity={job.parity}", f"batch.slices={slices}", f"hydra.run.dir={job.folder}"]
                if code := cli.main([*EXPERIMENT, f"strategy={job.strategy}", *settings]):
                    return code
    return 0


def watch(job: Job, made: Sequence[Host], check: Callable[[], None]) -> Step:
    folder = made[0].folder / job.folder

    def counters(step: int) -> tuple[int, list[int]]:
        """Once `step` is logged: the latest logged step, and the bytes that each host has sent."""

        def reached() -> int:
            check()
            latest = max((record["step"] for record in records(folder)), default=0)
            return latest if latest >= step else 0

        return wait_until(reached), [host.traffic()[1] for host in made[: job.replicas]]

    (first, before), (last, after) = counters(FIRST), counters(LAST)
    if last == STEPS:
        raise SystemExit("The counters were read after the last step. Run this on a quieter machine.")
    times = [record["seconds"] for record in records(folder) if first <= record["step"] <= last]
    return Step(
        statistics.median(later - earlier for earlier, later in pairwise(times)),
        [(end - start) / (last - first) for start, end in zip(before, after, strict=True)],
        4 * summary(folder)["parameters"],
    )


def measure(jobs: Sequence[Job]) -> dict[Job, Step]:
    count = max(job.replicas for job in jobs)
    with tempfile.TemporaryDirectory(prefix="lockstep-benchmark-") as root, hosts(Path(root), count) as made:
        tasks = {}
        for rank, host in enumerate(made):
            host.shape(f"{BITS_PER_SECOND}bit")
            command = [sys.executable, "-m", "benchmarks.links", *sys.argv[1:], f"--serve={rank}"]
            log = Path(root, f"{host.name}.log")
            with log.open("w") as file:
                tasks[log] = host.start(command, stdout=file, stderr=file)

        def check() -> None:
            for log, task in tasks.items():
                if task.poll():
                    raise SystemExit(f"{log.stem} exited with {task.returncode}:\n{log.read_text()}")

        steps = {job: watch(job, made, check) for job in jobs}
        wait_until(lambda: all(task.poll() is not None for task in tasks.values()))
        check()
        return steps


def gradients_sent(job: Job, slices: int) -> float:
    """By the busiest replica in a step, as docs/design/traffic.md has it."""
    if job.strategy == "fsdp":  # Each of the MLP's layers is a unit.
        rounds = slices / job.replicas
        scattered = rounds if job.parity == "exact" else 2 * math.ceil(rounds)
        return (job.replicas - 1) / job.replicas * (2 * rounds + scattered) + 1 / job.replicas
    spans = tuple(tuple(tree.subtrees(held, slices)) for held in even_ranges(slices, job.replicas))
    is_like_a_ring = job.parity == "fast" or all(len(held) == 1 for held in spans)
    return 2 * (job.replicas - 1) / job.replicas if is_like_a_ring else busiest(lightest_routes(spans))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, nargs="+", default=[2, 3, 4, 8])
    parser.add_argument("--slices", type=int, default=8)
    parser.add_argument("--strategy", choices=["ddp", "fsdp"], default="ddp")
    parser.add_argument("--serve", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not all(2 <= replicas <= options.slices for replicas in options.replicas):
        parser.error(f"--replicas must each be from 2 to --slices, which is {options.slices}")
    # The largest first, so that no host starts up or waits while another job is timed.
    sizes = sorted(set(options.replicas), reverse=True)
    jobs = [Job(replicas, parity, options.strategy) for replicas in sizes for parity in PARITIES]
    if options.serve is not None:
        return serve(options.serve, jobs, options.slices)
    try:
        steps = measure(jobs)
    except UnavailableError as error:
        print(f"Nothing was measured, since this machine cannot make hosts: {error}", file=sys.stderr)
        return 2
    show_heading(
        *("Replicas", "Parity", "Step (ms)", "Step / fast's", "Formula's time on the link (ms)"),
        *("Sent, mean (MB)", "Sent, most (MB)", "Formula (MB)", "Ring (MB)"),
    )
    over_fast, over_formula = [], []
    for job, step in sorted(steps.items()):
        fast = job._replace(parity="fast")
        in_a_ring = fast._replace(strategy="ddp")
        formula, ring = (gradients_sent(one, options.slices) * step.gradient for one in (job, in_a_ring))
        over_fast.append(step.seconds / steps[fast].seconds)
        over_formula.append(max(step.sent) / formula)
        times = (f"{1000 * step.seconds:.0f}", f"{over_fast[-1]:.2f}", f"{8000 * formula / BITS_PER_SECOND:.0f}")
        sizes = (f"{size / 1e6:.2f}" for size in (statistics.mean(step.sent), max(step.sent), formula, ring))
        show_row([job.replicas, job.parity, *times, *sizes])
    return verdict(
        max(over_fast) <= MAX_OVER_FAST and max(over_formula) <= MAX_OVER_FORMULA,
        f"a step takes at most {max(over_fast):.2f}× that of parity=fast, of {MAX_OVER_FAST}× allowed, and a replica "
        f"sends at most {max(over_formula):.2f}× the formula's bytes, of {MAX_OVER_FORMULA}× allowed",
    )


if __name__ == "__main__":
    sys.exit(main())
