"""A real Slurm of three nodes on this host, in network and process namespaces of its own."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.runs import DEADLINE, Result, wait_until

PROGRAMS = ("munged", "mungekey", "slurmctld", "slurmd", "srun", "ip", "unshare", "nsenter")
# When the first process of these namespaces ends, the kernel ends every daemon and job in them.
ISOLATED = ("unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc")
CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.sock
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool/%n
SlurmctldPidFile={home}/ctld.pid
SlurmdPidFile={home}/%n.pid
SlurmctldLogFile={home}/ctld.log
SlurmdLogFile={home}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
KillWait=30
MaxArraySize=3
NodeName=n[1-3] NodeHostname={host} NodeAddr=127.0.0.1 Port=[17001-17003] CPUs=2
PartitionName=p Nodes=ALL Default=YES State=UP
"""
# Slurm resolves no address while 127.0.0.1 is the only one. The last line ends when the tests do, however they end.
START = """\
ip link set lo up
ip address add 127.0.0.2/8 dev lo
mungekey -c -k "$PWD/key"
munged --force --key-file="$PWD/key" --socket="$PWD/munge.sock" \
    --pid-file="$PWD/munge.pid" --log-file="$PWD/munge.log" --seed-file="$PWD/munge.seed"
slurmctld
for node in n1 n2 n3; do slurmd -N $node; done
touch started
read _
"""


class Slurm:
    def __init__(self, home, holder):
        self.prefix = ["nsenter", f"--net=/proc/{holder.pid}/ns/net", "env", f"SLURM_CONF={home}/slurm.conf"]

    def call(self, *command, code=0, cwd=None, folder=None):
        done = subprocess.run(
            [*self.prefix, *map(str, command)],
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=DEADLINE,
        )
        return Result(done.returncode, done.stdout, done.stderr, folder).expect(code)

    def sbatch(self, cwd, options, *command):
        """Submit a script of one command, whose output goes to job.out. Returns the job's id."""
        (cwd / "job.sh").write_text(f"#!/bin/sh\n{shlex.join(command)}\n")
        fixed = ["--parsable", "--output=job.out", "--open-mode=append"]
        return self.call("sbatch", *fixed, *options, "job.sh", cwd=cwd).stdout.strip()

    def queue(self, field, *options):
        return self.call("squeue", "--noheader", "--array", f"--format={field}", *options).stdout.split()

    def state(self, job):
        return self.queue("%T", "--states=all", f"--jobs={job}")[0]

    def wait(self, job):
        wait_until(lambda: self.state(job) not in ("PENDING", "RUNNING", "COMPLETING"))
        return self.state(job)

    def release(self, job):
        """Slurm holds a requeued job back for two minutes. A few seconds let the nodes finish with its last start."""
        wait_until(lambda: self.state(job) == "PENDING")
        self.call("scontrol", "update", f"JobId={job}", "StartTime=now+4")

    def clear(self):
        if jobs := self.queue("%i"):
            self.call("scancel", "--signal=KILL", *jobs, code=None)
            wait_until(lambda: not self.queue("%i"))


def runner(*arguments):
    return [sys.executable, "-m", "runner", *map(str, arguments)]


@contextmanager
def started():
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        pytest.skip(f"Slurm needs {', '.join(missing)}")
    if os.geteuid():
        pytest.skip("Slurm's daemons need root")
    if (probe := subprocess.run([*ISOLATED, "true"], capture_output=True, text=True, timeout=DEADLINE)).returncode:
        pytest.skip(f"Slurm needs namespaces of its own: {probe.stderr.strip()}")
    # Not under pytest's folder, whose path may be too long for a socket.
    with tempfile.TemporaryDirectory(prefix="slurm-") as name:
        home = Path(name)
        for folder in ("state", "spool/n1", "spool/n2", "spool/n3"):
            (home / folder).mkdir(parents=True)
        (home / "slurm.conf").write_text(CONFIG.format(home=home, host=socket.gethostname().partition(".")[0]))
        (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        with (home / "start.log").open("w") as log:
            holder = subprocess.Popen(
                [*ISOLATED, "sh", "-ec", START],
                cwd=home,
                env={**os.environ, "SLURM_CONF": str(home / "slurm.conf")},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        try:
            wait_until(lambda: (home / "started").exists() or holder.poll() is not None)
            if holder.poll() is not None:
                pytest.skip(f"Slurm did not start: {(home / 'start.log').read_text()}")
            slurm = Slurm(home, holder)
            wait_until(lambda: slurm.call("sinfo", "-hN", "-o%T", code=None).stdout.split() == ["idle"] * 3)
            yield slurm
        finally:
            holder.stdin.close()
            holder.wait(DEADLINE)
