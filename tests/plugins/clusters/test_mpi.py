"""Reading mpirun's variables, and a run under whichever mpirun is installed."""

import os
import shutil
import subprocess
import sys

import pytest

from runner.errors import InputError
from runner.plugins.clusters import Auto, mpi
from tests.support.runs import DEADLINE

MEETING = {"MASTER_ADDR": "a", "MASTER_PORT": "29500"}
SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "SLURM_PROCID": "1"}


def open_mpi(rank, size, local_rank, local_size):
    values = {"RANK": rank, "SIZE": size, "LOCAL_RANK": local_rank, "LOCAL_SIZE": local_size}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in values.items()}


def mpich(rank, size, local_rank, local_size):
    values = {"PMI_RANK": rank, "PMI_SIZE": size, "MPI_LOCALRANKID": local_rank, "MPI_LOCALNRANKS": local_size}
    return {name: str(value) for name, value in values.items()}


def cray(rank, size, local_rank, local_size):
    values = {"RANK": rank, "SIZE": size, "LOCAL_RANK": local_rank, "LOCAL_SIZE": local_size}
    return {f"PMI_{name}": str(value) for name, value in values.items()}


@pytest.mark.parametrize("task", [open_mpi, mpich, cray])
class TestEach:
    def test_tasks_on_one_host_meet_on_loopback(self, task):
        found = mpi.read(task(2, 3, 2, 3) | MEETING, {})
        assert (found.index, found.first_device, found.host, found.bind) == (2, 2, "127.0.0.1", "127.0.0.1")
        assert found.counts == {"trainer.nodes": 1, "trainer.devices": 3}

    def test_hosts_with_unequal_shares_agree(self, task):
        first, last = (mpi.read(one | MEETING, {}) for one in (task(0, 3, 0, 2), task(2, 3, 0, 1)))
        assert first.counts == last.counts == {"trainer.nodes": 3, "trainer.devices": 1}
        assert (last.host, last.ports, last.token) == ("a", [29500], first.token)

    def test_the_only_task_of_a_host_starts_its_devices(self, task):
        assert mpi.read(task(1, 2, 0, 1) | MEETING, {"trainer.devices": 4}).replicas == [4, 4]

    def test_several_hosts_need_an_address_and_one_task_needs_nothing(self, task):
        with pytest.raises(InputError, match=r"MASTER_ADDR.THAT_HOST"):
            mpi.read(task(0, 4, 0, 2), {})
        assert mpi.read(task(0, 1, 0, 1), {}) is None


def test_the_launcher_is_found_behind_a_script():
    code = "from runner.plugins.clusters.rendezvous import launcher; print(launcher('PMI_RANK').pid)"
    script = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", code]
    assert int(subprocess.check_output(script, env=os.environ | {"PMI_RANK": "0"}, timeout=DEADLINE)) == os.getpid()


def test_two_jobs_on_one_host_do_not_mix():
    ours, theirs = (mpi.read(open_mpi(0, 2, 0, 2) | {"PMIX_NAMESPACE": name}, {}) for name in "ab")
    assert ours.token != theirs.token


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ({"PMI_RANK": "1", "PMI_SIZE": "2"}, "Slurm job 7"),
        (cray(1, 2, 1, 2), "Slurm job 7"),
        (mpich(1, 2, 0, 1), "Slurm job 7"),
        (mpich(3, 4, 1, 2) | MEETING, "mpirun"),
        (open_mpi(1, 2, 1, 2), "mpirun"),
    ],
    ids=["srun --mpi=pmi2", "srun on a Cray", "as srun numbers them", "more than srun started", "one host"],
)
def test_inside_slurm_whoever_started_the_tasks_numbers_them(monkeypatch, variables, name):
    for key, value in (SRUN | variables).items():
        monkeypatch.setenv(key, value)
    found = Auto(interface=None, port=None).join({})
    assert (found.name, found.job_id, found.requeue) == (name, "slurm-7", ["scontrol", "requeue", "7"])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs mpirun")
def test_mpirun_trains_one_run(launch, train):
    experiment = ["batch.slices=2", "trainer.max_steps=4"]
    allowed = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    prefix = ["mpirun", "-n", "2", "-host", "localhost:2"]
    run = launch(*experiment, "strategy=ddp", prefix=prefix, env=allowed).wait()
    assert "2 tasks of mpirun" in run.stdout
    assert (run.summary["replicas"], run.fingerprint) == (2, train(*experiment).fingerprint)
