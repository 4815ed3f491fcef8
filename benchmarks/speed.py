"""Us, stock Lightning and a bare DDP loop in turn, on the same models, rows, batches and cores."""

import argparse
import json
import os
import pydoc_data.topics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks.common import REPOSITORY, Runs, runs, show_heading, show_row, verdict
from runner.config.compose import Composer
from runner.launch.network import listen

DATA = Path(os.environ.get("LOCKSTEP_TEST_DATA", REPOSITORY.parent / "shared" / "data"))
DEADLINE = 900
WARM_UP_STEPS = 10  # As in the peers.
SWEEP_JOBS = 8
OURS = [sys.executable, "-m", "runner", "logger=none"]
FAST, EXACT = (
    ["strategy=ddp", "trainer.nodes=2", "parity=fast", "trainer.threads=1"],
    ["strategy=ddp", "trainer.nodes=2"],
)
LAYOUTS = {
    "fast": FAST,
    "fast, 8 slices": [*FAST, "batch.slices=8"],
    "exact": EXACT,
    "server": ["strategy=parameter_server", "trainer.nodes=2"],
}
# (measure, our figure, the peer's, the largest ratio)
TARGETS = [
    ("Launch to first step, 3 nodes, against Lightning", "launch ours", "launch Lightning", 0.6),
    ("Sweep of 8 short jobs, against Lightning", "sweep ours", "sweep Lightning", 0.3),
    ("MLP step, `fast`, against Lightning", "MLP fast", "MLP Lightning", 0.7),
    *((f"{name} step, `fast`, against bare DDP", f"{name} fast", f"{name} bare", 1.1) for name in ("CNN", "GPT")),
    *(
        (f"{name} step, `exact` against `fast`, 8 slices", f"{name} exact", f"{name} fast, 8 slices", 1.1)
        for name in ("CNN", "GPT")
    ),
    *(
        (f"{name} step, `exact`, against Lightning", f"{name} exact", f"{name} Lightning", 1.25)
        for name in ("CNN", "GPT")
    ),
    ("CNN step, parameter server against our DDP", "CNN server", "CNN exact", 1.25),
    ("Peak memory (PSS), GPT, against Lightning", "memory ours", "memory Lightning", 1.15),
    ("A config error, against importing Lightning", "error ours", "import Lightning", 0.25),
    ("`--help`, against importing Lightning", "help ours", "import Lightning", 0.25),
]


def workloads() -> dict[str, list[str]]:
    """A step's time does not depend on what the text says, so any long one will do."""
    mnist = ["data=mnist", *[f"data.root='{DATA / 'mnist'}'"] * (DATA / "mnist").exists()]
    text = next(path for path in (DATA / "text/tinyshakespeare.txt", Path(pydoc_data.topics.__file__)) if path.exists())
    return {
        "MLP": [*mnist, "trainer.max_steps=800"],
        "CNN": [*mnist, "model=cnn", "trainer.max_steps=200"],
        "GPT": ["data=text", f"data.path='{text}'", "model=gpt", "trainer.max_steps=60"],
    }


class Bench:
    def __init__(self, folder: Path, train: Runs) -> None:
        self.folder, self.train = folder, train
        self.figures: dict[str, list[float]] = defaultdict(list)

    def steps(self) -> None:
        for name, workload in workloads().items():
            for layout, overrides in LAYOUTS.items():
                if any(f"{name} {layout}" in target for target in TARGETS):
                    folder = self.train(*workload, *overrides, "trainer.accelerator=auto", "debug.eval_slices=1")
                    times = {line["step"]: line["seconds"] for line in _lines((folder / "metrics.jsonl").read_text())}
                    last = max(times) - WARM_UP_STEPS  # The last line of all has a validation in its time.
                    self.figures[f"{name} {layout}"].append(
                        (times[last] - times[WARM_UP_STEPS]) / (last - WARM_UP_STEPS)
                    )
        for peer, command in (("Lightning", self._lightning(workloads(), 2)), ("bare", self._bare(workloads()))):
            for line in _lines(self._call(command)):
                for name in line.keys() & workloads().keys():
                    self.figures[f"{name} {peer}"].append(line[name])

    def launch(self) -> None:
        short = ["trainer.max_steps=2", "trainer.log_every_n_steps=1"]
        with tempfile.TemporaryDirectory() as folder:
            began, seen = time.time(), []

            def look(_: psutil.Process) -> None:
                seen.extend([time.time()] * Path(folder, "metrics.jsonl").exists())

            self._call([*OURS, *short, "strategy=ddp", "trainer.nodes=3", f"hydra.run.dir='{folder}'"], look, 0.01)
        self.figures["launch ours"].append(seen[0] - began)
        command, began = self._lightning({"default": short}, 3), time.time()
        self.figures["launch Lightning"].append(_lines(self._call(command))[0]["first_step_at"] - began)

    def sweep(self) -> None:
        short = ["trainer.max_steps=20"]
        self._time("sweep ours", [*OURS, "-m", *short, *EXACT, f"seed=range({SWEEP_JOBS})"])
        if "sweep Lightning" not in self.figures:  # Once, since it is eight launches already.
            jobs = [self._lightning({"job": [*short, f"seed={seed}"]}, 2) for seed in range(SWEEP_JOBS)]
            self._time("sweep Lightning", *jobs)

    def memory(self) -> None:
        gpt = [*workloads()["GPT"], "trainer.max_steps=30"]
        for name, command in (("ours", [*OURS, *gpt, *EXACT]), ("Lightning", self._lightning({"GPT": gpt}, 2))):
            samples: list[int] = []
            self._call(command, lambda process, samples=samples: samples.append(_pss(process)), 0.1)  # type: ignore[misc]
            self.figures[f"memory {name}"].append(max(samples))

    def errors(self) -> None:
        self._time("error ours", [*OURS, "optimizer.lrr=1"], code=2)
        self._time("help ours", [*OURS, "--help"])
        self._time("import Lightning", [sys.executable, "-c", "import pytorch_lightning"])

    def _lightning(self, jobs: dict[str, list[str]], replicas: int) -> list[str]:
        script = REPOSITORY / "benchmarks/peers/stock_lightning.py"
        return [sys.executable, str(script), f"+file='{self._configs(jobs)}'", f"+replicas={replicas}"]

    def _bare(self, jobs: dict[str, list[str]]) -> list[str]:
        with listen("127.0.0.1", 0) as free:
            meeting = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}", "--nproc-per-node=2"]
        return [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *meeting,
            "-m",
            "benchmarks.peers.bare_ddp",
            self._configs(jobs),
        ]

    def _configs(self, jobs: dict[str, list[str]]) -> str:
        composer = Composer()
        with tempfile.NamedTemporaryFile("w", dir=self.folder, suffix=".json", delete=False) as file:
            json.dump(
                {name: composer.job(composer.compose(overrides)).config for name, overrides in jobs.items()}, file
            )
        return file.name

    def _time(self, name: str, *commands: Sequence[str], code: int = 0) -> None:
        began = time.perf_counter()
        for command in commands:
            self._call(command, code=code)
        self.figures[name].append(time.perf_counter() - began)

    def _call(
        self,
        command: Sequence[str],
        look: Callable[[psutil.Process], None] | None = None,
        every: float = DEADLINE,
        code: int = 0,
    ) -> str:
        """The command's output. `look` is called at intervals while it runs."""
        pipe, deadline = subprocess.PIPE, time.monotonic() + DEADLINE
        with subprocess.Popen(command, cwd=self.folder, stdout=pipe, stderr=pipe, text=True) as process:
            while time.monotonic() < deadline:
                with suppress(subprocess.TimeoutExpired):
                    output, errors = process.communicate(timeout=every)
                    if process.returncode != code:
                        raise SystemExit(f"{' '.join(command)} exited with {process.returncode}:\n{output}{errors}")
                    return output
                if look:
                    look(psutil.Process(process.pid))
            process.kill()
        raise SystemExit(f"{' '.join(command)} did not end within {DEADLINE} s.")


def _lines(text: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


def _pss(process: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for one in (process, *process.children(recursive=True)):
            total += one.memory_full_info().pss
    return total


def _shown(name: str, value: float) -> str:
    if name.startswith("memory"):
        return f"{value / 2**20:,.0f} MiB"
    return f"{value * 1000:.2f} ms" if value < 0.2 else f"{value:.2f} s"


def _show(figures: dict[str, list[float]]) -> bool:
    """The rows that these figures fill. Returns whether all meet their targets."""
    met = True
    for measure, ours, theirs, target in TARGETS:
        if ours in figures:
            ratios = [value / figures[theirs][turn % len(figures[theirs])] for turn, value in enumerate(figures[ours])]
            met &= (good := median(ratios) <= target)
            medians = (_shown(name, median(figures[name])) for name in (ours, theirs))
            spread = f"{min(ratios):.2f}–{max(ratios):.2f}"
            show_row([measure, *medians, f"{median(ratios):.2f}", spread, f"{target:.2f}", "met" if good else "missed"])
    return met


def main() -> int:
    parts = ("steps", "launch", "sweep", "memory", "errors")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # For the peers.
    show_heading("Measure", "Ours", "Peer", "Ratio", "Spread", "Target", "")
    met = True
    for part in options.only:
        # A zygote of our own would share pages with the measured processes, so each part has a new scope.
        with tempfile.TemporaryDirectory() as folder, runs() as train:
            bench = Bench(Path(folder), train)
            for _ in range(options.rounds):
                getattr(bench, part)()
        met &= _show(bench.figures)
    return verdict(met, "the targets, taken together")


if __name__ == "__main__":
    sys.exit(main())
