import signal
import threading

import psutil
import pytest

from tests.support.layouts import parameter_server
from tests.support.runs import ddp, is_alive, processes, records, wait_until
from tests.support.user_code.faulty.faults import faulty

STEPS = 12
EXPERIMENT = [
    *("optimizer=adam", "batch.slices=2", f"trainer.max_steps={STEPS}"),
    *("trainer.log_every_n_steps=1", "trainer.checkpoint_every_n_steps=4"),
]
SERVERS = parameter_server(2, servers=2)


def assert_unbroken(run, train, restarts):
    assert run.summary.get("restarts", 0) == restarts
    assert [record["step"] for record in run.records] == list(range(1, STEPS + 1))
    assert run.fingerprint == train(*EXPERIMENT, *faulty()).fingerprint


def train_and_meddle(train, folder, meddle, *overrides):
    """Call `meddle` with the run's processes, by name, once it is past its first checkpoint."""

    def wait_and_meddle():
        wait_until(lambda: len(records(folder)) >= 5)
        meddle({f"{one['role']} {one['rank']}": psutil.Process(one["pid"]) for one in processes(folder)})

    thread = threading.Thread(target=wait_and_meddle, daemon=True)
    thread.start()
    run = train(*EXPERIMENT, "trainer.max_restarts=1", *overrides)
    thread.join()
    return run


@pytest.mark.parametrize(
    ("fault", "who", "layout", "step", "origin"),
    [("dies", "replica 0", [], 2, 0), ("dies", "replica 1", ddp(2), 7, 4), ("raises", "replica 0", ddp(2), 7, 4)],
)
def test_a_run_outlives_a_replica(train, tmp_path, fault, who, layout, step, origin):
    model = faulty(fault, who=who, step=step, marker=tmp_path / "once")
    run = train(*EXPERIMENT, *model, *layout, "trainer.max_restarts=1")
    assert f"Warning: {who} " in run.stderr
    assert f"Going on from step {origin}." in run.stdout
    assert_unbroken(run, train, restarts=1)


@pytest.mark.parametrize("who", ["server 0", "server 1"])
@pytest.mark.slow
def test_a_run_outlives_a_server(train, tmp_path, who):
    run = train_and_meddle(train, tmp_path / "run-0", lambda named: named[who].kill(), *faulty(pause=0.1), *SERVERS)
    assert f"Warning: {who} " in run.stderr
    assert_unbroken(run, train, restarts=1)


def test_the_last_restart_fails_and_leaves_a_checkpoint(train):
    run = train(*EXPERIMENT, *faulty("exits", who="replica 1", step=7), *ddp(2), "trainer.max_restarts=2", code=1)
    assert (run.summary["status"], run.summary["restarts"]) == ("failed", 2)
    assert run.stderr.count("exited with code 7") == 3
    assert "Error: replica 1 " in run.stderr
    assert "Resume it with" in run.stderr
    assert not any(is_alive(process["pid"]) for process in processes(run.folder))


def test_a_loss_that_is_not_finite_is_not_tried_again(train):
    run = train("optimizer.lr=1e30", "trainer.max_steps=5", "trainer.max_restarts=2", code=1)
    assert "not finite" in run.stderr
    assert "restarts" not in run.summary


def test_a_replica_stopped_while_loading_is_not_taken_for_a_download(train):
    # The data's target stops the process that calls it.
    data = ["data._target_=signal.raise_signal", f"+data._args_=[{signal.SIGSTOP:d}]"]
    run = train(*data, "trainer.timeout=2", code=1)
    assert "is stuck while loading the data and the model (stopped by a signal)" in run.stderr


def test_a_frozen_zygote_does_not_hide_a_death(train, tmp_path):
    def meddle(named):
        named["replica 0"].parent().suspend()
        named["replica 0"].kill()

    run = train_and_meddle(train, tmp_path / "run-0", meddle, *faulty(pause=0.05))
    assert "was killed by signal 9" in run.stderr
    assert_unbroken(run, train, restarts=1)


@pytest.mark.slow
def test_a_run_outlives_its_zygote_and_leaves_nothing(train, tmp_path):
    family = []

    def meddle(named):
        family.extend(named["replica 0"].children())
        named["replica 0"].parent().kill()

    model = faulty("leaves_a_child", marker=tmp_path / "once", pause=0.05)
    run = train_and_meddle(train, tmp_path / "run-0", meddle, *model)
    assert [is_alive(process) for process in family] == [False]
    assert_unbroken(run, train, restarts=1)
