"""Real tasks under TF_CONFIG that come late, die, freeze or never come."""

import itertools
import json
import random
import socket
from contextlib import suppress

import psutil
import pytest

from runner.comm import respond
from tests.support.runs import is_alive, wait_until
from tests.support.stand_ins.clusters import LOOPBACK, Cluster, family, frozen, wait_for
from tests.support.user_code.braked import Braked

CNN = [
    f"model._target_={Braked.__module__}.Braked",
    *["data=digits", "optimizer=adam", "batch.size=32", "batch.slices=4", "trainer.max_steps=100"],
]
SERVED = [*CNN, "strategy=parameter_server"]


def send_stray_bytes(port):
    def hello(**fields):
        return lambda token: json.dumps({"kind": "hello", "token": token, **fields}).encode() + b"\n"

    for stray in [
        random.Random(0).randbytes(100_000),
        b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
        *[b"[]\n", b"null\n", b'{"kind": [], "task": {}}\n', b"[" * 100_000 + b"\n"],
        *[hello(), hello(task=3), hello(task=3.0, fault="x"), hello(task=True), hello(task=3, settings="x")],
    ]:
        with socket.create_connection((LOOPBACK, port), 60) as connection, connection.makefile("rb") as reader:
            token = json.loads(reader.readline())["token"]
            respond(connection, "")  # This run has no secret.
            with suppress(ConnectionError):
                connection.sendall(stray(token) if callable(stray) else stray)
                assert reader.read() == b""


@pytest.mark.slow
def test_a_run_has_the_bits_of_one_device_whatever_its_workers_do(train, launch, tmp_path):
    cluster = Cluster(launch, tmp_path, [*SERVED, "trainer.timeout=60"], ps=1, chief=1, worker=3)
    with cluster.braked():
        chief, server, sleeper = cluster.start("chief"), cluster.start("ps"), cluster.start("worker", 0)
        cluster.wait_for_work(chief, "chief")
        silent = socket.create_connection((LOOPBACK, cluster.port))
        send_stray_bytes(cluster.port)
        assert "seed is 5 there, and 0 on ps 0" in cluster.start("worker", 1, "seed=5").wait(2).stderr
        late = cluster.start("worker", 1)
        cluster.wait_for_work(sleeper, "worker", 0)
        killed = family(chief)
        chief.process.kill()
        cluster.wait_for_work(late, "worker", 1)
    with silent, frozen(sleeper):
        wait_for(server, lambda: f"to tell {cluster.name('worker', 2)} that the run is over" in server.output)
        on_disk = json.loads((server.folder / "summary.json").read_text())
        assert on_disk["status"] == "finished"
        assert (server.folder / "weights.pt").exists()
        assert "ended before this task arrived" in cluster.start("worker", 2).wait(0).stdout
        run = server.wait(0)
    late.wait(0)
    assert sleeper.wait(None).code in (0, 1)  # 1 if the run lasted long enough to give it up.
    assert not any(map(is_alive, killed))
    assert f"{cluster.name('chief')} is lost" in run.output
    assert f"{cluster.name('worker', 1)} was rejected" in run.output
    assert "Traceback" not in run.output
    assert cluster.writers() == {"ps-0"}
    assert on_disk["fingerprint"] == train(*CNN).fingerprint


@pytest.mark.slow
def test_ddp_over_listed_workers_has_the_bits_of_one_device(train, launch, tmp_path):
    cluster = Cluster(launch, tmp_path, [*CNN, "strategy=ddp"], worker=2)
    second, first = cluster.start("worker", 1, warm=False), cluster.start("worker", 0)
    run = first.wait(0)
    assert "The run is finished" in second.wait(0).stdout
    assert cluster.writers() == {"worker-0"}
    assert run.fingerprint == train(*CNN).fingerprint


@pytest.mark.slow
def test_a_task_that_is_alone_fails_and_names_what_it_waited_for(launch, tmp_path):
    one, other = (Cluster(launch, tmp_path, [*SERVED, "trainer.timeout=3"], ps=1, worker=2) for _ in range(2))
    server, worker = one.start("ps"), other.start("worker")
    assert f"{other.name('ps')} was not reached" in worker.wait(1).stderr
    run = server.wait(1)
    assert f"timeout=3 s waiting for any worker ({one.name('worker', 0)}, {one.name('worker', 1)})" in run.stderr
    assert run.summary["status"] == "failed"


@pytest.mark.slow
def test_two_listed_servers_have_the_bits_of_one_device(train, launch, tmp_path):
    cluster = Cluster(launch, tmp_path, SERVED, ps=2, worker=2)
    *others, first = [cluster.start(*task) for task in [("worker", 1), ("worker", 0), ("ps", 1), ("ps", 0)]]
    run = first.wait(0)
    for task in others:
        task.wait(0)
    assert cluster.writers() == {"ps-0"}
    assert run.fingerprint == train(*CNN).fingerprint


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["killed", "frozen"])
def test_a_worker_exits_when_its_server_is_gone(launch, tmp_path, fate):
    cluster = Cluster(launch, tmp_path, [*SERVED, "trainer.timeout=10"], ps=1, worker=1)
    with cluster.braked():
        server, worker = cluster.start("ps"), cluster.start("worker", warm=False)
        cluster.wait_for_work(worker, "worker")
        processes = family(worker)
        with frozen(server):
            if fate == "killed":
                server.process.kill()
            assert f"{cluster.name('ps')} is gone" in worker.wait(1).stderr
    wait_until(lambda: not any(map(is_alive, processes)))


@pytest.mark.slow
def test_a_server_gives_up_its_last_worker_and_tells_it_so(launch, tmp_path):
    cluster = Cluster(launch, tmp_path, [*SERVED, "trainer.timeout=8"], ps=1, worker=1)
    with cluster.braked():
        server, worker = cluster.start("ps"), cluster.start("worker")
        cluster.wait_for_work(worker, "worker")
        with frozen(worker):
            assert f"waiting for any worker ({cluster.name('worker')})" in server.wait(1).stderr
    assert "gave this task up: it has been silent" in worker.wait(1).stderr


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("order", list(itertools.permutations(["ps 0", "worker 0", "worker 1"])), ids=", ".join)
def test_late_worker_fits_its_line_in_any_start_order(launch, tmp_path, order, mode):
    cluster = Cluster(launch, tmp_path, ["experiment=late_worker", f"strategy.mode={mode}"], ps=1, worker=2)
    tasks = {}
    for name in order:
        role, index = name.split()
        tasks[name] = task = cluster.start(role, int(index))
        # A task starts its second thread just as it begins to look for the others.
        wait_until(lambda task=task: task.process.poll() is not None or psutil.Process(task.pid).num_threads() > 1)
    runs = {name: task.wait(0) for name, task in tasks.items()}
    fitted = {name.rpartition(".")[2]: value.item() for name, value in runs["ps 0"].weights.items()}
    assert fitted == pytest.approx({"weight": -1, "bias": 1}, abs=1e-4)  # What the experiment promises.


@pytest.mark.slow
def test_a_worker_follows_a_sweep_while_the_server_waits_for_another(launch, tmp_path):
    sweep = ["experiment=late_worker", "trainer.max_steps=5", "seed=1,2", "hydra.sweep.dir=sweep", "-m"]
    cluster = Cluster(launch, tmp_path, sweep, ps=1, worker=2)
    server, worker = cluster.start("ps", 0, "trainer.timeout=10"), cluster.start("worker")
    assert worker.wait(0).stdout.count("Joined ps 0") == 2
    assert server.wait(0).stdout.count("Finished 5 steps") == 2


@pytest.mark.slow
def test_a_single_device_trains_on_the_first_task_and_lets_the_others_go(launch, tmp_path):
    cluster = Cluster(launch, tmp_path, ["strategy=single", "trainer.max_steps=5"], worker=2)
    second, first = cluster.start("worker", 1), cluster.start("worker", 0)
    assert f"no process for {cluster.name('worker', 1)}" in second.wait(0).stdout
    assert "strategy=single ignores trainer.nodes=2" in first.wait(0).output
