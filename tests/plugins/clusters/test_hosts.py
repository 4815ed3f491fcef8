"""Runs on three separate hosts, started there or over ssh from a fourth. Each host's own name is loopback to it."""

import json
import re
import shutil
import signal
from contextlib import ExitStack

import pytest

from tests.support.runs import Command, processes, records, wait_until
from tests.support.stand_ins import hosts as network
from tests.support.stand_ins.clusters import tf_config, wait_for
from tests.support.user_code.braked import Braked

pytestmark = pytest.mark.slow

STEPS = 200
CNN = [
    f"model._target_={Braked.__module__}.Braked",
    *["optimizer=adam", "batch.size=24", "batch.slices=3", f"trainer.max_steps={STEPS}", "trainer.log_every_n_steps=1"],
    *["trainer.checkpoint_every_n_steps=25", "logger=none", "trainer.accelerator=cpu"],
]
DDP = [*CNN, "strategy=ddp"]
HERE = "hydra.run.dir=run"


@pytest.fixture
def everyone(tmp_path):
    with ExitStack() as stack:
        try:
            made = stack.enter_context(network.hosts(tmp_path / "net", 4))
        except network.UnavailableError as error:
            pytest.skip(str(error))
        for host in made:
            host.env.update(BRAKE=tmp_path / "brake", TASK=host.name)
        yield made


@pytest.fixture
def hosts(everyone):
    return everyone[:3]


@pytest.fixture
def ssh(everyone, hosts):
    try:
        for host in hosts:
            host.start_sshd()
    except network.UnavailableError as error:
        pytest.skip(str(error))
    desk = everyone[3]
    cluster = ["cluster=ssh", "cluster.hosts=[host0,host1,host2]", f"cluster.command=[ssh,-F,'{desk.root}/ssh_config']"]
    return lambda *overrides, **options: desk.launch(*cluster, *overrides, **options)


@pytest.fixture
def brake(tmp_path):
    """The model is slow until this folder is moved away."""
    (tmp_path / "brake").mkdir()
    return tmp_path / "brake"


def release(brake):
    brake.rename(brake.with_name("released"))


@pytest.fixture
def fingerprint(train):
    return lambda *overrides: train(*CNN, *overrides).fingerprint


def writers(hosts):
    """Working folders are also homes, where libraries keep hidden caches."""
    return [host.name for host in hosts if any(not path.name.startswith(".") for path in host.folder.iterdir())]


def last_step(folder):
    return max((record["step"] for record in records(folder)), default=0)


def advance(task, folder, steps=3):
    goal = last_step(folder) + steps
    wait_for(task, lambda: last_step(folder) >= goal)


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def pod(rank, port=23456):
    variables = {"MASTER_ADDR": "host0", "MASTER_PORT": port, "WORLD_SIZE": 3, "RANK": rank}
    return {name: str(value) for name, value in variables.items()}


def wait_until_idle(hosts):
    wait_until(lambda: not any(host.work() for host in hosts), 60)


def test_hosts_without_a_secret_are_refused_unless_the_network_is_trusted(hosts, fingerprint):
    def pair(*overrides):
        variables = [pod(rank) | {"WORLD_SIZE": "2"} for rank in (0, 1)]
        return [host.launch(*DDP, HERE, *overrides, env=env) for host, env in zip(hosts, variables, strict=False)]

    for host in hosts:
        del host.env["LOCKSTEP_SECRET"]
    for task in pair():
        assert re.search("LOCKSTEP_SECRET.*cluster.trusted_network=true", task.wait(2).stderr)
    first, second = pair("cluster.trusted_network=true", "trainer.max_steps=2")
    assert second.wait(0) and first.wait(0).fingerprint == fingerprint("trainer.max_steps=2")


def test_a_run_over_ssh_survives_every_way_of_losing_its_terminal(ssh, hosts, brake, fingerprint):
    name = 'run $(touch a); `touch b` & "c" > d'
    there, resume = hosts[0].folder / name, f"resume='{name}'"
    task = ssh(*DDP, f"hydra.run.dir='{name}'", folder=name)
    advance(task, there)
    task.process.send_signal(signal.SIGINT)
    stopped = task.wait(130)
    wait_until_idle(hosts)
    assert stopped.summary == summary(there)
    assert list((stopped.folder / "checkpoints").glob(f"*{last_step(there)}*"))

    shutil.rmtree(there)  # The terminal's copy is enough.
    task = ssh(resume, folder=name)
    wait_for(task, lambda: last_step(there) > last_step(task.folder))
    task.process.kill()
    wait_until_idle(hosts)

    task = ssh(resume, folder=name)
    advance(task, there)
    next(child for child in task.descendants() if "host0" in child.cmdline()).kill()
    assert "host host0 was lost" in task.wait(1).stderr
    wait_until_idle(hosts)

    release(brake)
    run = ssh(resume, folder=name).wait(0)
    assert run.fingerprint == summary(there)["fingerprint"] == fingerprint()
    assert [record["step"] for record in run.records] == [record["step"] for record in records(there)]
    assert len(list(run.folder.rglob("*replica*.log"))) == 3
    assert [path.name for path in hosts[0].folder.glob("[!.]*")] == [name]
    assert writers(hosts) == ["host0"]


def test_ssh_names_a_host_with_other_data_and_one_that_is_unreachable(ssh, hosts):
    for host, rows in zip(hosts, (48, 48, 47), strict=True):
        (host.folder / "own.py").write_text(
            "import torch\n\ndef data():\n"
            f"    return dict(train=torch.utils.data.TensorDataset(torch.ones({rows}, 2), torch.arange({rows}) % 2))\n"
        )
    shutil.copy(hosts[0].folder / "own.py", hosts[0].root / "host3")
    refused = ssh("strategy=ddp", "data._target_=own.data", "batch.size=6", "logger=none", HERE).wait(1)
    assert re.search(r"on host2\b.* has different data .* 47 rows .* 48 rows", refused.stderr), refused.stderr
    assert not records(hosts[0].folder / "run")
    wait_until_idle(hosts)

    hosts[1].cut()
    silent = ssh(*DDP, "trainer.timeout=5").wait(1)
    assert "Waiting for ssh to reach" in silent.stdout
    assert "host host1" in silent.stderr
    wait_until_idle(hosts)


def test_ssh_shows_why_a_host_did_not_reach_the_first(ssh, hosts):
    # The hosts are told an address that is not the first one's.
    failed = ssh(*DDP, HERE, "trainer.timeout=8", f"cluster.address={hosts[2].address()}").wait(1)
    assert f"host host0 was not reached at {hosts[2].address()}" in failed.stderr
    wait_until_idle(hosts)


def test_a_cut_link_to_the_first_host_is_named_at_the_terminal(ssh, hosts, brake):
    task = ssh(*DDP, HERE, "trainer.timeout=40")
    advance(task, hosts[0].folder / "run", 1)
    hosts[0].cut()
    failed = task.wait(1)
    assert "host host0 was lost: it has been silent for trainer.timeout=40 s" in failed.stderr
    assert "resume=run" in failed.stderr
    wait_until_idle(hosts)


def test_static_torchrun_trains_over_the_chosen_interface(hosts, fingerprint):
    options = ["--nnodes=3", "--nproc-per-node=1", "--master-addr=host0", "--master-port=29500"]
    tasks = [
        host.launch(*DDP, HERE, "cluster.interface=eth1", torchrun=[*options, f"--node-rank={rank}"])
        for rank, host in enumerate(hosts)
    ]
    run, *_ = (task.wait(0) for task in tasks)
    assert run.fingerprint == fingerprint()
    assert writers(hosts) == ["host0"]
    # Every step, a replica must send at least its share of a gradient.
    least = STEPS * sum(weight.nbytes for weight in run.weights.values()) // len(hosts)
    assert all(host.traffic("eth1")[1] > least for host in hosts)


def test_elastic_torchrun_resumes_by_itself_after_a_killed_replica(hosts, brake, fingerprint):
    options = ["--nnodes=3", "--max-restarts=3", "--rdzv-backend=c10d", "--rdzv-endpoint=host0:29400", "--rdzv-id=job"]
    tasks = [
        host.launch(
            *DDP,
            "trainer.checkpoint_every_n_steps=2",
            torchrun=[*options, f"--local-addr={host.address()}", f"--rdzv-conf=is_host={int(not rank)}"],
        )
        for rank, host in enumerate(hosts)
    ]
    wait_for(tasks[0], lambda: list(hosts[0].folder.glob("outputs/*/metrics.jsonl")))
    (folder,) = hosts[0].folder.glob("outputs/*")
    advance(tasks[0], folder)
    first = summary(folder)["id"]
    tasks[2].descendants()[-1].kill()
    release(brake)
    outputs = [task.wait(0).output for task in tasks]
    assert "replica 2 (on host2" in outputs[0]
    assert "Resuming from step" in outputs[0]
    assert (summary(folder)["id"], summary(folder)["fingerprint"]) == (first, fingerprint())
    assert list(hosts[0].folder.glob("outputs/*")) == [folder]
    assert writers(hosts) == ["host0"]


@pytest.mark.skipif(not shutil.which("ompi_info"), reason="needs Open MPI")
def test_open_mpi_starts_one_run_on_hosts_with_unequal_shares(ssh, hosts, fingerprint):
    first, short = hosts[0], "trainer.max_steps=5"
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "3", "-host", "host0:1,host1:2"]
    mpirun += ["--mca", "plm_rsh_args", f"-F {first.root}/ssh_config", "-x", "MASTER_ADDR=host0"]
    prefix = [*first.prefix, *mpirun, "-x", "MASTER_PORT=29500"]
    run = Command([*DDP, HERE, short], first.root, first.folder / "run", prefix=prefix).wait(0)
    assert (run.summary["replicas"], run.fingerprint) == (3, fingerprint(short))
    assert [one["host"] for one in processes(run.folder)] == ["host0", "host1", "host1"]
    assert writers(hosts) == ["host0"]


def test_pods_gather_late_into_one_folder_and_resume_from_the_first_alone(hosts, brake, fingerprint):
    tasks = [hosts[rank].launch(*DDP, env=pod(rank)) for rank in (0, 1)]
    wait_for(tasks[0], lambda: "Waiting for rank 2 (worker 1)." in tasks[0].output)
    tasks.append(hosts[2].launch(*DDP, env=pod(2)))
    (folder,) = hosts[0].folder.glob("outputs/*")
    advance(tasks[0], folder)
    tasks[1].process.terminate()
    assert [task.wait(None).code for task in tasks] == [143] * 3

    release(brake)
    resume = f"resume=outputs/{folder.name}"
    for task in [host.launch(resume, env=pod(rank)) for rank, host in enumerate(hosts)]:
        task.wait(0)
    assert summary(folder)["fingerprint"] == fingerprint()
    assert list(hosts[0].folder.glob("outputs/*")) == [folder]
    assert writers(hosts) == ["host0"]


def test_hosts_that_never_come_are_named(hosts):
    failed = hosts[0].launch(*DDP, "trainer.timeout=5", env=pod(0)).wait(1)
    assert "Waiting for rank" in failed.stdout
    assert "s waiting for rank" in failed.stderr
    assert "rank 1 (worker 0), rank 2 (worker 1)" in failed.stderr


def test_a_cut_link_ends_a_ddp_job_but_not_a_served_one_on_the_same_hosts(hosts, brake, fingerprint):
    timeout = "trainer.timeout=40"  # Long enough for six interpreters to start on two busy cores.
    listed = {"ps": ["host0:2222"], "worker": ["host1:2222", "host2:2222"]}
    served = [
        host.launch(
            *CNN, "strategy=parameter_server", "seed=1", HERE, timeout, env={"TF_CONFIG": tf_config(listed, *t)}
        )
        for host, t in zip(hosts, [("ps", 0), ("worker", 0), ("worker", 1)], strict=True)
    ]
    wait_for(served[0], lambda: (brake / "host1").exists() and (brake / "host2").exists())
    pods = [host.launch(*DDP, "hydra.run.dir=ddp", timeout, env=pod(n), folder="ddp") for n, host in enumerate(hosts)]
    advance(pods[0], pods[0].folder)
    assert last_step(served[0].folder) < STEPS
    hosts[2].cut()
    release(brake)
    failed = pods[0].wait(1)
    assert "rank 2 (worker 1)" in failed.stderr
    assert "silent" in failed.stderr
    assert "rank 2 (worker 1)" in pods[1].wait(1).stderr
    assert "rank 0 (the master) is gone" in pods[2].wait(1).stderr
    assert served[0].wait(0).fingerprint == fingerprint("seed=1")
    assert [task.wait(None).code for task in served[1:]] == [0, 1]
    assert writers(hosts) == ["host0"]
    wait_until_idle(hosts)


def test_shards_reach_a_folder_that_the_hosts_do_not_share(ssh, command, fingerprint):
    short = "trainer.max_steps=3"
    folder = ssh(*CNN, "strategy=fsdp", HERE, "trainer.max_steps=2").wait().folder

    assert len(list(folder.glob("checkpoints/shards-*/*.distcp"))) == 3
    run = command(f"resume={folder}", "cluster=local", "strategy=single", short, folder=folder)
    assert "Resuming from step 2" in run.stdout
    assert run.fingerprint == fingerprint(short)
