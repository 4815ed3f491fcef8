"""Who gets into a run. The first tests meet over real sockets without training; the last are whole runs."""

import os
import queue
import random
import re
import socket
import stat
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import psutil
import pytest

from runner.comm import EVERYWHERE, Channel, network, respond, serve
from runner.config.job import Job
from runner.contracts import Placement
from runner.errors import InputError
from runner.launch.cluster import rendezvous
from runner.launch.cluster.secret import Authenticator
from runner.records.folder import RunFolder
from tests.support.stand_ins.clusters import LOCAL_SSH, LOOPBACK, Cluster, family, free_addresses, wait_for
from tests.support.user_code.braked import Braked

VARIABLE, SECRET = "LOCKSTEP_SECRET", "an-unmistakable-secret"
CNN = ["data=digits", "batch.size=32", "batch.slices=2", "trainer.max_steps=100"]
BRAKED = [f"model._target_={Braked.__module__}.Braked", *CNN]


class Meeting:
    """A first task of four, whose working folder is root/shared."""

    def __init__(self, root, listener, bind, trusted):
        self.trusted = trusted
        self.root, self.warnings, self._hellos = root, [], queue.SimpleQueue()
        tasks, ports = [f"rank {n}" for n in range(4)], [listener.getsockname()[1]]
        self.placement = Placement("job", tasks, 0, [1] * 4, {}, LOOPBACK, ports, bind, "ours")
        self.authenticator, self.folder = Authenticator(self._job("shared", "first")), root / "shared" / "first"
        self.folder.mkdir(parents=True, exist_ok=True)
        serve(listener, self._admit)

    def prepare(self):
        self.authenticator.prepare(RunFolder(self.folder), self.warnings.append)
        return self

    def join(self, index, home):
        job, placement = self._job(home, "later"), replace(self.placement, index=index)
        with closing(rendezvous.connect(job, placement)) as channel:
            rendezvous.say_hello(channel, job, placement)
            hello = self.heard()
            return hello.fault or hello.task == index

    def heard(self):
        return self._hellos.get(timeout=60)

    def _job(self, home, name):
        config = {"cluster": {"trusted_network": name in self.trusted}}
        return Job(config, {}, [], str(self.root / home / name), True, str(self.root / home), follows=True)

    def _admit(self, connection):
        with connection:
            self._hellos.put(rendezvous.await_hello(Channel(connection), self.placement, self.authenticator))


@pytest.fixture
def meeting(tmp_path, monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    with socket.create_server((LOOPBACK, 0)) as listener:
        yield lambda bind=LOOPBACK, trusted=(): Meeting(tmp_path, listener, bind, trusted)
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize(
    ("first", "other", "cause"),
    [("a", "b", "differs between"), ("a", "", "is set there, and not here"), (" ", "b", "is set here, and not there")],
)
def test_a_task_with_another_secret_is_told_why(meeting, monkeypatch, first, other, cause):
    monkeypatch.setenv(VARIABLE, first)
    run = meeting().prepare()
    monkeypatch.setenv(VARIABLE, other)
    for _ in range(2):
        with pytest.raises(InputError, match=f"with rank 0: {VARIABLE} {cause}.*\nSet {VARIABLE} to the same"):
            run.join(1, "shared")
    monkeypatch.setenv(VARIABLE, first + "\n")
    assert run.join(1, "shared")
    assert len(run.warnings) == 1 and "127.0.0.1 was rejected" in run.warnings[0]


def test_a_shared_folder_holds_the_secret_for_as_long_as_the_run_lasts(meeting):
    run = meeting()
    (run.folder / ".secret-of-a-killed-run").touch()
    (file,) = run.prepare().folder.iterdir()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert run.join(1, "shared") and not run.warnings
    with pytest.raises(InputError, match="read it from the run folder, and this one cannot"):
        run.join(2, "elsewhere")
    assert run.join(2, "shared")
    run.authenticator.close()
    assert not file.exists()


def test_a_task_that_comes_before_the_file_is_not_greeted(meeting, monkeypatch):
    monkeypatch.setattr(rendezvous, "CONNECT_SECONDS", 0.2)
    run = meeting()
    with pytest.raises(OSError, match="no greeting"):  # Which a task answers by trying again.
        run.join(1, "shared")
    monkeypatch.setattr(rendezvous, "CONNECT_SECONDS", 60)
    assert run.prepare().join(1, "shared") and not run.warnings


def test_tasks_of_one_host_need_no_shared_folder(meeting):
    run = meeting(EVERYWHERE).prepare()
    assert run.join(1, "shared") is True  # It is on the first host, so the folder may still be that host's alone.
    assert run.join(2, "elsewhere") is run.join(3, "elsewhere") is True


@pytest.mark.parametrize("trusted", [(), ("first",), ("later",), ("first", "later")])
def test_hosts_without_a_secret_must_both_trust_the_network(meeting, monkeypatch, trusted):
    run, remedy = meeting(EVERYWHERE, trusted).prepare(), f"{VARIABLE} to the same.*cluster.trusted_network=true"
    monkeypatch.setattr(network, "is_remote", lambda connection: True)
    if "later" not in trusted:
        with pytest.raises(InputError, match=remedy):
            run.join(1, "elsewhere")
        assert re.search(remedy, run.heard().fault)
    elif "first" not in trusted:
        assert re.search(remedy, run.join(1, "elsewhere"))
    else:
        assert run.join(1, "elsewhere") is True


@pytest.mark.parametrize("why", ["another host has it", "every task has it"])
def test_the_file_is_required_once(meeting, monkeypatch, why):
    run, is_remote = meeting(EVERYWHERE).prepare(), why == "another host has it"
    monkeypatch.setattr(network, "is_remote", lambda connection: is_remote)
    assert all(run.join(index, "shared") for index in ([1] if is_remote else [1, 2, 3]))
    with pytest.raises(InputError, match="this one cannot"):
        run.join(3, "elsewhere")


def test_no_secret_is_written_where_others_could_read_it(meeting, monkeypatch):
    run, fstat = meeting(), os.fstat
    with monkeypatch.context() as patch:  # As on a Windows share.
        patch.setattr(os, "fstat", lambda descriptor: os.stat_result((0o100777, *fstat(descriptor)[1:])))
        run.prepare()
    assert not list(run.folder.iterdir())
    assert run.join(1, "shared") is True


@pytest.mark.parametrize(
    "override",
    [f"+model.key=${{oc.env:{VARIABLE}}}", f"hydra.job.env_copy=[{VARIABLE}]", f"+hydra.job.env_set.{VARIABLE}=x"],
)
def test_a_config_cannot_take_in_the_secret(train, monkeypatch, override):
    monkeypatch.setenv(VARIABLE, SECRET)
    refused = train(override, code=2)
    assert f"may neither read nor set {VARIABLE}" in refused.stderr
    assert SECRET not in refused.output and not refused.folder.exists()


class Talkative(Braked):
    def __init__(self, input_shape, num_outputs):
        super().__init__(input_shape, num_outputs)
        print("The environment:", dict(os.environ))


def listening_ports(*tasks):
    sockets = (one for task in tasks for process in family(task) for one in process.net_connections("tcp"))
    return {one.laddr.port for one in sockets if one.status == psutil.CONN_LISTEN}


def knock(port, greets, stack):
    """As a client with no secret, a wrong one, random bytes, and nothing to say."""

    def connect():
        connection = stack.enter_context(socket.create_connection((LOOPBACK, port), 60))
        assert not greets or Channel(connection).receive()["kind"] == "greeting"
        return connection

    for secret in ("", "wrong"):
        with pytest.raises(PermissionError):
            respond(connect(), secret)
    with suppress(ConnectionError):
        (connection := connect()).sendall(random.Random(0).randbytes(100_000))
        assert len(connection.makefile("rb").read()) <= 64
    connect()


@pytest.mark.slow
def test_strangers_do_not_disturb_a_run_and_its_secret_is_recorded_nowhere(train, launch, tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, SECRET)
    settings = [f"model._target_={__name__}.Talkative", *CNN, "strategy=parameter_server", "logger=wandb"]
    cluster = Cluster(launch, tmp_path, settings, ps=1, worker=2)
    with ExitStack() as strangers:
        with cluster.braked():
            server, worker = cluster.start("ps"), cluster.start("worker", 0)
            cluster.wait_for_work(worker, "worker", 0)
            ports = listening_ports(server, worker)
            assert len(ports) == 2  # The supervisor's and the server's.
            for port in ports:
                knock(port, port == cluster.port, strangers)
            with monkeypatch.context() as patch:
                patch.setenv(VARIABLE, "wrong")
                assert f"{VARIABLE} differs" in cluster.start("worker", 1).wait(2).stderr
            late = cluster.start("worker", 1)
            wait_for(late, lambda: "Joined" in late.output)
        run = server.wait(0)
    for task in (worker, late):
        task.wait(0)
    assert run.fingerprint == train(*BRAKED).fingerprint
    assert "Traceback" not in run.output
    assert "The environment:" in run.output and list(tmp_path.rglob("*.wandb"))
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.slow
def test_ssh_makes_a_secret_of_its_own(launch, tmp_path):
    (brake := tmp_path / "brake").mkdir()
    hosts = ["cluster=ssh", "cluster.hosts=[a,b]", f"cluster.command=[sh,{LOCAL_SSH}]"]
    command = launch(*BRAKED, "strategy=ddp", *hosts, env={"BRAKE": str(brake), "TASK": "any"})
    wait_for(command, (brake / "any").exists)
    supervisors = [one for one in command.descendants() if one.cmdline()[-1:] == ["runner.launch.remote"]]
    (port,) = {c.laddr.port for one in supervisors for c in one.net_connections() if c.status == psutil.CONN_LISTEN}
    with ExitStack() as strangers:
        knock(port, True, strangers)
        assert not any(VARIABLE in str([one.cmdline(), one.environ()]) for one in family(command))
        assert not list(command.folder.glob(".secret*"))
        brake.rename(tmp_path / "released")
        command.wait(0)


@pytest.mark.slow
def test_tasks_on_localhost_listen_on_loopback_alone(launch, tmp_path, monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    (brake := tmp_path / "brake").mkdir()
    shared = {"MASTER_ADDR": "localhost", "MASTER_PORT": free_addresses(1)[0].partition(":")[2], "WORLD_SIZE": "2"}
    tasks = []
    for rank in "01":
        (home := tmp_path / rank).mkdir()
        variables = shared | {"RANK": rank, "BRAKE": str(brake), "TASK": rank}
        tasks.append(
            launch(*BRAKED, "strategy=ddp", "trainer.log_every_n_steps=1", env=variables, cwd=home, folder=home / "r")
        )
    tasks[0].wait_for_step(1)
    sockets = [one for task in tasks for process in family(task) for one in process.net_connections("inet")]
    assert {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN} == {LOOPBACK}
    brake.rename(tmp_path / "released")
    assert all(task.wait(0) for task in tasks)
