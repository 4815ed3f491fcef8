"""A wrong config gets exit status 2 and a remedy, and leaves nothing behind."""

import re
import subprocess
import sys

import pytest

REFUSALS = {
    "optimizer.lrr=1": "Did you mean optimizer.lr?",
    "lr=0.1": "Did you mean optimizer.lr?",
    "+trainer.node=3": "Did you mean trainer.nodes?",
    "modle=cnn": "Did you mean model?",
    "+optimiser=adam": "Did you mean optimizer?",
    "model=cnnn": "Did you mean model=cnn?",
    "plna": "Did you mean plan?",
    "batch.size=x": "batch.size=x is not valid. It should be a valid integer",
    "batch.size=0 seed=true": "seed=true is not valid",
    "parity=exat": "'exact' or 'fast'",
    "trainer=3": "trainer.nodes=",
    "logger.name=${nope}": "logger.name cannot be resolved",
    "seed=1,2": "--multirun",
    "optimizer=adam optimizer.momentum=0.9": "optimizer.momentum is not a setting of optimizer=adam",
    "optimizer=adam +optimizer.momentum=0.9": "optimizer.momentum is not a setting here. Choose from:",
    "task=regression task.class_weights=[1]": "Its settings are: task.loss,",
    "batch.size=4 batch.slices=5": "Set batch.slices=4",
    "strategy=ddp trainer.nodes=3 trainer.devices=4": "Set batch.slices=12",
    "callbacks.stop.patience=1": "callbacks.stop has no _target_",
    "--optimizer.lr=0.1": "without dashes, as in optimizer.lr=0.1",
    "trainer.max_steps=None": "write null",
    "runs --csv s3://bucket/runs.csv": "s3://bucket/runs.csv is a URL",
    "-m optimizer.lr=interval(0,1)": "hydra/sweeper=optuna",
    "--config-dir nowhere": "nowhere does not exist",
    "--cfg job batch.sise=3": "Did you mean batch.size?",
    "plan batch.sise=3": "Did you mean batch.size?",
    "-m optimizer.lrr=1,2": "Did you mean optimizer.lr?",
    "-m model=mlp,cnnn": "Did you mean model=cnn?",
    "-m strategy=ddp trainer.nodes=1,9": "Set batch.slices=9",
}


@pytest.mark.parametrize("line", REFUSALS)
def test_refusal_gives_the_remedy_and_leaves_nothing(command, tmp_path, line):
    result = command(*line.split(), code=2)

    assert REFUSALS[line] in result.stderr
    assert "Traceback" not in result.output
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("line", "code"),
    [("optimizer.lrr=1", 2), ("batch.size=x", 2), ("-m strategy=ddp trainer.nodes=1,9", 2), ("--help", 0)],
)
def test_the_answer_comes_before_torch_is_imported(tmp_path, line, code):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "runner", *line.split()],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=60,
    )
    imported = set(re.findall(r"^import time:.*\| +(\w+)", result.stderr, re.MULTILINE))

    assert result.returncode == code
    assert "hydra" in imported
    assert not imported & {"torch", "pytorch_lightning", "wandb", "sklearn"}
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("line", ["trainer.nodes=12", "trainer.nodes=5 batch.size=3"])
def test_the_offered_value_works(command, line):
    wrong = ["strategy=ddp", *line.split()]
    remedy = re.search(r"Set (.*) here", command(*wrong, code=2).stderr)[1]

    assert "replica 4" in command("plan", *wrong, *remedy.split()).stdout


def test_a_refused_sweep_keeps_an_earlier_sweeps_record(command, tmp_path):
    (tmp_path / "multirun.yaml").write_text("earlier")
    command("-m", "batch.size=1,x", f"hydra.sweep.dir={tmp_path}", code=2)

    assert (tmp_path / "multirun.yaml").read_text() == "earlier"
