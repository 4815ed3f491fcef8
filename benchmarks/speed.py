"""Us, stock Lightning and a bare DDP loop in turn, on the same models, rows, batches and cores."""

import argparse
import os
import pydoc_data.topics
import sys
import tempfile
import time
from collections.abc import Callable, Generator
from contextlib import closing
from itertools import islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.common import REPOSITORY, WARM_UP_STEPS, Runs, records, runs, show_heading, show_row, verdict
from benchmarks.peers.programs import Peer, Program

DATA = Path(os.environ.get("LOCKSTEP_TEST_DATA", REPOSITORY.parent / "shared" / "data"))
SWEEP_JOBS = 8
OURS = [sys.executable, "-m", "runner", "logger=none"]
EXACT = ["strategy=ddp", "trainer.nodes=2"]
FAST = [*EXACT, "parity=fast", "trainer.threads=1"]
LAYOUTS = {
    "fast": FAST,
    "fast, 8 slices": [*FAST, "batch.slices=8"],
    "exact": [*EXACT, "batch.slices=8"],  # The CNN has BatchNorm, and would take 2.
    "server": ["strategy=parameter_server", "trainer.nodes=2", "batch.slices=8"],
}
# A machine's speed drifts within seconds, so those that are compared take their turns side by side.
TURNS = {
    "MLP": ["fast", "Lightning"],
    "CNN": ["bare", "fast", "fast, 8 slices", "exact", "Lightning", "server"],
    "GPT": ["bare", "fast", "fast, 8 slices", "exact", "Lightning"],
    "Wide GPT": ["bare", "fast", "exact", "Lightning"],
}

Round = dict[str, float]
Rounds = Generator[Round, None, None]
"""Endless: each is measured when it is asked for."""


class Target(NamedTuple):
    measure: str
    ours: str
    peer: str
    largest_ratio: float


TARGETS = [
    Target("Launch to first step, 3 nodes, against Lightning", "launch ours", "launch Lightning", 0.6),
    Target("A script to its first step, 3 nodes, against Lightning", "script ours", "script Lightning", 1.0),
    Target("Sweep of 8 short jobs, against Lightning", "sweep ours", "sweep Lightning", 0.3),
    Target("MLP step, `fast`, against Lightning", "MLP fast", "MLP Lightning", 0.7),
    Target("CNN step, `fast`, against bare DDP", "CNN fast", "CNN bare", 1.1),
    Target("GPT step, `fast`, against bare DDP", "GPT fast", "GPT bare", 1.1),
    Target("Wide GPT step, `fast`, against bare DDP", "Wide GPT fast", "Wide GPT bare", 1.1),
    Target("CNN step, `exact` against `fast`, 8 slices", "CNN exact", "CNN fast, 8 slices", 1.1),
    Target("GPT step, `exact` against `fast`, 8 slices", "GPT exact", "GPT fast, 8 slices", 1.1),
    Target("CNN step, `exact`, against Lightning", "CNN exact", "CNN Lightning", 1.25),
    Target("GPT step, `exact`, against Lightning", "GPT exact", "GPT Lightning", 1.25),
    Target("Wide GPT step, `exact`, against Lightning", "Wide GPT exact", "Wide GPT Lightning", 1.25),
    Target("CNN step, parameter server against our DDP", "CNN server", "CNN exact", 1.25),
    Target("Peak memory (PSS), GPT, against Lightning", "memory ours", "memory Lightning", 1.15),
    Target("A config error, against importing Lightning", "error ours", "import Lightning", 0.25),
    Target("`--help`, against importing Lightning", "help ours", "import Lightning", 0.25),
]


def workloads() -> dict[str, list[str]]:
    mnist = ["data=mnist", f"data.root='{DATA / 'mnist'}'"] if (DATA / "mnist").exists() else ["data=mnist"]
    # A step's time does not depend on what the text says, so any long one will do.
    text = next(path for path in (DATA / "text/tinyshakespeare.txt", Path(pydoc_data.topics.__file__)) if path.exists())
    gpt = ["data=text", f"data.path='{text}'", "model=gpt"]
    return {
        "MLP": [*mnist, "trainer.max_steps=420"],
        "CNN": [*mnist, "model=cnn", "trainer.max_steps=120"],
        "GPT": [*gpt, "trainer.max_steps=60"],
        "Wide GPT": [*gpt, "model.width=128", "trainer.max_steps=40"],
    }


def steps(folder: Path) -> Rounds:
    jobs = workloads()
    with (
        runs() as train,
        Peer("Lightning", list(jobs.values()), 2, folder) as lightning,
        Peer("bare", list(jobs.values()), 2, folder) as bare,
    ):
        peers = {"Lightning": lightning, "bare": bare}
        for peer in peers.values():  # So that neither is still starting during another's turn.
            peer.step_seconds(0)
        while True:
            figures = {}
            for job, (name, workload) in enumerate(jobs.items()):
                for who in TURNS[name]:
                    figures[f"{name} {who}"] = (
                        peers[who].step_seconds(job) if who in peers else _step_seconds(train, workload + LAYOUTS[who])
                    )
            yield figures


def _step_seconds(train: Runs, overrides: list[str]) -> float:
    folder = train(*overrides, "trainer.accelerator=auto", "debug.eval_slices=1")
    times = {record["step"]: record["seconds"] for record in records(folder)}
    last = sorted(times)[-2]  # The last line of all has a validation in its time.
    return (times[last] - times[WARM_UP_STEPS]) / (last - WARM_UP_STEPS)


def launch(folder: Path) -> Rounds:
    job = ["trainer.max_steps=2", "trainer.log_every_n_steps=1"]
    while True:
        run, began = Path(tempfile.mkdtemp(dir=folder)), time.time()
        with Program([*OURS, *job, "strategy=ddp", "trainer.nodes=3", f"hydra.run.dir='{run}'"], folder) as ours:
            ours.until((run / "metrics.jsonl").exists, every=0.01)
            seconds = time.time() - began
            ours.wait()
        with Peer("Lightning", [job], 3, folder) as peer:
            peer.start(0)
            peer.wait(every=0.1)
        yield {"launch ours": seconds, "launch Lightning": peer.reported("first_step_at")[0] - peer.began}


def script(folder: Path) -> Rounds:
    def seconds(*launcher: str) -> float:
        began, mark = time.time(), folder / "first-step"
        _seconds([*launcher, str(REPOSITORY / "benchmarks/peers/script.py"), str(mark)], folder)
        return float(mark.read_text()) - began

    while True:
        ours = seconds(*OURS, "strategy=ddp", "trainer.nodes=3", "--")
        yield {"script ours": ours, "script Lightning": seconds(sys.executable)}


def sweep(folder: Path) -> Rounds:
    job = ["trainer.max_steps=20"]
    theirs = 0.0  # Measured once, since it is eight launches already.
    for seed in range(SWEEP_JOBS):
        with Peer("Lightning", [[*job, f"seed={seed}"]], 2, folder) as peer:
            peer.start(0)
            peer.wait()
            theirs += time.time() - peer.began
    while True:
        ours = _seconds([*OURS, "-m", *job, *EXACT, f"seed=range({SWEEP_JOBS})"], folder)
        yield {"sweep ours": ours, "sweep Lightning": theirs}


def memory(folder: Path) -> Rounds:
    job = [*workloads()["GPT"], "trainer.max_steps=30"]
    while True:
        with Program([*OURS, *job, *EXACT], folder) as program:
            ours = _peak_memory(program)
        with Peer("Lightning", [job], 2, folder) as peer:
            peer.start(0)
            theirs = _peak_memory(peer)
        yield {"memory ours": ours, "memory Lightning": theirs}


def _peak_memory(program: Program) -> int:
    samples: list[int] = []
    program.wait(look=lambda: samples.append(program.memory()), every=0.1)
    return max(samples)


def errors(folder: Path) -> Rounds:
    while True:
        yield {
            "error ours": _seconds([*OURS, "optimizer.lrr=1"], folder, code=2),
            "help ours": _seconds([*OURS, "--help"], folder),
            "import Lightning": _seconds([sys.executable, "-c", "import pytorch_lightning"], folder),
        }


def _seconds(command: list[str], folder: Path, code: int = 0) -> float:
    began = time.perf_counter()
    with Program(command, folder) as program:
        program.wait(code)
        return time.perf_counter() - began


# Each part with its rounds. Step times vary the most.
PARTS: dict[str, tuple[Callable[[Path], Rounds], int]] = {
    "launch": (launch, 3),
    "script": (script, 3),
    "sweep": (sweep, 3),
    "steps": (steps, 9),
    "memory": (memory, 3),
    "errors": (errors, 3),
}


def _shown(name: str, value: float) -> str:
    if name.startswith("memory"):
        return f"{value / 2**20:,.0f} MiB"
    return f"{value * 1000:.1f} ms" if value < 0.2 else f"{value:.2f} s"


def _show(target: Target, rounds: list[Round]) -> bool:
    """Returns whether the target is met."""
    ratios = [one[target.ours] / one[target.peer] for one in rounds]
    met = median(ratios) <= target.largest_ratio
    medians = (_shown(name, median(one[name] for one in rounds)) for name in (target.ours, target.peer))
    figures = f"{median(ratios):.2f}", f"{min(ratios):.2f}–{max(ratios):.2f}", f"{target.largest_ratio:.2f}"
    show_row([target.measure, *medians, *figures, "met" if met else "missed"])
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, help="for every part, in place of its own number")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # For the peers.
    show_heading("Measure", "Ours", "Peer", "Ratio", "Spread", "Target", "")
    results = []
    for name in options.only:
        part, count = PARTS[name]
        with tempfile.TemporaryDirectory() as folder, closing(part(Path(folder))) as measured:
            rounds = list(islice(measured, options.rounds or count))
        results += [_show(target, rounds) for target in TARGETS if target.ours in rounds[0]]
    return verdict(all(results), "the targets, taken together")


if __name__ == "__main__":
    sys.exit(main())
