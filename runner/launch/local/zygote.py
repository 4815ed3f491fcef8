"""The process that imports the stack once, and forks every replica and sweep job from it.

It builds no model and no data: after one parallel operation here, a forked child with two threads would hang.
A request is one byte with six descriptors. The first is the child's lease: the child's pid and exit code are sent
on it, and closing it kills the child's process group. The second holds the child's import path and environment.

A fork cannot heed a change to a variable that was read during the imports. For such a request the zygote starts afresh
in the new environment. If it has other children to watch, the new child makes its own imports instead.
"""

import gc
import json
import os
import select
import signal
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module, invalidate_caches
from typing import Any, NoReturn

import psutil

from runner.comm import Channel
from runner.internals.python import deferring_scipy_signal
from runner.runtime.parent_death import on_parent_death

FORK = sys.platform == "linux"  # Forking after these imports is not safe on macOS.
EXIT_SIGNAL = signal.SIGALRM  # No terminal or scheduler sends this one to a whole job.
# Variables whose reading cannot be observed: native code reads them, or a library searches for their prefix.
READ_UNSEEN = (
    *("PYTHON", "LD_", "MALLOC_", "GLIBC_", "LANG", "LC_", "TZ", "FSSPEC_", "TQDM_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "NPY_", "ATEN_", "ONEDNN_", "DNNL_", "TORCH_", "PYTORCH_"),
)


def import_path() -> list[str]:
    """The strings in sys.path. Scripts add Path objects too, which imports ignore."""
    return [entry for entry in sys.path if isinstance(entry, str)]


def bootstrap(module: str, *arguments: int) -> list[str]:
    """The command that calls a module's main() in a new interpreter with this one's import path."""
    code = f"import sys; sys.path[:] = {import_path()!r}; from {module} import main; main(*{arguments!r})"
    return [sys.executable, "-c", code]


def affects_imports(changed: set[str], read: set[str]) -> bool:
    """Whether imports that were seen to `read` some variables may depend on one that has since `changed`."""
    return any(name in read or name.startswith(READ_UNSEEN) for name in changed)


def main(descriptor: int, *pending: int) -> NoReturn:
    """Serve requests for processes. `pending` is the request for which the zygote has restarted itself."""
    requests = socket.socket(fileno=descriptor)
    leases: dict[int, socket.socket] = {}

    def leave(*_: object) -> NoReturn:
        for pid in leases:
            _kill(pid)
        for pid in leases:
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)
        os._exit(0)

    # The supervisor decides what an interruption means.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)  # Our children, and whatever they start, inherit this.
    signal.signal(EXIT_SIGNAL, leave)
    on_parent_death(EXIT_SIGNAL)
    original = psutil.Process().environ()  # Without what Python and the libraries add to it.
    read: set[str] = set()
    if FORK:
        with _shared_imports(read), deferring_scipy_signal():
            import_module("runner.engine.entry")
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(lease: int, setup: int, *descriptors: int, may_restart: bool) -> None:
        wanted = json.loads(os.pread(setup, os.fstat(setup).st_size, 0))
        environment = wanted["environment"]
        changed = {name for name, _ in original.items() ^ environment.items()}
        is_stale = affects_imports(changed, read)
        if FORK and is_stale and may_restart:
            _execute(__name__, descriptor, lease, setup, *descriptors, environment=environment)
        os.close(setup)
        is_warm = FORK and not is_stale
        if (pid := os.fork()) == 0:
            for unused in (requests.fileno(), woken, wake, lease, *(s.fileno() for s in leases.values())):
                os.close(unused)
            _become_child(descriptors, wanted["path"], environment, changed, is_warm)
        for unused in descriptors:
            os.close(unused)
        leases[pid] = socket.socket(fileno=lease)
        Channel(leases[pid]).emit("started", pid=pid, is_warm=is_warm)

    if pending:
        serve(*pending, may_restart=False)
    ending: set[int] = set()
    has_served = False
    while True:
        watched = [lease for pid, lease in leases.items() if pid not in ending]
        readable = select.select([requests.fileno(), woken, *(lease.fileno() for lease in watched)], [], [])[0]
        for pid, lease in leases.items():
            if lease.fileno() in readable:
                ending.add(pid)
                _kill(pid)
        if woken in readable:
            os.read(woken, 4096)
            _reap(leases)
            ending &= leases.keys()
            has_served = True
        if requests.fileno() in readable:
            message, descriptors, _, _ = socket.recv_fds(requests, 1, 6)
            if not message:
                leave()
            if FORK and has_served and not leases:  # In a sweep, each job that uses scipy would import it again.
                with _shared_imports(read):
                    import_module("scipy.signal")
            serve(*descriptors, may_restart=not leases)


@contextmanager
def _shared_imports(names: set[str]) -> Iterator[None]:
    """Around imports for all children. It adds to `names` what they look up in the environment."""
    plain = type(os.environ)

    class Listed(str):
        """A name that came from going through the whole environment, which says nothing about what is read."""

    def look_up(environment: Any, name: str) -> str:
        if not isinstance(name, Listed):
            names.add(name)
        return plain.__getitem__(environment, name)

    methods = {"__getitem__": look_up, "__iter__": lambda environment: map(Listed, plain.__iter__(environment))}
    os.environ.__class__ = type("WatchedEnviron", (plain,), methods)
    gc.disable()
    yield
    gc.freeze()  # Otherwise each child's first collection copies every page that holds an object.
    gc.enable()
    os.environ.__class__ = plain


def _execute(module: str, *descriptors: int, environment: Mapping[str, str]) -> NoReturn:
    for descriptor in descriptors:
        os.set_inheritable(descriptor, True)
    os.execve(sys.executable, bootstrap(module, *descriptors), environment)


def _become_child(
    descriptors: Sequence[int], path: list[str] | None, environment: Mapping[str, str], changed: set[str], is_warm: bool
) -> NoReturn:
    channel, heartbeat, stdout, stderr = descriptors
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(EXIT_SIGNAL, signal.SIG_DFL)
        os.setpgid(0, 0)
        on_parent_death(signal.SIGKILL)
        for source, target in ((stdout, 1), (stderr, 2)):
            os.dup2(source, target)
            os.close(source)
        if path is not None:
            sys.path[:] = path
            invalidate_caches()
        if not is_warm:
            _execute("runner.engine.entry", channel, heartbeat, environment=environment)
        for name in changed:
            os.environ.pop(name, None)
        os.environ.update({name: environment[name] for name in changed & environment.keys()})
        import_module("runner.engine.entry").main(channel, heartbeat)
    finally:
        os._exit(1)


def _reap(leases: dict[int, socket.socket]) -> None:
    for pid in list(leases):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)  # Whatever it started, such as loader workers.
            with leases.pop(pid) as lease:
                Channel(lease).emit("exit", code=os.waitstatus_to_exitcode(status))


def _kill(pid: int) -> None:
    # The child may not have made its group yet.
    for kill in (os.killpg, os.kill):
        with suppress(OSError):
            kill(pid, signal.SIGKILL)
