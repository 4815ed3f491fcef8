import select
import shlex
import socket

import pytest

from tests.support.runs import ddp
from tests.support.wandb_files import entries, of_type, offline_runs, overview


def test_three_replicas_make_one_run_that_matches_the_folder(train):
    names = ["logger.project=p", "logger.entity=e", "logger.name=n", "logger.group=g", "logger.tags=[a,7]"]
    run = train("logger=wandb", *names, "debug=smoke", *ddp(3))
    (folder,) = offline_runs(run.folder)
    facts, records = overview(folder), entries(folder)
    assert [facts[key] for key in ("project", "entity", "name", "tags", "exit_code")] == ["p", "e", "n", ["a", "7"], 0]
    assert of_type(records, "run")[0]["run_group"] == "g"
    for group in ("seed", "batch", "model", "optimizer", "scaling"):
        assert facts["config"][group] == run.config[group]
    history = [entry["item"] for entry in of_type(records, "history")]
    assert [(row["step"], row["samples"]) for row in history] == [(1, 64), (2, 128), (3, 192)]
    assert [row["train/loss"] for row in history] == [record["train/loss"] for record in run.records]
    assert {"step", "samples"} <= {metric.get("name") for metric in of_type(records, "metric")}
    assert facts["summary"]["fingerprint"] == run.fingerprint
    assert facts["summary"]["test/accuracy"] == run.metrics["test/accuracy"]


@pytest.mark.slow
def test_a_sweep_makes_one_run_per_job_in_one_group(command, tmp_path):
    command("-m", "seed=0,1", "debug=smoke", "trainer.accelerator=cpu", "hydra.sweep.dir=sweep")
    folders = [folder for job in "01" for folder in offline_runs(tmp_path / "sweep" / job)]
    assert [overview(folder)["config"]["seed"] for folder in folders] == [0, 1]
    first, second = (of_type(entries(folder), "run")[0] for folder in folders)
    assert first["run_id"] != second["run_id"] and first["display_name"] != second["display_name"]
    assert first["run_group"] == second["run_group"]


def test_without_a_login_it_logs_offline_and_says_how_to_sync(launch, tmp_path):
    hidden = ("WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "WANDB_SERVICE", "NETRC")
    # Were wandb to go online, it would reach this socket and no real server.
    with socket.create_server(("127.0.0.1", 0)) as server:
        env = {"HOME": str(tmp_path), "WANDB_BASE_URL": f"http://127.0.0.1:{server.getsockname()[1]}"}
        prefix = ["env", *(f"-u{name}" for name in hidden)]
        run = launch("logger=wandb", "debug=smoke", env=env | {"no_proxy": "127.0.0.1"}, prefix=prefix).wait()
        assert select.select([server], [], [], 0)[0] == []
    (line,) = (line for line in run.output.splitlines() if "wandb" in line and "sync" in line)
    assert "no login" in line and "API key" not in run.output
    assert [tmp_path / shlex.split(line)[-1]] == offline_runs(run.folder)
    assert overview(offline_runs(run.folder)[0])["summary"]["fingerprint"] == run.fingerprint
