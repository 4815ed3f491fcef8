import os
import pty
import re
import select
import subprocess
import sys
import termios
from contextlib import suppress

import pytest
import yaml

from tests.support.runs import DEADLINE, ddp, processes

OUR_LINES = re.compile(
    r"(Model|Data|Layout|Batch|Slices|LR|Steps) |Training: |Finished |  (val/|test/|rows read|fingerprint|run folder)"
)
OBSTACLE = """
import pathlib, torch

def net():
    config = pathlib.Path("run-0/config.yaml")
    config.unlink()
    config.mkdir()
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
"""


@pytest.mark.slow
def test_plain_output_is_ours_alone(launch):
    run = launch(*ddp(2), "trainer.max_steps=20").wait()
    text = " ".join(run.stdout.split())

    assert run.stderr == ""
    assert [line for line in run.stdout.splitlines() if not OUR_LINES.match(line)] == []
    assert "\x1b" not in run.stdout
    assert "2 local processes (no cluster)" in text
    assert "global 64 rows, 32 per replica, 8 per slice" in text
    assert text.count("step 20/20") == 1
    assert f"test/accuracy {run.metrics['test/accuracy']:.6g}" in text
    assert text.endswith(f"fingerprint {run.fingerprint} run folder {run.folder.name}")


@pytest.mark.slow
def test_a_terminal_gets_one_bar(tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 160))
    arguments = [sys.executable, "-m", "runner", *ddp(2), "trainer.max_steps=20", "logger=none"]
    process = subprocess.Popen(arguments, cwd=tmp_path, stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    try:
        with suppress(OSError):  # Linux ends a terminal's output with an error.
            while select.select([ours], [], [], DEADLINE)[0] and (chunk := os.read(ours, 4096)):
                shown += chunk
        assert process.wait(DEADLINE) == 0, shown
    finally:
        process.kill()
        os.close(ours)
    bars = [line for line in shown.decode().split("\n") if "Training" in line]

    assert len(bars) == 1
    assert re.search(r"100%\|.*20/20", bars[0])


def test_single_says_that_it_ignores_the_nodes(train):
    assert "strategy=single ignores trainer.nodes=3" in train("trainer.nodes=3", "debug=smoke").stdout


@pytest.mark.slow
def test_a_name_that_looks_like_an_interpolation_reaches_the_logger(train):
    run = train("logger=wandb", r"logger.name='cost \${x}'", "debug=smoke")

    assert run.config["logger"]["name"] == "cost ${x}"
    assert "wandb sync" in run.stdout
    assert run.stderr == ""


def test_the_run_folder(train):
    given = ["scaling=linear", "trainer.max_steps=4", "trainer.log_every_n_steps=1", r"+note='\${seed}'"]
    run = train(*ddp(2), *given)
    expected = {"format": 2, "status": "finished", "steps": 4, "samples": 4 * 128, "replicas": 2}
    expected |= {"global_batch": 128, "lr": 0.2, "exact": True}

    assert {key: run.summary[key] for key in expected} == expected
    assert re.fullmatch("[0-9a-f]{12}", run.fingerprint)
    assert {"test/loss", "test/accuracy", "test/samples"} <= run.metrics.keys()
    assert run.summary["overrides"][-4:] == given
    assert run.summary["versions"]
    assert run.summary["hardware"]
    assert (run.config["scaling"]["factor"], run.config["note"]) == (2, "${seed}")
    assert [(record["step"], record["samples"]) for record in run.records] == [(n, n * 128) for n in range(1, 5)]
    assert {"epoch", "lr", "train/loss", "val/loss", "replica/0/loss", "replica/1/loss"} <= run.records[-1].keys()
    assert sum(tensor.numel() for tensor in run.weights.values()) == 65 * 128 + 129 * 10
    assert [(one["role"], one["rank"]) for one in processes(run.folder)] == [("replica", 0), ("replica", 1)]
    assert all(one["host"] and one["pid"] for one in processes(run.folder))
    assert len(list((run.folder / "logs").iterdir())) == 2
    assert (run.folder / "checkpoints").is_dir()
    assert yaml.safe_load((run.folder / ".hydra/config.yaml").read_text())["scaling"]["factor"] == "${replicas:}"


def test_a_folder_that_fails_while_the_model_loads_gives_a_message(train, tmp_path):
    (tmp_path / "obstacle.py").write_text(OBSTACLE)
    run = train("model._target_=obstacle.net", "debug=smoke", code=1)

    assert f"Error: {run.folder}" in run.stderr and "Is a directory" in run.stderr
    assert run.summary["status"] == "failed"


def test_the_header_names_a_scheduler_and_a_sharding_that_are_not_the_defaults(command):
    usual, chosen = (
        command("plan").stdout,
        command("plan", "scheduler=cosine", "sharding=off", "scaling.factor=2").stdout,
    )

    assert "scheduler" not in usual and "Sharding" not in usual
    assert "scheduler cosine" in chosen and "Sharding" in chosen
