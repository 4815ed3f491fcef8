import re
import signal
import socket
import sys

import pytest

from tests.support.runs import ddp
from tests.support.user_code.faulty.diagnosis_parts import SERVER, Line, Signalled, part, rows
from tests.support.user_code.faulty.faults import faulty

slow = pytest.mark.slow
TIMEOUT = 4
STEPS = ["trainer.max_steps=4"]
IMPATIENT = [*STEPS, f"trainer.timeout={TIMEOUT}"]


def named(result):
    return set(re.findall(r"((?:replica|server|worker) \d+) \(on ", result.stderr))


def test_a_killed_replica_is_named_with_its_host_signal_and_last_lines(train):
    result = train(*ddp(3), *STEPS, *faulty("dies", who="replica 1", step=3), code=1)
    host = re.escape(socket.gethostname())
    assert re.search(rf"replica 1 \(on {host}, pid \d+\) was killed by signal 9 \(SIGKILL\) at step 3", result.stderr)
    assert "  | last words" in result.stderr
    assert named(result) == {"replica 1"}
    assert result.summary["status"] == "failed"


def test_a_replica_that_exits_is_named_with_its_code(train):
    result = train(*ddp(2), *STEPS, "parity=fast", *faulty("exits", who="replica 0", step=2), code=1)
    assert "exited with code 7 at step 2" in result.stderr
    assert named(result) == {"replica 0"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs real-time signals")
def test_a_signal_without_a_name_is_given_by_its_number(train):
    result = train(*ddp(2), *STEPS, *part("data", rows), *part("model", Signalled), "batch.slicing=step", code=1)
    assert f"was killed by signal {signal.SIGRTMIN + 1} at step 1" in result.stderr


@pytest.mark.slow
def test_a_dead_worker_is_named_although_the_run_goes_on(train):
    result = train(*SERVER, "trainer.max_steps=20", *faulty("exits", who="worker 1", pause=0.05))
    assert "exited with code 7" in result.stderr
    assert named(result) == {"worker 1"}


def test_plan_names_the_host_of_a_loader_that_exits(command):
    result = command("plan", "data._target_=os._exit", "+data._args_=[7]", code=1)
    assert re.search(rf"\(on {re.escape(socket.gethostname())}, pid \d+\) exited with code 7", result.stderr)


@slow
def test_plan_shows_the_stack_of_a_loader_that_is_stuck(command, tmp_path):
    (tmp_path / "sleeper.py").write_text("import time\n\ndef rows():\n    time.sleep(3600)\n")
    result = command("plan", "data._target_=sleeper.rows", "trainer.timeout=1", code=1)
    assert "in rows\n    time.sleep(3600)" in result.stderr
    assert "does not answer" not in result.stderr


@pytest.mark.parametrize("parity", ["exact", pytest.param("fast", marks=slow)])
def test_a_sleeping_replica_shows_its_stack_and_those_that_wait_are_not_blamed(train, parity):
    fault = faulty("sleeps", who="replica 1", step=2)
    result = train(*ddp(3), *IMPATIENT, f"parity={parity}", *fault, code=1)
    assert "is stuck at step 2, while computing a slice" in result.stderr
    assert "in sleeps\n    time.sleep(3600)" in result.stderr
    assert named(result) == {"replica 1"}


@pytest.mark.parametrize("parity", [pytest.param("exact", marks=slow), "fast"])
@pytest.mark.slow
def test_a_frozen_replica_is_named_and_those_that_wait_are_not(train, parity):
    result = train(*ddp(2), *IMPATIENT, f"parity={parity}", *faulty("freezes", who="replica 0", step=2), code=1)
    assert "is stuck at step 2, while computing a slice" in result.stderr
    assert "It does not answer" in result.stderr
    assert named(result) == {"replica 0"}


@slow
def test_a_server_is_not_blamed_for_its_sleeping_workers(train):
    result = train(*SERVER, *IMPATIENT, *faulty("sleeps", who="all", step=2), code=1)
    assert "time.sleep(3600)" in result.stderr
    assert named(result) == {"worker 0", "worker 1"}


@slow
def test_an_evaluation_longer_than_the_timeout_is_no_hang(train):
    # Replica 1 scores 8 of the 16 rows, for twice the timeout, while replica 0 waits.
    model = part("model", Line, seconds_per_scored_row=TIMEOUT / 4)
    result = train(*ddp(2), *IMPATIENT, "batch.eval_rows=1", *part("data", rows), *model)
    assert result.summary["status"] == "finished"


@slow
def test_a_silent_download_longer_than_the_timeout_is_no_hang(train):
    result = train(*ddp(2), *IMPATIENT, *part("data", rows, download_seconds=2 * TIMEOUT), *part("model", Line))
    assert result.summary["status"] == "finished"
