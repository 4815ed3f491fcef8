"""The tests that only a real GPU can settle and a short benchmark, in under 9 minutes and with one report.

Run it from the repository's root: python -m benchmarks.gpu.check

It is also the pytest plugin that writes down each test's start and outcome, so that a crash or a hang costs one test.
"""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from benchmarks.common import REPOSITORY
from benchmarks.gpu.timing import EXACT, HEADING
from benchmarks.peers.programs import Program
from tests.support import simulated_cuda

# In seconds from the start. The benchmark gets whatever the tests leave.
TESTS_END, BENCHMARK_END = 300, 525
MAX_TEST_SECONDS = 120
TAIL_LINES = 30
LOG_VARIABLE = "CHECK_GPU_LOG"
LIBRARIES = ("lockstep", "torch", "pytorch-lightning", "torchmetrics", "transformers", "triton", "numpy")
WAITING, RUNNING = "not run: the time was up", "running"
REHEARSAL = (
    "**This is a rehearsal: torch found no GPU.** It ran on the simulated device, with tiny jobs, "
    "and says nothing about a GPU's bits, speed or memory."
)

Outcomes = dict[str, tuple[str, str]]
"""For each test, its outcome and what explains it."""


def _write(log: str | Path, test: str, outcome: str, details: str = "") -> None:
    with open(log, "a") as file:
        file.write(json.dumps([test, outcome, details]) + "\n")


def _read(log: str | Path) -> Outcomes:
    lines = Path(log).read_text().split("\n")[:-1]
    return {test: (outcome, details) for test, outcome, details in map(json.loads, lines)}


def pytest_collection_finish(session: Any) -> None:
    known = _read(log := os.environ[LOG_VARIABLE])
    session.items[:] = [item for item in session.items if known.get(item.nodeid, [WAITING])[0] == WAITING]
    for item in session.items:
        _write(log, item.nodeid, WAITING)


def pytest_runtest_logstart(nodeid: str) -> None:
    _write(os.environ[LOG_VARIABLE], nodeid, RUNNING)


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" or not report.passed:
        outcome = (
            report.longrepr[2].replace("Skipped", "skipped") if isinstance(report.longrepr, tuple) else report.outcome
        )
        _write(os.environ[LOG_VARIABLE], report.nodeid, outcome, report.longreprtext if report.failed else "")


pytest_collectreport = pytest_runtest_logreport


def _run(arguments: Sequence[str], folder: Path, is_late: Callable[[], bool]) -> tuple[int | None, str]:
    """A Python module's exit status, or None if it was ended for being late, and its output."""
    with Program([sys.executable, "-m", *arguments], folder) as program:
        program.until(lambda: program.code is not None or is_late())
        return program.code, program.output


def run_tests(files: Sequence[Path], folder: Path, end: float, max_test_seconds: float = MAX_TEST_SECONDS) -> Outcomes:
    """pytest is started again for the tests that a crash or a hang has left. `end` is a time.time()."""
    log = folder / "tests.jsonl"
    os.environ[LOG_VARIABLE] = str(log)
    command = ["pytest", "-p", "benchmarks.gpu.check", "-m", "check_gpu", "--continue-on-collection-errors"]
    command += ["--tb=short", *map(str, files)]
    while True:
        log.touch()  # Its age is that of the present test.
        before = _read(log)
        code, output = _run(command, folder, lambda: time.time() > min(end, log.stat().st_mtime + max_test_seconds))
        for test, (outcome, _) in _read(log).items():
            if outcome == RUNNING:
                _write(log, test, "ran out of time" if code is None else f"crashed with exit status {code}", output)
        outcomes = _read(log)
        if outcomes == before and time.time() < end:
            return outcomes | {"pytest": ("ran no test", output)}
        if time.time() >= end or all(outcome != WAITING for outcome, _ in outcomes.values()):
            return outcomes or {"pytest": (WAITING, output)}


def run_benchmark(folder: Path, end: float, is_real: bool) -> Iterator[tuple[list[str], str]]:
    """Each row's cells, and the output if its job failed. A job may take twice its share of the time that is left."""
    for done, job in enumerate(EXACT):
        limit = min(end, time.time() + 2 * (end - time.time()) / (len(EXACT) - done))
        command = ["benchmarks.gpu.timing", "--short", "--jobs", job, *([] if is_real else ["--tiny"])]
        code, output = _run(command, folder, lambda limit=limit: time.time() > limit)
        rows = [line[2:-2].split(" | ") for line in output.splitlines() if line.startswith("| ")][2:]
        rows = [cells for cells in rows if len(cells) == len(HEADING)]
        for cells in rows:
            if cells[-1] == "failed":
                yield cells, output
            else:
                yield cells if is_real else [cells[0], "", "", "", "", "rehearsed"], ""
        if code not in (0, 1) or not rows:
            yield [job, "", "", "", "", "ran out of time" if code is None else "failed"], output


def describe_machine() -> list[str]:
    query = ["nvidia-smi", "--query-gpu=name,memory.total,memory.used,driver_version", "--format=csv"]
    try:
        gpus = subprocess.run(query, capture_output=True, text=True, timeout=20, check=False).stdout.splitlines()
    except (OSError, subprocess.TimeoutExpired):
        gpus = ["no answer"]
    found = {one.name: one.version for one in distributions()}
    names = [*(name for name in LIBRARIES if name in found), *(name for name in found if name.startswith("nvidia"))]
    return [
        f"- {platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}",
        f"- nvidia-smi: {'; '.join(gpus)}",
        f"- {', '.join(f'{name} {found[name]}' for name in names)}",
    ]


def _table(heading: Sequence[str], rows: Sequence[tuple[Sequence[str], str]]) -> list[str]:
    """The rows, and then the tail of each failure."""
    lines = [f"| {' | '.join(cells)} |" for cells in (heading, ["---"] * len(heading), *(cells for cells, _ in rows))]
    for cells, details in rows:
        if details:
            lines += ["", f"### {cells[0]}", "", "````text", *details.splitlines()[-TAIL_LINES:], "````"]
    return lines


def main() -> int:
    began = time.time()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("check-gpu.md"))
    options = parser.parse_args()
    try:
        options.report.write_text("")
    except OSError as error:
        parser.error(f"--report {options.report} cannot be written: {error.strerror}.")

    def report(*lines: str) -> None:
        print(*lines, "", sep="\n", flush=True)
        with options.report.open("a") as file:
            print(*lines, "", sep="\n", file=file)

    is_real = simulated_cuda.has_a_real_gpu()
    report("# GPU check", "", *([] if is_real else [REHEARSAL, ""]), *describe_machine())
    files = [file for file in sorted(REPOSITORY.glob("tests/**/test_*.py")) if "mark.check_gpu" in file.read_text()]
    with tempfile.TemporaryDirectory() as folder:
        tests = run_tests(files or [REPOSITORY / "tests"], Path(folder), began + TESTS_END)
        rows = [([f"`{test}`", outcome], details) for test, (outcome, details) in tests.items()]
        report("## Tests", "", *_table(["Test", "Outcome"], rows))
        os.environ.update({} if is_real else simulated_cuda.environment())
        measures = list(run_benchmark(Path(folder), began + BENCHMARK_END, is_real))
        report("## Benchmark", "", *_table(HEADING, measures))
    faults = sum(not cells[-1].startswith(("passed", "skipped", "met", "rehearsed")) for cells, _ in rows + measures)
    report(f"Failed, missed or not run: {faults} of {len(rows + measures)}. This took {time.time() - began:.0f} s.")
    print(f"The report is in {options.report}.")
    return int(faults > 0)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the running part, too, is ended.
    sys.exit(main())
