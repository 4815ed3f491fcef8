"""A process that floods its output loses none of it, and holds up nothing else."""

import os
import signal

import pytest

from runner.launch.cluster import hosts
from runner.launch.monitor import Monitor
from tests.support.runs import ddp, wait_until
from tests.support.user_code import parts
from tests.support.user_code.parts import own

LINES = 3_000_000


def flood():
    return b"".join(b"line %07d\n" % number for number in range(LINES))  # 39 MB


class Floods(parts.Plain):
    def __init__(self, how):
        super().__init__()
        self.how = how
        if how == "once" and os.environ["RANK"] == "1":
            with open(2, "wb", closefd=False) as stderr:
                stderr.write(flood())
        if how == "and dies":
            os.write(2, b"x" * 200_000 + b"\n" + b"early\n" * 1000 + b"y" * 5000 + b"\nlast words")
            os._exit(7)

    def forward(self, inputs):
        while self.how == "for ever":
            os.write(2, b"\n" * 50_000)
        return super().forward(inputs)


def test_every_line_of_a_flood_is_logged_in_few_events(train, monkeypatch):
    backlog, poll = [], Monitor.poll
    monkeypatch.setattr(Monitor, "poll", lambda self: (backlog.append(self.hosts.events.qsize()), poll(self)))
    monkeypatch.setattr(hosts, "MAX_HOLD_SECONDS", 60)
    run = train(own("model", Floods, how="once"), own("data", parts.points), *ddp(2), "trainer.max_steps=2")

    assert flood() in (run.folder / "logs/replica-1.log").read_bytes()
    assert len(backlog) < LINES / 100
    assert max(backlog) < 1000


def test_a_death_is_reported_with_the_last_lines_alone(train):
    run = train(own("model", Floods, how="and dies"), own("data", parts.points), code=1)

    assert "| early\n  | yyy" in run.stderr and "| last words" in run.stderr
    assert len(run.stderr) < 2000


@pytest.mark.slow
def test_an_endless_flood_is_found_stuck(train):
    model = own("model", Floods, how="for ever")
    run = train(model, own("data", parts.points), "batch.slicing=step", "trainer.timeout=2", code=1)

    assert "is stuck at step 1" in run.stderr and "in forward" in run.stderr
    (run.folder / "logs/replica-0.log").unlink()


@pytest.mark.slow
def test_an_endless_flood_obeys_ctrl_c(launch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = launch(own("model", Floods, how="for ever"), own("data", parts.points))
    log = run.folder / "logs/replica-0.log"
    wait_until(lambda: log.exists() and log.stat().st_size > 39e6)
    run.process.send_signal(signal.SIGINT)
    wait_until(lambda: "Stopping after this step" in run.output)
    run.process.send_signal(signal.SIGINT)

    assert run.wait(130).summary["status"] == "interrupted"
    log.unlink()
