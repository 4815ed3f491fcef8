"""Us against stock Lightning on one GPU, on the same models, batches and settings, with rows that start on the host.

Run it from the repository's root: python -m benchmarks.gpu.timing
"""

import argparse
import json
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

from benchmarks.common import Runs, records, resolved, runs, show_heading, show_row, summary, verdict
from benchmarks.gpu.jobs import JOBS, PARTS, Job, TextJob, short, tiny
from benchmarks.peers.programs import OneDevicePeer
from runner.contracts import Config

VALIDATE_EVERY = 5
WARM_UP_PASSES = 2
# What the bare loop does not compute. A language model's perplexity stays, since it follows from the loss.
OTHER_METRICS = ("f1", "auroc", "confusion_matrix")
SHOWN_ERROR_LINES = 30
HEADING = ("Measure", "Ours", "Peer", "Ratio", "Target", "")

Figure = dict[str, Any]
"""One side's `value`, the `parts` that it was made from, and whatever else helps to explain it."""


class Target(NamedTuple):
    job: str
    measure: str
    largest_ratio: float


EXACT = {"mnist_cnn": 0.5, "resnet18": 1.0, "resnet50": 1.0, "char_gpt": 0.7, "gpt2": 1.2}
# In the order of measuring. Those that share a peer's run stand together, since a machine's speed drifts.
TARGETS = [
    *(Target(job, *one) for job, ratio in EXACT.items() for one in (("exact", ratio), ("fast", 1.03))),
    Target("gpt2", "memory", 1.0),
    Target("huggingface", "exact", 1.5),
    *(Target(job, "evaluation", 1.25) for job in EXACT),
    Target("gpt2", "compiled", 1.2),
]
MEASURES = {
    "exact": "step, `exact`",
    "fast": "step, `fast`",
    "memory": "peak memory, `exact`",
    "evaluation": "evaluation, against a bare loop",
    "compiled": "compiled step, `exact`",
}


def step_time(job: Job, lines: Sequence[Config]) -> Figure:
    """The mean after the warm-up. A line holds its step's loss, so the GPU was waited for before it was timed."""
    by_step, length = {line["step"]: line for line in lines}, job.timed_steps // PARTS
    marks = [by_step[job.warm_up_steps + part * length] for part in range(PARTS + 1)]
    parts = [(later["seconds"] - earlier["seconds"]) / length for earlier, later in pairwise(marks)]
    return {"value": mean(parts), "parts": parts, "loss": marks[-1]["train/loss"]}


def validation_time(lines: Sequence[Config]) -> Figure:
    """From a line for every step: the time from one validation to the next, less that of the training between them."""
    seconds = {line["step"]: line["seconds"] for line in lines}
    marks = [VALIDATE_EVERY * (WARM_UP_PASSES + part) for part in range(PARTS + 1)]
    step = median(seconds[one] - seconds[one - 1] for one in range(marks[0], marks[-1]) if one % VALIDATE_EVERY)
    parts = [seconds[later] - seconds[earlier] - VALIDATE_EVERY * step for earlier, later in pairwise(marks)]
    if median(parts) <= 0:
        raise ValueError("The validation is too short to be told from the steps around it. Give it more rows.")
    return {"value": median(parts), "parts": parts}


class Bench:
    """Has a method for each measure, which gives our figure and the peer's."""

    def __init__(self, run: Runs, peer: OneDevicePeer, folder: Path, settings: Sequence[str], machine: Config) -> None:
        self._run, self._peer, self._folder, self._settings, self._machine = run, peer, folder, settings, machine
        self._trained: dict[tuple[Any, ...], Figure] = {}

    def exact(self, job: Job) -> tuple[Figure, Figure]:
        theirs = self._steps(job, self._lightning)
        return self._steps(job, self._ours, "parity=exact"), theirs

    def fast(self, job: Job) -> tuple[Figure, Figure]:
        theirs = self._steps(job, self._lightning)
        return self._steps(job, self._ours, "parity=fast"), theirs

    def memory(self, job: Job) -> tuple[Figure, Figure]:
        ours, theirs = self.exact(job)
        return ours | {"value": ours["peak_bytes"], "parts": []}, theirs | {"value": theirs["peak_bytes"], "parts": []}

    def compiled(self, job: Job) -> tuple[Figure, Figure]:
        compiling = "trainer.compile=true", "trainer.timeout=900"  # Compiling looks like a stuck step.
        theirs = self._steps(job, self._lightning, *compiling)
        ours = self._steps(job, self._ours, "parity=exact", *compiling)
        peak = self._machine["peak_flops"]
        for figure in (ours, theirs):
            figure["tokens_per_second"] = tokens = theirs["batch"] * job.shape[0] / figure["value"]
            figure["share_of_peak"] = peak and tokens * theirs["flops_per_token"] / peak
        return ours, theirs

    def evaluation(self, job: Job) -> tuple[Figure, Figure]:
        passes = WARM_UP_PASSES + PARTS
        overrides = self._overrides(job, VALIDATE_EVERY * passes, log_every=1)
        overrides += [f"+data.val_rows={job.batch * job.val_batches}"]
        overrides += [f"trainer.validate_every_n_steps={VALIDATE_EVERY}", "task.monitor=null"]  # Saves no best.ckpt.
        config = resolved(overrides)
        theirs = self._peer.turn("evaluate", config=config, passes=passes)
        parts = theirs.pop("seconds")[WARM_UP_PASSES:]
        overrides += [f"task.metrics.{name}=null" for name in OTHER_METRICS if name in config["task"]["metrics"]]
        ours = self._ours(overrides)
        return validation_time(ours.pop("records")) | ours, {"value": median(parts), "parts": parts, **theirs}

    def _steps(self, job: Job, train: Callable[[list[str]], Config], *more: str) -> Figure:
        """Each run is made once, and serves every measure that needs it."""
        key = job.title, train, more
        if key not in self._trained:
            overrides = [*self._overrides(job, job.warm_up_steps + job.timed_steps, job.log_every), *more]
            file = Path(tempfile.mkdtemp(dir=self._folder), "memory.txt")
            found = train([*overrides, f"+data.memory_file='{file}'"] if job.watches_memory else overrides)
            if job.watches_memory:
                on_gpu, resident = map(int, file.read_text().splitlines()[-1].split())
                found["peak_bytes"] = on_gpu or resident
            self._trained[key] = step_time(job, found.pop("records")) | found
        return self._trained[key]

    def _overrides(self, job: Job, steps: int, log_every: int) -> list[str]:
        if isinstance(job, TextJob) and not Path((files := job.files(self._folder))["table"]).exists():
            self._peer.turn("write_text_job", **files)
        # One step more than is timed, since a run's last step has other work in it.
        schedule = [f"trainer.max_steps={steps + 1}", f"trainer.log_every_n_steps={log_every}"]
        return [*job.overrides(self._folder), *self._settings, *schedule]

    def _ours(self, overrides: list[str]) -> Config:
        folder = self._run(*overrides)
        found = {"records": records(folder), "summary": summary(folder), "printed": self._run.printed}
        shutil.rmtree(folder)  # GPT-2 leaves 2 GB.
        return found

    def _lightning(self, overrides: list[str]) -> Config:
        config = resolved(overrides)
        return {**self._peer.turn("train", config=config), "batch": config["batch"]["size"]}


def measure(bench: Bench, job: Job, target: Target) -> Config:
    result, began = target._asdict(), time.monotonic()
    try:
        ours, theirs = getattr(bench, target.measure)(job)
    except SystemExit as error:  # How a run or a peer reports that it failed.
        result |= {"status": "failed", "error": str(error)}
    except Exception:
        result |= {"status": "failed", "error": traceback.format_exc()}
    else:
        ratio = ours["value"] / theirs["value"]
        # Speed that was bought with the promise does not count.
        inexact = [] if target.measure == "fast" else ours["summary"]["inexact_because"]
        status = "met" if ratio <= target.largest_ratio and not inexact else "missed"
        result |= {"status": status, "ratio": ratio, "inexact_because": inexact, "ours": ours, "peer": theirs}
    return result | {"seconds_taken": time.monotonic() - began}


def _shown(figure: Figure) -> str:
    if not figure["parts"]:
        return f"{figure['value'] / 2**30:.2f} GiB"
    value, least, most = (f"{1000 * one:.2f}" for one in (figure["value"], min(figure["parts"]), max(figure["parts"])))
    cell = f"{value} ms ({least}–{most})"
    if "tokens_per_second" in figure:
        cell += f", {figure['tokens_per_second']:,.0f} tokens/s"
        cell += f", {figure['share_of_peak']:.1%} of peak" if figure["share_of_peak"] else ", peak unknown"
    return cell


def show(job: Job, result: Config) -> None:
    name, target = f"{job.title}: {MEASURES[result['measure']]}", f"{result['largest_ratio']:.2f}"
    if result["status"] == "failed":
        show_row([name, "", "", "", target, "failed"])
        print(*result["error"].splitlines()[-SHOWN_ERROR_LINES:], sep="\n", file=sys.stderr, flush=True)
    else:
        status = "; not exact: ".join([result["status"], *result["inexact_because"]])
        show_row([name, _shown(result["ours"]), _shown(result["peer"]), f"{result['ratio']:.3f}", target, status])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=MEASURES)
    parser.add_argument("--json", type=Path, help="rewritten after each result, with each run's summary and output")
    parser.add_argument("--short", action="store_true", help="five exact steps and GPT-2's memory, from fewer steps")
    parser.add_argument("--tiny", action="store_true", help="a dry run that needs no GPU; its figures mean nothing")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides, for us and the peers")
    parser.add_argument("--peak-tflops", type=float, help="the GPU's dense bf16 peak, if Lightning does not know it")
    return parser


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    targets = [one for one in TARGETS if one.job in options.jobs and one.measure in options.measures]
    if options.short:
        targets = [one for one in targets if one.job in EXACT and one.measure in ("exact", "memory")]
    if not targets:
        parser.error("none of these jobs has these measures: memory and compiled are gpt2's, and huggingface has exact")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json {options.json} cannot be written. Name a file in a folder that exists.")
    settings = [f"trainer.accelerator={'auto' if options.tiny else 'gpu'}", *options.set]
    results: list[Config] = []
    with tempfile.TemporaryDirectory() as folder, runs() as run, OneDevicePeer(Path(folder)) as peer:
        machine = peer.turn("describe")
        if not machine["gpu"] and not options.tiny:
            parser.error(f"torch {machine['torch']} finds no GPU. For a dry run without one, add --tiny.")
        if options.peak_tflops:
            machine["peak_flops"] = options.peak_tflops * 1e12
        print(f"{machine['gpu'] or 'No GPU'}, torch {machine['torch']}, Lightning {machine['lightning']}\n")
        show_heading(*HEADING)
        bench = Bench(run, peer, Path(folder), settings, machine)
        for target in targets:
            job = tiny(target.job) if options.tiny else short(target.job) if options.short else JOBS[target.job]
            results.append(measure(bench, job, target))
            show(job, results[-1])
            if options.json:
                report = {"machine": machine, "tiny": options.tiny, "settings": options.set, "results": results}
                options.json.write_text(json.dumps(report, indent=1) + "\n")
    return verdict(all(result["status"] == "met" for result in results), "the targets, taken together")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the peer, too, is ended.
    sys.exit(main())
