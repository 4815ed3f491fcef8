"""Clusters on loopback, whose tasks are each a `python -m runner` in a working folder of its own."""

import json
import socket
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.runs import wait_until

LOOPBACK = "127.0.0.1"
LOCAL_SSH = Path(__file__).with_name("local_ssh.sh")


def free_addresses(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [f"{LOOPBACK}:{one.getsockname()[1]}" for one in sockets]


def tf_config(cluster, role, index=0):
    return json.dumps({"cluster": cluster, "task": {"type": role, "index": index}})


class Cluster:
    """Cluster(launch, tmp_path, overrides, ps=1, worker=2) lists the tasks. The first role given leads."""

    def __init__(self, launch, root, overrides, **counts):
        self._launch, self.root, self.overrides = launch, root, overrides
        addresses = free_addresses(sum(counts.values()))
        self.port = int(addresses[0].rpartition(":")[2])
        self.listed = {role: [addresses.pop(0) for _ in range(count)] for role, count in counts.items()}
        self.brake = root / "brake"

    def name(self, role, index=0):
        return f"{role} {index} at {self.listed[role][index]}"

    def start(self, role, index=0, *overrides, warm=True):
        home = self.root / f"{role}-{index}"
        home.mkdir(exist_ok=True)
        env = {"TF_CONFIG": tf_config(self.listed, role, index), "BRAKE": str(self.brake), "TASK": home.name}
        return self._launch(*self.overrides, *overrides, env=env, cwd=home, folder=home / "run", warm=warm)

    def writers(self):
        """The tasks with anything in their working folder, beside the output that the test captures there."""
        return {path.parent.name for path in self.root.glob("*-[0-9]/*") if not path.name.startswith(".std")} - {
            path.name for path in self.root.glob("run-*")
        }

    @contextmanager
    def braked(self):
        """Slows a `Braked` model, so that the run outlasts what the block does to it."""
        self.brake.mkdir()
        yield
        self.brake.rename(self.root / "released")

    def wait_for_work(self, task, role, index=0):
        wait_for(task, (self.brake / f"{role}-{index}").exists)


def wait_for(task, condition):
    def holds():
        ended = task.process.poll() is not None
        met = condition()
        assert met or not ended, task.output
        return met

    wait_until(holds)


def family(task):
    return [psutil.Process(task.pid), *task.descendants()]


@contextmanager
def frozen(task):
    processes = family(task)
    try:
        for process in processes:
            process.suspend()
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()
