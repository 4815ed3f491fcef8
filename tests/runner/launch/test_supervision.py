import ipaddress
import re
import signal

import psutil
import pytest

from tests.support.runs import ddp, is_alive, processes, wait_until
from tests.support.user_code.faulty.faults import faulty


def none_left(folder):
    return not any(is_alive(process["pid"]) for process in processes(folder))


@pytest.mark.parametrize("who", ["replica 1", "all"])
def test_an_exception_ends_every_replica_and_is_shown_once(train, who):
    result = train(*ddp(3), *faulty("raises", who=who, step=2), code=1)

    assert result.output.count("Traceback") == 1
    assert result.output.count("ValueError: a planted fault") == 1
    assert re.search(rf"{'replica .' if who == 'all' else who} \(on .*\) failed at step 2", result.stderr)
    assert result.summary["status"] == "failed"
    assert not (result.folder / "weights.pt").exists()
    assert none_left(result.folder)


def test_what_a_replica_started_ends_with_it(train, tmp_path):
    result = train(*faulty("leaves_a_child", marker=tmp_path / "once"), "trainer.max_steps=2")

    child = int(re.search(r"child (\d+)", result.stdout)[1])
    wait_until(lambda: not is_alive(child))


@pytest.mark.slow
def test_a_local_run_listens_on_loopback_and_dies_with_its_parent(launch):
    run = launch(*ddp(2), "trainer.max_steps=1000000", "trainer.loader_workers=1", "logger=wandb")
    run.wait_for_step(10)
    wait_until(lambda: list(run.folder.glob("wandb/offline-run-*")))
    family = [psutil.Process(run.pid), *run.descendants()]
    listeners = [
        connection.laddr.ip
        for process in family
        if is_alive(process)
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert listeners
    assert all(ipaddress.ip_address(address).is_loopback for address in listeners)

    psutil.Process(processes(run.folder)[1]["pid"]).send_signal(signal.SIGSTOP)  # Even one that cannot react.
    run.process.kill()

    wait_until(lambda: not any(map(is_alive, family)), seconds=30)


@pytest.mark.slow
def test_a_parent_killed_while_torch_is_imported_leaves_nothing(launch):
    run = launch(*ddp(2))
    family = wait_until(run.descendants)

    run.process.kill()

    wait_until(lambda: not any(map(is_alive, family)), seconds=30)


def test_a_broken_installation_is_reported(launch, tmp_path):
    (tmp_path / "torchmetrics.py").write_text("raise ImportError('a broken torchmetrics')")

    result = launch().wait(code=1)

    assert "a broken torchmetrics" in result.stderr


@pytest.mark.slow
def test_new_interpreters_give_the_bits_of_forked_ones(train, launch, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import runner.launch.local.zygote as z; z.FORK = False")

    spawned = launch(*ddp(2), "trainer.max_steps=3", env={"PYTHONPATH": str(tmp_path / "site")}).wait()

    assert spawned.fingerprint == train("trainer.max_steps=3").fingerprint
