"""An elastic run under TF_CONFIG, and the ways in which its tasks leave and return."""

import json
from contextlib import suppress

import psutil

from tests.support.runs import is_alive, processes, records, wait_until
from tests.support.stand_ins.clusters import family, tf_config, wait_for

FAULTS = ("kill replica 0", "kill", "freeze", "cut")


class ElasticRun:
    """`launch(index, env)` starts a task at one of the `addresses`. Only `cut` needs the `hosts` that they run on."""

    def __init__(self, launch, addresses, hosts=()):
        self._launch, self._listed, self.hosts = launch, {"worker": addresses}, hosts
        self.tasks = {}

    def start(self, *indices):
        for index in indices:
            self.tasks[index] = self._launch(index, {"TF_CONFIG": tf_config(self._listed, "worker", index)})

    @property
    def first(self):
        return self.tasks[0]

    def last_line(self):
        return (records(self.first.folder) or [{"step": 0, "replicas": 0}])[-1]

    def wait_for_replicas(self, count):
        """Until so many have ended a step."""
        step = self.last_line()["step"]
        wait_for(self.first, lambda: (line := self.last_line())["step"] > step and line["replicas"] == count)

    def changes(self):
        summary = json.loads((self.first.folder / "summary.json").read_text())
        return [entry["change"] for entry in summary.get("membership", ())]

    def leave(self, fault, index):
        """Returns the call that brings the task back. Replica 0 comes back only under trainer.max_restarts."""
        if fault == "kill replica 0":
            (pid,) = (one["pid"] for one in processes(self.first.folder) if one["rank"] == 0)
            psutil.Process(pid).kill()
            return lambda: None
        if fault == "cut":
            self.hosts[index].cut()
            return self.hosts[index].heal
        victims = family(self.tasks[index])
        _each(victims, psutil.Process.suspend)  # So that none sees another die.
        if fault == "freeze":
            return lambda: _each(victims, psutil.Process.resume)
        _each(victims, psutil.Process.kill)
        wait_until(lambda: self.tasks[index].process.poll() is not None and not any(map(is_alive, victims)))
        return lambda: self.start(index)

    def leave_and_return(self, fault, index):
        """From all replicas to all replicas."""
        rank, earlier = 0 if fault == "kill replica 0" else index, len(self.changes())
        bring_back = self.leave(fault, index)
        wait_for(self.first, lambda: f"replica {rank} left" in self.changes()[earlier:])
        bring_back()
        wait_for(self.first, lambda: f"replica {rank} joined" in self.changes()[earlier:])
        self.wait_for_replicas(len(self.tasks))


def _each(victims, action):
    for victim in victims:
        with suppress(psutil.NoSuchProcess):
            action(victim)
