"""Programs that a benchmark starts, watches and ends: our own command, and the peers."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from benchmarks.common import REPOSITORY
from runner.comm.network import listen
from runner.config.composition.compose import Composer

DEADLINE = 900
POLL_SECONDS = 0.1


class Program:
    """Leaving its `with` block ends whatever is left of it."""

    def __init__(self, command: Sequence[str], folder: Path) -> None:
        self.command = command
        self._log = Path(tempfile.mkdtemp(dir=folder), "output.txt")
        with self._log.open("w") as log:
            self._process = psutil.Popen(
                command, cwd=folder, stdin=subprocess.PIPE, stdout=log, stderr=log, bufsize=0, process_group=0
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._family():
            with suppress(psutil.Error):
                process.kill()
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # Children that have outlived it.
        self._process.stdin.close()
        self._process.wait()

    @property
    def code(self) -> int | None:
        return self._process.poll()

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def until(self, done: Callable[[], object], every: float = POLL_SECONDS) -> None:
        deadline = time.monotonic() + DEADLINE
        while True:
            ended = self._process.poll() is not None
            if done():
                return
            if ended:
                raise self._failure(f"exited early, with {self._process.returncode}")
            if time.monotonic() > deadline:
                raise self._failure(f"took more than {DEADLINE} s")
            time.sleep(every)

    def wait(self, code: int = 0, look: Callable[[], object] = lambda: None, every: float = 0.01) -> None:
        """Close the program's input and wait for its end, calling `look` at intervals."""

        def has_ended() -> bool:
            look()
            return self._process.poll() is not None

        self._process.stdin.close()
        self.until(has_ended, every)
        if self._process.returncode != code:
            raise self._failure(f"exited with {self._process.returncode}")

    def memory(self) -> int:
        """The proportional set sizes of all its processes, in bytes."""
        total = 0
        for process in self._family():
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
        return total

    def reported(self, name: str) -> list[Any]:
        lines = self._log.read_text().splitlines()
        reports = (json.loads(line) for line in lines if line.startswith('{"') and line.endswith("}"))
        return [report[name] for report in reports if name in report]

    def _family(self) -> list[psutil.Process]:
        try:
            return [self._process, *self._process.children(recursive=True)]
        except psutil.Error:
            return []

    def _failure(self, what: str) -> SystemExit:
        return SystemExit(f"{' '.join(self.command)} {what}:\n{self._log.read_text()}")


class Peer(Program):
    """Trains any of its jobs when told to, so that a turn costs no launch. A job is a list of our overrides."""

    def __init__(self, kind: str, jobs: Sequence[Sequence[str]], replicas: int, folder: Path) -> None:
        composer, self._replicas = Composer(), replicas
        with tempfile.NamedTemporaryFile("w", dir=folder, suffix=".json", delete=False) as file:
            json.dump([composer.job(composer.compose(overrides)).config for overrides in jobs], file)
        self.began = time.time()
        super().__init__({"Lightning": _lightning, "bare": _bare}[kind](file.name, replicas), folder)

    def start(self, job: int) -> None:
        self._process.stdin.write(bytes([job] * self._replicas))

    def step_seconds(self, job: int) -> float:
        earlier = len(self.reported("step_seconds"))
        self.start(job)
        self.until(lambda: len(self.reported("step_seconds")) > earlier)
        return self.reported("step_seconds")[-1]


class OneDevicePeer(Program):
    """Takes a turn of peers/one_device.py when told to, and outlives one that fails."""

    def __init__(self, folder: Path) -> None:
        super().__init__([sys.executable, "-m", "benchmarks.peers.one_device"], folder)

    def turn(self, name: str, **arguments: Any) -> Any:
        """Returns once the turn's process has ended, and so has left the GPU."""
        earlier, printed = len(self.reported("exit_code")), len(self._log.read_text())
        self._process.stdin.write(json.dumps([name, arguments]).encode() + b"\n")
        self.until(lambda: len(self.reported("exit_code")) > earlier)
        if code := self.reported("exit_code")[-1]:
            raise SystemExit(f"The peer's turn to {name} exited with {code}:\n{self._log.read_text()[printed:]}")
        return self.reported("result")[-1]


def _lightning(file: str, replicas: int) -> list[str]:
    script = REPOSITORY / "benchmarks/peers/stock_lightning.py"
    return [sys.executable, str(script), f"+file='{file}'", f"+replicas={replicas}"]


def _bare(file: str, replicas: int) -> list[str]:
    with listen("127.0.0.1", 0) as free:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}", f"--nproc-per-node={replicas}"]
    return [sys.executable, "-m", "torch.distributed.run", *meeting, "-m", "benchmarks.peers.bare_ddp", file]
