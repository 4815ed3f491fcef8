"""Commands that are forked from a process which has made the imports, and so start in a fraction of a second.

Such a command has the usual tree of processes: a supervisor, its zygote and the replicas. But the zygote is forked
rather than executed. The supervisor has torch in its memory and a fixed hash seed, and exits without waiting for its
threads. So a test of the start, of the exit or of agreement between supervisors needs a cold `Command`.
"""

import functools
import os
import signal
import socket
import subprocess
import sys
import traceback
from contextlib import closing, suppress
from importlib import import_module

import psutil

from runner.comm import Channel
from runner.internals.python import deferring_scipy_signal
from runner.launch.local import spawner, zygote

START_SECONDS = 180


class Template:
    """The process that commands are forked from. It ends when this one does."""

    def __init__(self):
        self._environment = spawner._environment()
        ours, theirs = socket.socketpair()
        with theirs:
            command = zygote.bootstrap(__name__, theirs.fileno())
            self._process = subprocess.Popen(
                command, pass_fds=[theirs.fileno()], env=self._environment, stdin=subprocess.DEVNULL
            )
        ours.settimeout(START_SECONDS)
        self._requests = Channel(ours)
        self._read = set(self._requests.receive()["names"])

    def suits(self, environment):
        """Whether the imports would have gone the same way in this environment."""
        usual = {**spawner.DEFAULT_ENVIRONMENT, **environment, "PYTHONUNBUFFERED": "1"}
        changed = {name for name, _ in self._environment.items() ^ usual.items()}
        return not zygote.affects_imports(changed, self._read)

    def start(self, arguments, cwd, environment, stdout, stderr):
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._requests.connection, [b"."], [theirs.fileno(), stdout.fileno(), stderr.fileno()])
        ours.settimeout(START_SECONDS)
        channel = Channel(ours)
        channel.send({"kind": "command", "arguments": arguments, "cwd": str(cwd), "environment": environment})
        return Forked(channel)


template = functools.cache(Template)


class Forked:
    """As much of a `Popen` as the tests use."""

    def __init__(self, channel):
        self._channel, self.pid, self.returncode = channel, channel.receive()["pid"], None

    def poll(self, seconds=0):
        if self.returncode is None and self._channel.has_message(seconds):
            with closing(self._channel):
                self.returncode = self._channel.receive()["code"]
        return self.returncode

    def wait(self, seconds):
        if self.poll(seconds) is None:
            raise subprocess.TimeoutExpired(f"process {self.pid}", seconds)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def main(descriptor):
    with zygote._shared_imports(read := set()), deferring_scipy_signal():
        import_module("runner.engine.entry")
        import_module("runner.commands.train")
    requests = socket.socket(fileno=descriptor)
    Channel(requests).emit("imported", names=sorted(read))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        _fork(_watch, requests, *descriptors)
        for one in descriptors:
            os.close(one)
    os._exit(0)


def _fork(function, *arguments):
    if pid := os.fork():
        return pid
    code = 1
    try:
        code = function(*arguments) or 0
    except SystemExit as end:
        code = end.code
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _watch(requests, descriptor, stdout, stderr):
    """Be the command's parent, and report its pid and exit status."""
    requests.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    channel = Channel(socket.socket(fileno=descriptor))
    pid = _fork(_run, channel, channel.receive(), stdout, stderr)
    channel.emit("exit", code=os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _run(channel, request, stdout, stderr):
    os.setsid()
    for source, target in ((stdout, 1), (stderr, 2)):
        os.dup2(source, target)
        os.close(source)
    os.chdir(request["cwd"])
    sys.path.insert(0, request["cwd"])
    with channel.connection:
        channel.emit("started", pid=os.getpid())
    with closing(_Spawner()) as spawner.Spawner._kept:
        os.environ.clear()
        os.environ.update(request["environment"])
        return import_module("runner.cli").main(request["arguments"])


class _Spawner(spawner.Spawner):
    """Forks its zygote at once, while the process has one thread and none of a supervisor's files."""

    def __init__(self):
        super().__init__()
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._forked = _Zygote(_fork(self._serve, theirs))

    def _serve(self, requests):
        self._requests.close()
        os.setpgid(0, 0)
        for target in (1, 2):
            os.dup2(self._output.fileno(), target)
        zygote.main(requests.detach())

    def _start(self, variables):
        if self._zygote is not None:  # It has died.
            return super()._start(variables)
        self._environment = spawner._environment()
        return self._forked


class _Zygote(psutil.Process):
    """As much of a `Popen` as a spawner uses."""

    def poll(self):
        try:
            return None if self.status() != psutil.STATUS_ZOMBIE else 1
        except psutil.NoSuchProcess:
            return 1

    def send_signal(self, number):
        with suppress(psutil.NoSuchProcess):
            super().send_signal(number)

    def wait(self, seconds):
        try:
            return super().wait(seconds)
        except psutil.TimeoutExpired as error:
            raise subprocess.TimeoutExpired("the zygote", seconds) from error
