"""Starting a benchmark's runs, and showing its figures."""

import io
import json
import os
import signal
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from itertools import count
from pathlib import Path
from typing import Any

from runner.cli import main
from runner.config.composition.compose import Composer
from runner.contracts import Config
from runner.launch.local.spawner import Spawner

REPOSITORY = Path(__file__).parents[1]
WARM_UP_STEPS = 10

# So that a _target_, or a peer, can name a module under benchmarks/.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))


class Runs:
    """Each call trains once, on the CPU and with no logger unless told otherwise, and returns the run's folder."""

    def __init__(self, root: Path) -> None:
        self._folders = (root / f"run-{number}" for number in count())
        self.printed = ""
        """What the last run printed."""

    def __call__(self, *overrides: str) -> Path:
        folder = next(self._folders)
        given = {override.partition("=")[0] for override in overrides}
        defaults = {"logger": "none", "trainer.accelerator": "cpu"}
        arguments = [f"{key}={value}" for key, value in defaults.items() if key not in given]
        output = io.StringIO()
        with redirect_stdout(output), redirect_stderr(output):
            code = main([*arguments, f"hydra.run.dir='{folder}'", *overrides])
        self.printed = output.getvalue()
        if code - 128 in (signal.SIGINT, signal.SIGTERM):
            raise KeyboardInterrupt  # The run caught a signal that was meant for the whole benchmark.
        if code:
            raise SystemExit(f"The run {' '.join(overrides)} exited with {code}:\n{self.printed}")
        return folder


@contextmanager
def runs() -> Iterator[Runs]:
    """The runs share one import of torch, and their folders are removed at the end."""
    with tempfile.TemporaryDirectory(prefix="lockstep-benchmark-") as root, Spawner.kept():
        yield Runs(Path(root))


def resolved(overrides: Sequence[str]) -> Config:
    """The config that our run would get, from which a peer builds the same job."""
    composer = Composer()
    return composer.job(composer.compose(["logger=none", *overrides])).config


def summary(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / "summary.json").read_text()))


def records(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def show_row(cells: Sequence[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def show_heading(*names: str) -> None:
    """Start a Markdown table, whose rows follow as they are measured."""
    show_row(names)
    show_row(["---"] * len(names))


def verdict(met: bool, target: str) -> int:
    """The benchmark's exit status."""
    print(f"\n{'Met' if met else 'Missed'}: {target}.")
    return int(not met)
