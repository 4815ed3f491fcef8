import csv
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.support.layouts import parameter_server
from tests.support.resume_parts import Stoppable, contents, plant, small
from tests.support.runs import REPOSITORY, ddp
from tests.support.user_code import parts


def logits_and_targets(weights, split):
    model = Stoppable((4,), 3).eval()
    model.load_state_dict(weights)
    inputs, targets = parts.points(rows=16)[split].tensors
    return model(inputs).detach(), targets


@pytest.mark.parametrize("layout", [ddp(3), pytest.param(parameter_server(2, 2), marks=pytest.mark.slow)], ids=str)
def test_final_weights_give_the_runs_scores_and_predictions_in_order(train, command, layout):
    run = train(*small("batch.eval_rows=3"))
    before = contents(run.folder)
    command("evaluate", run.folder, *layout, "--predictions", "out/rows.csv", "--json", "scores/final.json")
    scores = json.loads(Path("scores/final.json").read_text())
    assert (scores["fingerprint"], scores["metrics"]) == (run.fingerprint, run.metrics)
    rows = list(csv.DictReader(Path("out/rows.csv").read_text().splitlines()))
    logits, targets = logits_and_targets(run.weights, "test")
    assert [int(row["row"]) for row in rows] == list(range(13))
    assert [int(row["target"]) for row in rows] == targets.tolist()
    assert [int(row["prediction"]) for row in rows] == logits.argmax(1).tolist()
    # float32 products round differently in batches of another size.
    assert [float(row["probability_0"]) for row in rows] == pytest.approx(logits.softmax(1)[:, 0].tolist(), abs=1e-6)
    assert contents(run.folder) == before


def test_the_best_weights_of_an_unfinished_run(train, command):
    plant("stop", 10)
    run = train(*small(), code=None)
    before = contents(run.folder)
    assert "--weights best or last" in command("evaluate", run.folder, code=2).stderr
    command("evaluate", run.folder, "--weights", "best", "--split", "val", "--json", "best.json")
    metrics = json.loads(Path("best.json").read_text())["metrics"]
    assert metrics["val/accuracy"] == max(record.get("val/accuracy", 0) for record in run.records)
    assert "test/loss" not in metrics
    saved = torch.load(run.folder / "checkpoints/best.ckpt", weights_only=True)["state_dict"]
    weights = {name.removeprefix("model."): value for name, value in saved.items()}
    expected = F.cross_entropy(*logits_and_targets(weights, "val")).item()
    assert metrics["val/loss"] == pytest.approx(expected, rel=1e-6)  # A float32 mean.

    for flag, name in (("--json", "summary.json"), ("--predictions", "metrics.jsonl"), ("--json", "logs")):
        assert flag in command("evaluate", run.folder, "--weights", "last", flag, run.folder / name, code=2).stderr
    assert contents(run.folder) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--json", "run/encoding.json"], "would overwrite a part of a run"),
        (["--json=~/run/summary.json"], "would overwrite a part of a run"),
        (["--json", "run/checkpoints/step-000000003.ckpt"], "among a run's checkpoints"),
        (["--predictions", "out", "--json", "out"], "would overwrite the output of --predictions"),
        (["--json", "pipe"], "not a regular file"),
    ],
)
def test_an_output_replaces_nothing_that_is_needed(command, tmp_path, monkeypatch, arguments, message):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(REPOSITORY / "tests/fixtures/format-1", "run")
    os.mkfifo("pipe")
    assert message in command("evaluate", "run", "--weights", "last", *arguments, code=2).stderr


def test_a_finished_run_that_lost_its_weights_is_not_told_to_resume(command):
    shutil.copytree(REPOSITORY / "tests/fixtures/format-1", "run", ignore=shutil.ignore_patterns("*.ckpt"))
    summary = Path("run/summary.json")
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"status": "finished"}))
    assert "their file is missing. Restore it." in command("evaluate", "run", code=2).stderr


def test_a_folder_that_holds_no_run_is_refused(command):
    assert "missing is not a run folder" in command("evaluate", "missing", code=2).stderr
    assert "is not a run folder" in command("resume=missing", code=2).stderr
    assert not Path("missing").exists()
