import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from runner.config.job import Job
from runner.launch.cluster.requeue import requeue_if_warned
from runner.launch.interruption import Interruption
from runner.plugins.clusters import slurm
from runner.records.terminal.console import Console
from runner.sweep.submitit import save_before_requeue

WARNED = 128 + signal.SIGUSR1


def job(*command, **fields):
    placement = replace(slurm.read({"SLURM_JOB_ID": "7"}, {}), requeue=list(command))
    return Job({}, {}, [], "", True, "", placement=placement, **fields)


@pytest.mark.parametrize(
    ("code", "fields", "requeued"),
    [
        (WARNED, {}, True),
        (0, {}, False),
        (128 + signal.SIGTERM, {}, False),
        (WARNED, {"sweep": "multirun"}, False),
        (WARNED, {"scratch": True}, False),
    ],
)
def test_only_a_warned_run_that_will_find_its_folder_is_requeued(tmp_path, code, fields, requeued):
    requeue_if_warned(job("touch", str(tmp_path / "asked"), **fields), code, Console())
    assert (tmp_path / "asked").exists() == requeued


@pytest.mark.parametrize(
    ("command", "cause"), [(["./absent"], "No such file"), (["sh", "-c", "echo no >&2; exit 1"], "requeued: no")]
)
def test_a_failed_requeue_names_its_cause(capsys, command, cause):
    requeue_if_warned(job(*command), WARNED, Console())
    assert cause in capsys.readouterr().err


def test_a_job_of_an_array_requeues_only_itself():
    environment = {"SLURM_JOB_ID": "7", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2"}
    assert slurm.read(environment, {}).requeue == ["scontrol", "requeue", "7_2"]
    submitted_from_it = environment | {"SLURM_JOB_ID": "9"}
    assert slurm.read(submitted_from_it, {}).requeue == ["scontrol", "requeue", "9"]


class WarnsAndLooks:
    """A logger that sends Slurm's warning at the first step, and notes at its end whether scontrol has been called."""

    def open(self, run):
        pass

    def log(self, record):
        if record["step"] == 1:
            os.kill(os.getpid(), signal.SIGUSR1)

    def close(self, summary):
        return f"Requeued before the logger's end: {Path('asked').exists()}"


def test_a_requeue_does_not_wait_for_the_logger(train, tmp_path, monkeypatch):
    (tmp_path / "scontrol").write_text(f"#!/bin/sh\ngrep interrupted {tmp_path}/run-0/summary.json && touch asked\n")
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    logger = f"+logger._target_={__name__}.WarnsAndLooks"
    run = train(logger, "trainer.log_every_n_steps=1", "trainer.max_steps=100000", code=WARNED)
    assert "before the logger's end: True" in run.stdout


def test_submitits_handler_requeues_once_and_its_exit_waits_for_the_logger():
    events = []

    def handler(*_):
        events.append("requeued")
        raise SystemExit

    before = signal.signal(signal.SIGUSR2, handler)
    with pytest.raises(SystemExit), Interruption() as interruption, save_before_requeue(interruption):
        interruption.number = signal.SIGUSR2
        interruption.requeue()
        events.append("logged")
    signal.signal(signal.SIGUSR2, before)
    assert events == ["requeued", "logged"]


def test_anothers_handler_keeps_the_signal():
    seen = []
    before = signal.signal(signal.SIGUSR1, lambda number, _: seen.append(number))
    try:
        with Interruption() as interruption:
            signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (seen, interruption.number) == ([signal.SIGUSR1], None)
