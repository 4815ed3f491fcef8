"""Asking the zygote for processes."""

import os
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import ClassVar

from runner.launch.zygote import bootstrap

# Each of these would otherwise let bits depend on the host.
DEFAULT_ENVIRONMENT = {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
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
        # Linux sends the parent-death signal when the *thread* that started a process ends, so keep that thread.
        self._starter = ThreadPoolExecutor(1)
        self._closed = threading.Event()
        threading.Thread(target=self._keep_awake, daemon=True).start()

    def close(self) -> None:
        if self._zygote is not None:
            self._requests.close()
            self._zygote.send_signal(signal.SIGHUP)
            try:
                self._zygote.wait(EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                self._zygote.kill()
        self._closed.set()
        self._starter.shutdown()
        self._output.close()

    def warm_up(self) -> None:
        with self._lock:
            if self._zygote is None or self._zygote.poll() is not None:
                self._zygote = self._starter.submit(self._start).result()

    def spawn(self, descriptors: Sequence[int]) -> socket.socket:
        """Request a process that owns these descriptors, and return its lease. This does not wait for the process."""
        self.warm_up()
        lease, other_end = socket.socketpair()
        with self._lock, other_end, suppress(OSError):  # A zygote that has just died shows as a closed lease.
            socket.send_fds(self._requests, [b"."], [other_end.fileno(), *descriptors])
        return lease

    def output(self) -> str:
        """What the zygote printed, which explains a failed import."""
        return os.pread(self._output.fileno(), 1 << 16, 0).decode(errors="replace")

    def _keep_awake(self) -> None:
        """A stopped zygote could neither start, kill nor report a process. SIGCONT does nothing to a running one."""
        while not self._closed.wait(WAKE_SECONDS):
            if self._zygote is not None:
                self._zygote.send_signal(signal.SIGCONT)

    def _start(self) -> subprocess.Popen[bytes]:
        if self._zygote is not None:
            self._requests.close()
        self._requests, other_end = socket.socketpair()
        with other_end:
            return subprocess.Popen(
                bootstrap("runner.launch.zygote", other_end.fileno()),
                pass_fds=[other_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env={**DEFAULT_ENVIRONMENT, **os.environ, "PYTHONUNBUFFERED": "1"},
                process_group=0,
            )
