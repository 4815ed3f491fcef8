"""Which run a cluster's job takes up again: its own, wherever rank 0 now is, and never an earlier job's."""

import json
import time
from types import SimpleNamespace

import pytest

from runner.plugins.clusters import torchrun
from tests.support.runs import Result, records
from tests.support.stand_ins.clusters import LOOPBACK, family, free_addresses, wait_for
from tests.support.user_code.braked import Braked

SHORT = ["logger=none", "trainer.accelerator=cpu", "trainer.max_steps=2"]
ALONE = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": "23456", "WORLD_SIZE": "1", "RANK": "0"}
POD = {**ALONE, "KUBERNETES_SERVICE_HOST": LOOPBACK}
TORCHRUN = {**ALONE, "TORCHELASTIC_RUN_ID": "none", "GROUP_WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}
DRAWN = "0b6f2c1e-5d7a-4e3b-9c48-2f1a6d8e7b90"
SLURM = {"SLURM_JOB_ID": "7"}


def agent(monkeypatch, options="", pid=1, began=0.0):
    process = SimpleNamespace(pid=pid, create_time=lambda: began, cmdline=lambda: ["torchrun", *options.split()])
    monkeypatch.setattr(torchrun, "launcher", lambda variable: process)


@pytest.mark.parametrize(
    ("options", "variables", "name", "is_requeued"),
    [
        ("--rdzv-backend=c10d --rdzv-endpoint=a:29400", {}, "torchrun-a-29400", False),
        ("--rdzv_backend c10d --rdzv_endpoint a", {}, "torchrun-a", False),
        ("", {"PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": "job-worker-0:1"}, "torchrun-job-worker-0-1", False),
        ("", {"KUBERNETES_SERVICE_HOST": LOOPBACK, "PET_MASTER_ADDR": "job-node-0"}, "torchrun-job-node-0", False),
        ("--rdzv-backend=c10d --rdzv-endpoint=a:29400", SLURM, "slurm-7", True),
        ("--standalone", {**SLURM, "TORCHELASTIC_RUN_ID": DRAWN}, "slurm-7", True),
        ("--standalone", {"TORCHELASTIC_RUN_ID": DRAWN}, f"torchrun-{DRAWN}", False),
        ("--rdzv-id=7", {**SLURM, "TORCHELASTIC_RUN_ID": "7"}, "torchrun-7", True),
        (f"--rdzv-id={DRAWN}", {**SLURM, "TORCHELASTIC_RUN_ID": DRAWN}, f"torchrun-{DRAWN}", False),
    ],
)
def test_every_agent_of_torchrun_gives_the_job_one_name(monkeypatch, options, variables, name, is_requeued):
    for pid in (1, 2):
        agent(monkeypatch, options, pid)
        found = torchrun.read(TORCHRUN | variables, {})
        assert (found.job_id, bool(found.requeue)) == (name, is_requeued)


@pytest.mark.parametrize("options", ["--rdzv-endpoint=a:29400", "--rdzv-backend=c10d --rdzv-endpoint=localhost:0"])
def test_where_rank_0_cannot_move_each_torchrun_is_a_new_job(monkeypatch, options):
    names = set()
    for pid in (1, 2):
        agent(monkeypatch, options, pid)
        names.add(torchrun.read(TORCHRUN, {}).job_id)
    assert len(names) == 2


@pytest.fixture
def start(command, monkeypatch, tmp_path):
    """Start a job's only task. Returns its outcome, and the ids of all runs by folder."""

    def start(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        done = command(*SHORT)
        return done, {path: Result(0, "", "", path).summary["id"] for path in sorted(tmp_path.glob("outputs/*"))}

    return start


@pytest.mark.slow
def test_a_job_applied_again_trains_again_and_its_restart_finds_the_new_run(start):
    start(POD)
    _, runs = start(POD)
    first, second = runs
    assert second.name == f"{first.name}-2"
    summary = Result(0, "", "", second).summary
    assert (summary["status"], summary["steps"]) == ("finished", 2)

    # As a pod leaves it that is killed after its last checkpoint.
    (second / "summary.json").write_text(json.dumps(summary | {"status": "running"}))
    restarted, later = start(POD)
    assert later == runs
    assert f"{second.name} is this job's unfinished run" in restarted.stdout
    assert Result(0, "", "", second).fingerprint == summary["fingerprint"]


@pytest.mark.slow
def test_a_job_with_an_id_of_its_own_trains_once(start):
    _, runs = start(POD | {"LOCKSTEP_JOB_ID": "a"})
    restarted, later = start({})
    assert (later, "This run is finished" in restarted.stdout) == (runs, True)
    assert len(start({"LOCKSTEP_JOB_ID": "b"})[1]) == 2


@pytest.mark.slow
def test_a_restart_names_a_missing_folder_and_takes_no_earlier_jobs_result(start, monkeypatch):
    agent(monkeypatch)
    lost, runs = start(TORCHRUN | {"TORCHELASTIC_RUN_ID": "digits", "TORCHELASTIC_RESTART_COUNT": "1"})
    assert "training begins at step 0" in lost.stderr
    assert start({})[1] == runs
    agent(monkeypatch, began=time.time())
    assert len(start({})[1]) == 2


@pytest.mark.slow
def test_torchrun_without_an_id_resumes_when_rank_0_moves_to_another_agent(launch, train, tmp_path):
    experiment = [f"model._target_={Braked.__module__}.Braked", "batch.slices=2", *SHORT[:2], "trainer.max_steps=60"]
    experiment += ["trainer.log_every_n_steps=1", "trainer.checkpoint_every_n_steps=1"]
    (brake := tmp_path / "brake").mkdir()
    options = f"--nnodes=1:2 --max-restarts=2 --rdzv-backend=c10d --rdzv-endpoint={free_addresses(1)[0]}"

    def start(address, is_host):
        own = f"--local-addr={address} --rdzv-conf=is_host={is_host},keep_alive_interval=2,last_call_timeout=8"
        prefix = ["sh", "-c", f'exec "$0" -m torch.distributed.run {options} {own} "$@"']
        return launch(*experiment, "strategy=ddp", plain=True, prefix=prefix, env={"BRAKE": str(brake), "TASK": "any"})

    # Ranks follow the order of the addresses.
    first, survivor = start("127.0.0.1", is_host=0), start("127.0.0.2", is_host=1)
    wait_for(first, lambda: any(len(records(folder)) > 2 for folder in tmp_path.glob("outputs/*")))
    assert "Layout" in first.output
    for process in family(first):
        process.kill()
    brake.rename(tmp_path / "released")
    assert "Resuming from step" in survivor.wait().stdout
    (folder,) = tmp_path.glob("outputs/*")
    assert Result(0, "", "", folder).fingerprint == train(*experiment).fingerprint
