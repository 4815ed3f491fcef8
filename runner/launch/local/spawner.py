"""Asking the zygote for processes."""

import json
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import ClassVar

from runner.comm import Channel, handshake
from runner.launch.local.zygote import EXIT_SIGNAL, bootstrap, import_path

# Each of these would otherwise let bits depend on the host.
DEFAULT_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",
    "OPENBLAS_NUM_THREADS": "1",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "USE_HUB_KERNELS": "0",
}
EXIT_SECONDS = 5
WAKE_SECONDS = 0.5


class Spawner:
    """Starts the zygote when it is first needed. All jobs of a sweep share one."""

    _kept: ClassVar["Spawner | None"] = None

    @classmethod
    @contextmanager
    def kept(cls) -> Iterator["Spawner"]:
        """A spawner for the length of the block. An enclosing block's is used, so its zygote serves many commands."""
        if cls._kept is not None:
            yield cls._kept
            return
        cls._kept = spawner = cls()
        try:
            yield spawner
        finally:
            cls._kept = None
            spawner.close()

    def __init__(self) -> None:
        self._zygote: subprocess.Popen[bytes] | None = None
        self._requests: socket.socket
        self._lock = threading.Lock()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._environment: dict[str, str] = {}
        """This process's, when the zygote was started."""
        self._path: list[str] | None = None

    @contextmanager
    def following(self) -> Iterator[None]:
        """Be the kept spawner for the block, and give its processes the current import path and environment."""
        self._path = import_path()
        outer, Spawner._kept = Spawner._kept, self
        try:
            yield
        finally:
            Spawner._kept = outer

    def close(self) -> None:
        if self._zygote is not None:
            self._requests.close()
            self._zygote.send_signal(EXIT_SIGNAL)
            try:
                self._zygote.wait(EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                self._zygote.kill()
            self._zygote = None
        self._output.close()

    def warm_up(self, variables: Mapping[str, str]) -> None:
        """Start the imports, with the variables that the first job is expected to set."""
        with self._lock:
            if self._zygote is None or self._zygote.poll() is not None:
                started: Future[subprocess.Popen[bytes]] = Future()
                threading.Thread(target=self._keep_zygote, args=(started, variables), daemon=True).start()
                self._zygote = started.result()

    def spawn(self, descriptors: Sequence[int], variables: Mapping[str, str]) -> Channel:
        """Request a process that owns these descriptors, and return its lease. This does not wait for the process.

        `variables` are the job's own, which the process's libraries see as they are imported.
        """
        self.warm_up(variables)
        lease, other_end = socket.socketpair()
        with self._lock, other_end, tempfile.TemporaryFile("w+") as setup:
            inherited = self._environment if self._path is None else _environment()
            json.dump({"path": self._path, "environment": _for_imports(inherited, variables)}, setup)
            setup.flush()
            with suppress(OSError):  # A zygote that has just died shows as a closed lease.
                socket.send_fds(self._requests, [b"."], [other_end.fileno(), setup.fileno(), *descriptors])
        return Channel(lease)

    def output(self) -> str:
        """What the zygote printed, which explains a failed import."""
        return os.pread(self._output.fileno(), 1 << 16, 0).decode(errors="replace")

    def _keep_zygote(self, started: Future[subprocess.Popen[bytes]], variables: Mapping[str, str]) -> None:
        """Linux sends the parent-death signal when the *thread* that started a process ends, so this one starts it.

        An executor's thread would end with the main thread, while another may still be training.
        """
        try:
            started.set_result(zygote := self._start(variables))
        except Exception as error:
            return started.set_exception(error)
        while zygote.poll() is None:
            # A stopped zygote could neither start, kill nor report a process. A running one ignores this.
            zygote.send_signal(signal.SIGCONT)
            time.sleep(WAKE_SECONDS)

    def _start(self, variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
        if self._zygote is not None:
            self._requests.close()
        self._requests, other_end = socket.socketpair()
        self._environment = _environment()
        with other_end:
            return subprocess.Popen(
                bootstrap("runner.launch.local.zygote", other_end.fileno()),
                pass_fds=[other_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env=_for_imports(self._environment, variables),
                process_group=0,
            )


def _for_imports(inherited: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, str]:
    """The environment for imports, without the choice of GPUs, so that a sweep's jobs can share one zygote."""
    return {**inherited, **{name: value for name, value in variables.items() if name != "CUDA_VISIBLE_DEVICES"}}


def _environment() -> dict[str, str]:
    """The environment for child processes. It omits the secret, since the user's code may print or log it."""
    inherited = {name: value for name, value in os.environ.items() if name != handshake.VARIABLE}
    return {**DEFAULT_ENVIRONMENT, **inherited, "PYTHONUNBUFFERED": "1"}
