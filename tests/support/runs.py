"""Starting real runs from tests, and reading their folders."""

import contextlib
import io
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support.warm import template

REPOSITORY = Path(__file__).parents[2]
SHARED_DATA = Path(os.environ.get("LOCKSTEP_TEST_DATA", REPOSITORY.parent / "shared" / "data"))
DEADLINE = 180


def shared_data(name):
    if not (SHARED_DATA / name).exists():
        pytest.skip(f"{name} is not in {SHARED_DATA}; set LOCKSTEP_TEST_DATA")
    return SHARED_DATA / name


def call(*arguments, cwd=None):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, arguments)), cwd=cwd, env=env, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def ddp(nodes, devices=1):
    return ["strategy=ddp", f"trainer.nodes={nodes}", f"trainer.devices={devices}"]


@dataclass
class Result:
    code: int
    stdout: str
    stderr: str
    folder: Path

    @property
    def output(self):
        return self.stdout + self.stderr

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def fingerprint(self):
        assert self.summary["fingerprint"]
        return self.summary["fingerprint"]

    @property
    def metrics(self):
        return self.summary["metrics"]

    @property
    def config(self):
        return yaml.safe_load((self.folder / "config.yaml").read_text())

    @property
    def records(self):
        return records(self.folder)

    @property
    def weights(self):
        import torch

        return torch.load(self.folder / "weights.pt", weights_only=True)

    def expect(self, code):
        assert code is None or self.code == code, f"exit status {self.code}\n{self.output}"
        return self


def records(folder):
    path = folder / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def processes(folder):
    return json.loads((folder / "processes.json").read_text())


def in_this_process(arguments, folder):
    """Call the command line's main(). The run's processes are real, and come from the tests' shared zygote."""
    from runner.cli import main

    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        code = main([str(argument) for argument in arguments])
    return Result(code, stdout.getvalue(), stderr.getvalue(), folder)


class Command:
    """`python -m runner` in a process group of its own, for tests that signal it or watch it from outside."""

    def __init__(self, arguments, cwd, folder=None, env=None, prefix=(), warm=False):
        """A `warm` command skips its imports, unless `env` has a variable that they read."""
        self.folder, arguments, env = folder, list(map(str, arguments)), {**os.environ, **(env or {})}
        self._files = [Path(cwd) / f".{name}-{time.monotonic_ns()}" for name in ("stdout", "stderr")]
        with self._files[0].open("w") as stdout, self._files[1].open("w") as stderr:
            if warm and sys.platform == "linux" and not prefix and template().suits(env):
                self.process = template().start(arguments, cwd, env, stdout, stderr)
            else:
                self.process = subprocess.Popen(
                    [*prefix, sys.executable, "-m", "runner", *arguments],
                    cwd=cwd,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    start_new_session=True,
                )
        self.pid = self.process.pid

    @property
    def output(self):
        return "".join(file.read_text() for file in self._files)

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    def wait_for_step(self, step):
        def reached():
            assert self.process.poll() is None, self.output
            return any(record["step"] >= step for record in records(self.folder))

        wait_until(reached)

    def wait(self, code=0):
        status = self.process.wait(DEADLINE)
        return Result(status, *(file.read_text() for file in self._files), self.folder).expect(code)

    def close(self):
        if self.process.poll() is None:
            self.process.kill()
            self.process.wait(DEADLINE)


def wait_until(condition, seconds=DEADLINE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return value


def is_alive(process):
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
