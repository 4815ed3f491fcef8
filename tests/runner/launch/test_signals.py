import os
import shlex
import signal
from contextlib import suppress

import psutil
import pytest

from runner.launch.interruption import Interruption
from tests.support.layouts import parameter_server
from tests.support.runs import ddp, is_alive, processes, wait_until
from tests.support.user_code.faulty.faults import faulty

STEPS = 30
EXPERIMENT = ["optimizer=adam", "batch.slices=2", f"trainer.max_steps={STEPS}", "trainer.log_every_n_steps=1"]
SERVERS = parameter_server(2, servers=2)
SLOW = faulty(pause=0.06)


def to_parent(run, number):
    os.kill(run.pid, number)


def to_group(run, number):
    os.killpg(run.pid, number)


def to_everyone(run, number):
    """As Slurm does."""
    for process in [*reversed(run.descendants()), psutil.Process(run.pid)]:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def assert_resumes(stopped, command, train):
    """The last step is saved, and the printed command gives the unbroken result."""
    step = stopped.summary["steps"]
    assert stopped.summary["status"] == "interrupted"
    assert 0 < step == stopped.records[-1]["step"] < STEPS
    assert (stopped.folder / f"checkpoints/step-{step:09d}.ckpt").is_file()
    printed = shlex.split(stopped.stderr.partition("Resume it with: ")[2].splitlines()[0])
    assert printed[:3] == ["python", "-m", "runner"]
    resumed = command(*printed[3:], folder=stopped.folder)
    assert f"Resuming from step {step}." in resumed.stdout
    assert [record["step"] for record in resumed.records] == list(range(1, STEPS + 1))
    assert resumed.fingerprint == train(*EXPERIMENT, *faulty()).fingerprint


@pytest.mark.slow
@pytest.mark.parametrize(
    ("send", "number", "layout"),
    [
        pytest.param(to_parent, signal.SIGTERM, [], id="term-parent"),
        pytest.param(to_parent, signal.SIGINT, SERVERS, id="int-parent"),
        pytest.param(to_group, signal.SIGTERM, ddp(2), id="term-group"),
        pytest.param(to_group, signal.SIGINT, ddp(2), id="int-group"),
        pytest.param(to_everyone, signal.SIGTERM, [*ddp(2), "trainer.loader_workers=1"], id="slurm-ddp"),
        pytest.param(to_everyone, signal.SIGTERM, SERVERS, id="slurm-servers"),
        pytest.param(to_everyone, signal.SIGHUP, [*ddp(2), "trainer.loader_workers=1"], id="hang-up"),
        pytest.param(to_everyone, signal.SIGUSR1, [*ddp(2), "trainer.loader_workers=1"], id="time-limit"),
    ],
)
def test_a_signal_finishes_the_step_and_prints_a_command_that_resumes(
    launch, command, train, tmp_path, send, number, layout
):
    folder = tmp_path / "my run"
    run = launch(*EXPERIMENT, *SLOW, *layout, "trainer.max_restarts=1", f"hydra.run.dir='{folder}'", folder=folder)
    run.wait_for_step(2)
    family = run.descendants()
    send(run, number)
    stopped = run.wait(128 + number)
    assert "Traceback" not in stopped.output
    assert "Warning" not in stopped.output
    wait_until(lambda: not any(map(is_alive, family)), 10)
    assert_resumes(stopped, command, train)


def test_a_hang_up_is_ignored_under_nohup():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with Interruption() as interruption:
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert interruption.number is None


def test_sigterm_to_one_replica_stops_them_all(train, command, tmp_path):
    fault = faulty("is_terminated", who="replica 1", step=3, marker=tmp_path / "once")
    assert_resumes(train(*EXPERIMENT, *fault, *ddp(2), code=128 + signal.SIGTERM), command, train)


@pytest.mark.slow
def test_a_second_ctrl_c_does_not_wait_for_the_step(launch, tmp_path):
    run = launch(*EXPERIMENT, *faulty("sleeps", step=3, marker=tmp_path / "asleep"), *ddp(2))
    wait_until((tmp_path / "asleep").exists)
    family = run.descendants()
    to_group(run, signal.SIGINT)
    wait_until(lambda: "Press Ctrl-C again" in run.output)
    assert all(is_alive(process["pid"]) for process in processes(run.folder))
    to_group(run, signal.SIGINT)
    stopped = run.wait(128 + signal.SIGINT)
    assert stopped.summary["status"] == "interrupted"
    assert "Traceback" not in stopped.output
    wait_until(lambda: not any(map(is_alive, family)), 10)


@pytest.mark.slow
def test_a_job_pre_empted_before_its_first_step_can_be_resumed(launch, command, train):
    run = launch(*EXPERIMENT, *faulty())
    wait_until(lambda: (run.folder / "summary.json").exists() and run.descendants())
    to_everyone(run, signal.SIGTERM)
    assert run.wait(128 + signal.SIGTERM).summary["status"] == "interrupted"
    assert command(f"resume={run.folder}", folder=run.folder).fingerprint == train(*EXPERIMENT, *faulty()).fingerprint
