"""Against a real SQLite store, read back with MLflow's own client."""

import json
import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import yaml

from runner.contracts import RunInfo
from runner.records.tracker import Tracker
from tests.support.runs import REPOSITORY, ddp

pytestmark = pytest.mark.slow  # Importing MLflow and creating its tables takes several seconds.

NODE = yaml.safe_load((REPOSITORY / "conf/logger/mlflow.yaml").read_text())
FAILED = {"status": "failed", "error": "x" * 9000 + "No space left.", "fingerprint": None, "metrics": {}}
FINISHED = {"status": "finished", "fingerprint": "abc", "metrics": {"test/loss": 0.5, "test/matrix": [[1]]}}


@pytest.fixture
def store(tmp_path, monkeypatch):
    """A client of the store that MLflow takes by default."""
    mlflow = pytest.importorskip("mlflow")
    for name in ("TRACKING_URI", "EXPERIMENT_NAME", "EXPERIMENT_ID", "RUN_ID"):
        monkeypatch.delenv(f"MLFLOW_{name}", raising=False)
    monkeypatch.chdir(tmp_path)
    return lambda name="mlflow.db": mlflow.MlflowClient(f"sqlite:///{tmp_path / name}")


@pytest.fixture
def info(tmp_path):
    return RunInfo("ours", tmp_path / "run", {"seed": 0, "trainer": {"max_steps": 3}}, "seed=0", "single")


def logged(info, records=({"step": 1, "loss": 1},), summary=FINISHED, **settings):
    warnings = []
    info.folder.mkdir(exist_ok=True)
    (info.folder / "summary.json").write_text(json.dumps(summary))
    (info.folder / "config.yaml").write_text(yaml.safe_dump(info.config))
    tracker = Tracker(NODE | settings, warnings.append)
    tracker.open(info)
    for record in records:
        tracker.log(record)
    tracker.close(summary, lambda: False)
    assert not warnings


def runs(client, experiment="lockstep"):
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def history(client, run, key):
    return sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, key))


def test_two_replicas_make_one_run_that_matches_the_folder(store, train):
    settings = ["logger.name=n", "+logger.tags.team=7", "logger.log_weights=true"]
    trained = train("logger=mlflow", *settings, "debug=smoke", *ddp(2))
    (run,) = runs(client := store())
    assert (run.info.run_name, run.info.status, run.data.params["batch.size"]) == ("n", "FINISHED", "64")
    assert history(client, run, "train/loss") == [(one["step"], one["train/loss"]) for one in trained.records]
    assert history(client, run, "test/accuracy") == [(3, trained.metrics["test/accuracy"])]
    assert [run.data.tags[key] for key in ("fingerprint", "strategy", "team")] == [trained.fingerprint, "ddp", "7"]
    with open(client.download_artifacts(run.info.run_id, "weights.pt"), "rb") as weights:
        assert weights.read() == (trained.folder / "weights.pt").read_bytes()
    assert "mlflow ui" in trained.stdout
    best, params = trained.summary["best"], run.data.params
    assert (run.data.metrics["best/val/accuracy"], run.data.metrics["best/step"]) == (best["value"], best["step"])
    assert params["choices.strategy"] == "ddp" and "strategy=ddp" in params["setting"]


def test_a_long_name_is_cut(store, info):
    logged(replace(info, name="n" * 300))
    assert runs(store())[0].info.run_name == "n" * 250


def test_a_resume_from_another_folder_goes_on_in_the_same_run(store, info, tmp_path):
    logged(info, summary=FAILED)
    (run,) = runs(client := store())
    assert run.info.status == "FAILED" and run.data.tags["error"].endswith("No space left.")
    os.chdir(info.folder)
    longer = replace(info, config={"seed": 0, "trainer": {"max_steps": 5}}, resumed=True)
    logged(longer, [{"step": 2, "loss": 0.5, "top@5 (a//b)": 1, "diverged": math.nan}])
    (run,) = runs(client)
    assert run.info.status == "FINISHED" and "error" not in run.data.tags
    assert history(client, run, "loss") == [(1, 1), (2, 0.5)]
    assert run.data.metrics["top_5 _a/_/b_"] == 1 and math.isnan(run.data.metrics["diverged"])
    assert (run.data.params["trainer.max_steps"], run.data.tags["resumed.trainer.max_steps"]) == ("3", "5")

    client.delete_run(run.info.run_id)
    logged(longer, summary=FAILED | {"status": "interrupted"})
    assert [one.info.status for one in runs(client)] == ["KILLED"]


def test_the_variables_hold_unless_a_key_is_set_and_jobs_log_at_once(store, info, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / 'theirs.db'}")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "theirs")
    monkeypatch.setenv("MLFLOW_RUN_ID", "not for a sweep")
    with ThreadPoolExecutor() as pool:
        list(pool.map(logged, [replace(info, name=job, folder=tmp_path / job, sweep="s") for job in "012"]))
    jobs = runs(client := store("theirs.db"), "theirs")
    assert sorted((run.info.run_name, run.data.tags["sweep"]) for run in jobs) == [(job, "s") for job in "012"]

    monkeypatch.delenv("MLFLOW_RUN_ID")
    logged(info, experiment="configured")
    assert len(runs(client, "configured")) == 1

    given = client.create_run(client.create_experiment("project")).info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", given)
    logged(replace(info, folder=tmp_path / "given"))
    assert client.get_run(given).data.metrics["test/loss"] == 0.5
    assert not (tmp_path / "mlflow.db").exists()
