"""Reading Slurm's variables, and what a user without Slurm is told. Nothing here needs Slurm."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from runner.errors import InputError
from runner.plugins.clusters.slurm import expand, read
from tests.support.runs import DEADLINE

JOB = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "3", "SLURM_PROCID": "0", "SLURM_JOB_NODELIST": "127.0.0.[1-3]"}
SUBMIT = ["-m", "hydra/launcher=submitit_slurm", "seed=1,2"]


def step(tasks, nodes, **others):
    """The nodes' names are addresses, so nothing is looked up."""
    own = {"STEP_ID": 0, "STEP_NUM_TASKS": tasks, "STEP_NODELIST": f"127.0.0.[1-{nodes}]", **others}
    return JOB | {f"SLURM_{name}": str(value) for name, value in own.items()}


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("a", "a"),
        ("a,b-1.lab", "a b-1.lab"),
        ("a[08-10,7],b", "a08 a09 a10 a7 b"),
        ("n[9-11]", "n9 n10 n11"),
        ("r[1-2]n[01,03]-ib", "r1n01-ib r1n03-ib r2n01-ib r2n03-ib"),
    ],
)
def test_host_lists(text, names):
    assert expand(text) == names.split()


@pytest.mark.parametrize(
    ("environment", "wanted", "nodes", "devices", "replicas"),
    [
        (step(3, 3), {}, 3, 1, [1, 1, 1]),
        (step(2, 2), {"trainer.devices": 4}, 2, 4, [4, 4]),
        (step(2, 2, GPUS_ON_NODE=8), {}, 2, 8, [8, 8]),
        (step(4, 2, GPUS_ON_NODE=2), {}, 2, 2, [1, 1, 1, 1]),
        (step(3, 2), {}, 3, 1, [1, 1, 1]),
        (step(1, 1), {"trainer.devices": 2}, 1, 2, [2]),
    ],
    ids=["per node", "devices set", "the node's GPUs", "per device", "uneven", "a part of the job"],
)
def test_counts_come_from_the_step(environment, wanted, nodes, devices, replicas):
    placement = read(environment, wanted)
    assert placement.counts == {"trainer.nodes": nodes, "trainer.devices": devices}
    assert placement.replicas == replicas


def test_a_task_knows_its_place_and_meets_only_its_own_step():
    first, last = read(step(4, 2), {}), read(step(4, 2, PROCID=3, LOCALID=1), {})
    assert (last.index, last.first_device, last.host) == (3, 1, "127.0.0.1")
    assert (last.token, last.ports) == (first.token, first.ports)
    others = [read(step(4, 2, **{name: 1}), {}) for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT")]
    assert len({one.token for one in (first, *others)}) == 4
    assert (others[2].job_id, others[2].restarted, first.restarted) == (first.job_id, True, False)


@pytest.mark.parametrize("environment", [JOB, JOB | {"SLURM_STEP_ID": "4294967290"}], ids=["sbatch", "salloc"])
def test_a_script_or_shell_is_no_started_task(environment):
    placement = read(environment, {"trainer.nodes": 2, "trainer.devices": 2})
    assert (placement.replicas, placement.counts) == ([4], {})


def test_no_job_is_no_cluster_and_a_wrong_number_is_named():
    assert read({"SLURM_CONF": "slurm.conf"}, {}) is None
    with pytest.raises(InputError, match="SLURM_PROCID=2 must be a whole number below 2"):
        read(step(2, 2, PROCID=2), {})


@pytest.mark.parametrize(("prelude", "is_alone"), [("", False), ("os.login_tty(os.openpty()[1]);", True)])
def test_the_shell_of_srun_pty_is_alone_and_the_tasks_started_from_it_are_not(prelude, is_alone):
    code = f"import os; from runner.plugins.clusters.slurm import read; {prelude}"
    code += "os._exit(10 + (read(os.environ, {}) is None))"
    environment = os.environ | step(2, 2, PTY_PORT=1)
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, start_new_session=not prelude, timeout=DEADLINE
    )
    assert done.returncode == 10 + is_alone


def test_a_sweep_without_the_extra_says_how_to_install_it(tmp_path):
    installed, others = Path(sysconfig.get_path("purelib")), tmp_path / "packages"
    others.mkdir()
    for path in installed.iterdir():
        if "submitit" not in path.name and path.name != "hydra_plugins":
            (others / path.name).symlink_to(path)
    code = f"import runpy, site; site.addsitedir({str(others)!r}); runpy.run_module('runner', run_name='__main__')"
    done = subprocess.run(
        [sys.executable, "-S", "-c", code, *SUBMIT], cwd=tmp_path, capture_output=True, text=True, timeout=DEADLINE
    )
    assert done.returncode == 2, done.stderr
    assert "pip install '.[slurm]'" in done.stderr


def test_a_sweep_without_sbatch_is_refused_and_writes_nothing(command, tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "sbatch, which is not on the PATH" in command(*SUBMIT, code=2).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("overrides", "cpus"),
    [
        (["trainer.devices=4", "trainer.loader_workers=2"], "--cpus-per-task=12"),
        (["hydra.launcher.gpus_per_node=4", "trainer.threads=2"], "--cpus-per-task=8"),
        (["hydra.launcher.gpus_per_node=4", "hydra.launcher.tasks_per_node=4"], "--cpus-per-task=1"),
        (["trainer.devices=4", "hydra.launcher.cpus_per_task=3"], "--cpus-per-task=3"),
        (["hydra.launcher.gpus_per_node=4", "hydra.launcher.cpus_per_gpu=5"], "--cpus-per-gpu=5"),
    ],
)
def test_a_submitted_job_asks_for_the_cpus_of_its_replicas(command, tmp_path, monkeypatch, overrides, cpus):
    pytest.importorskip("submitit")
    for name in ("sbatch", "srun"):  # It keeps the script, and refuses the job.
        (tmp_path / name).write_text(f'#!/bin/sh\ncp "$1" {tmp_path}/script\nexit 1\n')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    command(*SUBMIT, "logger=none", "strategy=ddp", "trainer.nodes=2", *overrides, code=1)
    assert re.findall(r"#SBATCH (--cpus\S+)", (tmp_path / "script").read_text()) == [cpus]


def test_tasks_are_counted_from_the_first_node_wherever_slurm_begins():
    def placed(rank, node, local):
        own = step(5, 3, PROCID=rank, LOCALID=local, STEP_TASKS_PER_NODE="2(x2),1")
        return read(own | {"SLURMD_NODENAME": f"127.0.0.{node}"}, {})

    by_topology = [placed(rank, *place) for rank, place in enumerate([(3, 0), (1, 0), (1, 1), (2, 0), (2, 1)])]
    assert [one.index for one in by_topology] == [4, 0, 1, 2, 3]
    assert {(one.host, one.tasks[4]) for one in by_topology} == {("127.0.0.1", "task 4 on 127.0.0.3")}
