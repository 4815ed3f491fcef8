"""Reading torchrun's and a PyTorchJob's variables, and the faults that show before any training."""

import os
import socket
import time
from contextlib import nullcontext

import pytest

from runner.errors import InputError
from runner.plugins.clusters import Auto, kubeflow, torchrun, unjoined
from tests.support.stand_ins.clusters import LOOPBACK, free_addresses, tf_config

POD = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": "23456", "WORLD_SIZE": "3", "RANK": "0"}
TORCHRUN = {
    **POD,
    "TORCHELASTIC_RUN_ID": "job",
    "WORLD_SIZE": "6",
    "GROUP_WORLD_SIZE": "3",
    "LOCAL_WORLD_SIZE": "2",
    "LOCAL_RANK": "0",
}


@pytest.fixture
def describe(monkeypatch):
    def describe(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return describe


def test_torchrun_wins_over_the_pod_that_it_runs_in(describe):
    describe({**TORCHRUN, "RANK": "3", "LOCAL_RANK": "1", "TORCHELASTIC_RESTART_COUNT": "1"})
    found = Auto(interface=None, port=None).join({})
    assert found.counts == {"trainer.nodes": 3, "trainer.devices": 2}
    assert (found.tasks[found.index], found.first_device, found.restarted) == ("rank 3 on node 1", 1, True)
    assert 23456 not in found.ports
    assert Auto(interface=None, port=4000).join({}).ports == [4000]


def test_a_task_that_torchrun_may_have_sent_to_an_old_address_names_the_remedy(train, describe):
    port = free_addresses(1)[0].rpartition(":")[2]
    describe({**TORCHRUN, "RANK": "3", "TORCHELASTIC_USE_AGENT_STORE": "True"})
    failed = train("strategy=ddp", f"cluster.port={port}", "trainer.timeout=1", code=1)
    assert "was not reached" in failed.stderr
    assert "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1" in failed.stderr


def test_unequal_nodes_count_as_one_for_each_task():
    found = torchrun.read({**TORCHRUN, "WORLD_SIZE": "5"}, {})
    assert found.counts == {"trainer.nodes": 5, "trainer.devices": 1}


@pytest.mark.parametrize("other", [{"TORCHELASTIC_RUN_ID": "other"}, {"MASTER_PORT": "23457"}])
def test_tasks_of_one_torchrun_share_a_token_that_another_lacks(other):
    first, second, stranger = (torchrun.read({**TORCHRUN, **change}, {}) for change in ({}, {"RANK": "1"}, other))
    assert (first.token, first.ports) == (second.token, second.ports)
    assert first.token != stranger.token


@pytest.mark.parametrize(
    ("variables", "wanted", "devices"),
    [
        ({}, {}, 1),
        ({"PET_NPROC_PER_NODE": "auto", "PET_NNODES": "3"}, {"trainer.devices": 4}, 4),
        ({"PET_NPROC_PER_NODE": "2", "PET_NNODES": "3", "WORLD_SIZE": "6"}, {}, 2),
        ({"PET_NPROC_PER_NODE": "2", "WORLD_SIZE": "6"}, {}, 2),
    ],
)
def test_a_pod_is_a_node(variables, wanted, devices):
    found = kubeflow.read({**POD, "RANK": "2", **variables}, wanted)
    assert found.counts == {"trainer.nodes": 3, "trainer.devices": devices}
    assert (found.tasks[found.index], found.ports) == ("rank 2 (worker 1)", [23456])


def test_a_master_that_is_told_localhost_meets_its_workers():
    master = kubeflow.read({**POD, "MASTER_ADDR": "localhost", "HOSTNAME": "job-master-0"}, {})
    assert (master.token, master.bind) == (kubeflow.read({**POD, "MASTER_ADDR": "job-master-0"}, {}).token, "")


@pytest.mark.parametrize("variables", [POD, TORCHRUN], ids=["env", "torchrun"])
def test_tasks_that_meet_on_localhost_listen_on_loopback_alone(describe, variables):
    describe({**variables, "MASTER_ADDR": "localhost"})
    assert joined().bind == "127.0.0.1"


@pytest.mark.parametrize(
    ("variables", "overrides", "named"),
    [
        (TORCHRUN, ["trainer.nodes=2"], "trainer.nodes=2 is set, and torchrun gives 3"),
        (TORCHRUN, ["trainer.devices=1"], "trainer.devices=1 is set, and torchrun gives 2"),
        ({**TORCHRUN, "RANK": "6"}, [], "RANK=6 must be a whole number below 6"),
        (POD, ["trainer.nodes=4"], "trainer.nodes=4 is set, and the PyTorchJob gives 3"),
        ({**POD, "PET_NPROC_PER_NODE": "3"}, ["trainer.devices=2"], "devices=2 is set, and the PyTorchJob gives 3"),
        ({**POD, "MASTER_PORT": "70000"}, [], "MASTER_PORT=70000"),
        ({**POD, "WORLD_SIZE": "many"}, [], "WORLD_SIZE=many"),
        (POD, ["cluster.interface=absent0"], "cluster.interface=absent0 does not exist"),
        ({"TF_CONFIG": tf_config({"worker": ["localhost:9", "127.0.0.1:9"]}, "worker")}, [], "127.0.0.1:9 twice"),
    ],
)
def test_a_conflict_is_refused_by_name_and_leaves_no_folder(train, describe, variables, overrides, named):
    describe(variables)
    refused = train("strategy=ddp", *overrides, code=2)
    assert named in refused.stderr
    assert not refused.folder.exists()


@pytest.mark.parametrize("setting", [False, True])
def test_a_chosen_port_that_is_taken_is_named(train, describe, setting):
    with socket.create_server((LOOPBACK, 0)) as taken:
        port = taken.getsockname()[1]
        describe({**POD, "MASTER_PORT": free_addresses(1)[0].rpartition(":")[2] if setting else str(port)})
        refused = train("strategy=ddp", *[f"cluster.port={port}"] * setting, code=2)
    assert f"Port {port} " in refused.stderr
    assert "is taken" in refused.stderr
    assert not refused.folder.exists()


@pytest.mark.parametrize("rank", ["0", "1"])
def test_a_pod_waits_for_a_pending_one_beyond_the_timeout_and_not_for_ever(train, describe, rank):
    describe({**POD, "RANK": rank, "MASTER_PORT": free_addresses(1)[0].rpartition(":")[2]})
    assert joined().start_timeout is None
    describe({"KUBERNETES_SERVICE_HOST": LOOPBACK})
    assert joined().start_timeout >= 3600
    began = time.monotonic()
    failed = train("strategy=ddp", "trainer.timeout=2", "cluster.start_timeout=3", code=1)
    assert "cluster.start_timeout=3 s" in failed.stderr and time.monotonic() - began > 3


SRUN = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_NTASKS": "4",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
}


def joined(wanted=None):
    return Auto(interface=None, port=None).join(wanted or {})


def test_the_variables_that_enroot_copies_from_slurm_are_no_pytorchjob(describe):
    describe({**SRUN, **POD, "WORLD_SIZE": "4", "RANK": "3", "LOCAL_RANK": "1"})
    found = joined()
    assert (found.job_id, found.index, found.first_device) == ("slurm-7", 3, 1)
    assert found.counts == {"trainer.nodes": 2, "trainer.devices": 2}


def test_a_launcher_that_srun_starts_numbers_its_own_tasks(describe):
    describe({**SRUN, **POD, "WORLD_SIZE": "8", "RANK": "3"})
    assert len(joined().tasks) == 8


TRAINJOB = {
    "PET_NNODES": "3",
    "PET_NPROC_PER_NODE": "2",
    "PET_NODE_RANK": "2",
    "PET_MASTER_ADDR": "job-node-0-0.job",
    "PET_MASTER_PORT": "29500",
}
ELASTIC = {"PET_NNODES": "3:3", "PET_RDZV_ENDPOINT": "job-worker-0:23456", "HOSTNAME": "job-worker-2"}


@pytest.mark.parametrize(
    ("variables", "first", "place", "devices"),
    [
        (TRAINJOB, {"PET_NODE_RANK": "0"}, ("job-node-0-0.job", [29500]), 2),
        ({**TRAINJOB, "PET_NPROC_PER_NODE": "auto"}, {"PET_NODE_RANK": "0"}, ("job-node-0-0.job", [29500]), 4),
        (ELASTIC, {"HOSTNAME": "job-worker-0"}, ("job-worker-0", [23456]), 4),
    ],
)
def test_pods_with_pet_variables_alone_meet(describe, variables, first, place, devices):
    describe({**variables, "KUBERNETES_SERVICE_HOST": LOOPBACK})
    last = joined({"trainer.devices": 4})
    assert (last.index, (last.host, last.ports)) == (2, place)
    assert last.counts == {"trainer.nodes": 3, "trainer.devices": devices}
    describe(first)
    assert (joined().index, joined().token, joined().job_id) == (0, last.token, f"kubeflow-{place[0]}")


@pytest.mark.parametrize("job", [TRAINJOB, {**POD, "PET_NNODES": "3"}], ids=["TrainJob", "PyTorchJob"])
@pytest.mark.parametrize(
    ("word", "gpus", "wanted", "devices"),
    [
        ("auto", "0,1,2,3", {}, 4),
        ("gpu", "0,1,2", {}, 3),
        ("cpu", "0", {}, 5),
        ("auto", "", {}, 1),
        ("auto", "0,1,2,3", {"trainer.devices": 1}, 1),
    ],
)
def test_a_pod_counts_its_devices_where_it_is_given_a_word(describe, monkeypatch, job, word, gpus, wanted, devices):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(5)), raising=False)
    describe({**job, "PET_NPROC_PER_NODE": word, "CUDA_VISIBLE_DEVICES": gpus})
    assert joined(wanted).replicas == [devices] * 3


def test_a_pod_that_lacks_the_gpus_that_it_is_to_count_is_refused(describe):
    describe({**TRAINJOB, "PET_NPROC_PER_NODE": "gpu", "CUDA_VISIBLE_DEVICES": ""})
    with pytest.raises(InputError, match="has no GPU"):
        joined()


@pytest.mark.parametrize(("cores", "notices"), [(1, 1), (2, 0)])
def test_replicas_that_outnumber_a_tasks_cores_are_noticed(train, describe, monkeypatch, cores, notices):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)), raising=False)
    describe({**SRUN, "SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_STEP_NODELIST": LOOPBACK})
    run = train("strategy=ddp", "trainer.devices=2", "trainer.max_steps=1")
    assert run.output.count("2 replicas share 1 CPU core") == run.output.count("--cpus-per-task") == notices


@pytest.mark.parametrize(
    "change", [{"PET_NNODES": "2:4"}, {**POD, "PET_NNODES": "2:4"}, {"PET_NNODES": "2"}, {"HOSTNAME": "a-node"}]
)
def test_pods_that_cannot_be_numbered_are_sent_to_torchrun(describe, change):
    describe(ELASTIC | change)
    with pytest.raises(InputError, match="torchrun -m runner"):
        joined()
    describe(TORCHRUN)
    assert joined().name == "torchrun"


@pytest.mark.slow
def test_the_pods_of_a_trainjob_train_one_run(launch, train):
    experiment, port = ["batch.slices=2", "trainer.max_steps=4"], free_addresses(1)[0].rpartition(":")[2]
    job = {"PET_NNODES": "2", "PET_MASTER_ADDR": LOOPBACK, "PET_MASTER_PORT": port}
    pods = [launch(*experiment, "strategy=ddp", env={**job, "PET_NODE_RANK": rank}) for rank in "01"]
    first, second = (pod.wait() for pod in pods)
    assert (first.summary["replicas"], first.fingerprint) == (2, train(*experiment).fingerprint)
    assert not second.folder.exists()


@pytest.mark.parametrize(
    ("variables", "finding"),
    [
        ({"LSB_MCPU_HOSTS": "a 4 b 2 "}, "LSF gave this job 2 hosts"),
        ({"LSB_MCPU_HOSTS": "a 4"}, None),
        ({"PBS_NODEFILE": "several"}, "PBS gave this job 2 hosts"),
        ({"PBS_NODEFILE": "one"}, None),
        ({"PBS_NODEFILE": "absent", "PBS_NODENUM": "1"}, "PBS gave this job 2 hosts"),
        ({"PBS_NODEFILE": "absent"}, None),
        ({"SM_HOSTS": '["algo-1","algo-2","algo-3"]'}, "SageMaker gave this job 3 hosts"),
        ({"SM_HOSTS": '["algo-1"]'}, None),
        ({"SM_HOSTS": "algo-1"}, None),
        ({"NHOSTS": "2"}, "Grid Engine gave this job 2 hosts"),
        ({"NHOSTS": "1"}, None),
        ({"AWS_BATCH_JOB_NUM_NODES": "4"}, "AWS Batch gave this job 4 hosts"),
        ({"MASTER_ADDR": "a", "WORLD_SIZE": "2", "NODE_RANK": "1"}, "WORLD_SIZE=2 is set without RANK"),
        ({"WORLD_SIZE": "1"}, None),
        ({"RAY_JOB_CONFIG_JSON_ENV_VAR": "{}"}, "This is a Ray job"),
    ],
)
def test_a_scheduler_with_several_hosts_is_refused(tmp_path, monkeypatch, variables, finding):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "several").write_text("a\na\nb\n")
    (tmp_path / "one").write_text("a\na\n")
    with pytest.raises(InputError, match=f"(?s){finding}.*torchrun.*cluster=local") if finding else nullcontext():
        unjoined.refuse(variables)


def test_only_a_task_that_joins_nothing_is_refused(describe):
    describe({"LSB_MCPU_HOSTS": "a 1 b 1"})
    with pytest.MonkeyPatch.context() as patch:
        for name, value in TORCHRUN.items():
            patch.setenv(name, value)
        assert joined()
    with pytest.raises(InputError, match="would train alone"):
        joined()
