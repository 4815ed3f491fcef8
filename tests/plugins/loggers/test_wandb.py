import json
import select
import shlex
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from runner.contracts import RunInfo
from runner.plugins.loggers.wandb.values import encode
from runner.records.tracker import Tracker
from tests.support.runs import ddp
from tests.support.wandb_files import entries, of_type, offline_runs, overview, table


@pytest.fixture(autouse=True)
def staging(tmp_path, monkeypatch):
    """wandb keeps copies of artifacts, by default in the home folder."""
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path / "staging"))
    monkeypatch.setenv("WANDB_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.slow
def test_three_replicas_make_one_run_that_matches_the_folder(train):
    names = ["logger.project=p", "logger.entity=e", "logger.name=n", "logger.group=g", "logger.tags=[a,7]"]
    run = train("logger=wandb", *names, "logger.log_weights=true", "debug=smoke", *ddp(3))
    (folder,) = offline_runs(run.folder)
    facts, records = overview(folder), entries(folder)
    assert [facts[key] for key in ("project", "entity", "name", "tags", "exit_code")] == ["p", "e", "n", ["a", "7"], 0]
    assert of_type(records, "run")[0]["run_group"] == "g"
    for group in ("seed", "batch", "model", "optimizer", "scaling"):
        assert facts["config"][group] == run.config[group]
    history = [entry["item"] for entry in of_type(records, "history") if "train/loss" in entry["item"]]
    assert [(row["step"], row["samples"]) for row in history] == [(1, 64), (2, 128), (3, 192)]
    assert [row["train/loss"] for row in history] == [record["train/loss"] for record in run.records]
    assert {"step", "samples"} <= {metric.get("name") for metric in of_type(records, "metric")}
    assert facts["summary"]["fingerprint"] == run.fingerprint
    assert facts["summary"]["test/accuracy"] == run.metrics["test/accuracy"]
    assert facts["config"]["experiment_hash"] == run.summary["experiment_hash"]
    assert of_type(records, "run")[0]["job_type"] == "ddp"
    for key in ("replica/2/loss", "samples_per_second", "waiting_share"):
        assert [row[key] for row in history] == [record[key] for record in run.records]
    cells = table(folder, "test/confusion_matrix_table")["data"]
    assert [count for *_, count in cells] == [count for row in run.metrics["test/confusion_matrix"] for count in row]
    (weights,) = (one for one in of_type(records, "artifact") if one["type"] == "model")
    (file,) = weights["manifest"]["contents"]
    assert (file["path"], int(file["size"])) == ("weights.pt", (run.folder / "weights.pt").stat().st_size)


@pytest.mark.slow
def test_jobs_log_at_once_and_a_table_joins_one_of_them(tmp_path):
    node = {"_target_": "runner.plugins.loggers.Wandb", "project": "p", "tags": [], "log_weights": False}
    node |= dict.fromkeys(("entity", "name", "group", "mode"))
    infos = [RunInfo(f"id{seed}", tmp_path / str(seed), {"seed": seed}, f"seed={seed}", "ddp", "g") for seed in (0, 1)]
    warnings = []

    def job(info, status):
        summary = {"status": status, "fingerprint": info.id, "class_names": ["cat", "dog"]}
        summary["metrics"] = {"test/confusion_matrix": [[3, 1], [0, 2]], "score": 2}
        info.folder.mkdir()
        (info.folder / "summary.json").write_text(json.dumps(summary))
        tracker = Tracker(node, warnings.append)
        tracker.open(info)
        tracker.receive(json.dumps(["define_metric", encode(["score"]), encode({"summary": "max"})]), 0)
        tracker.log({"step": 1, "train/loss": info.config["seed"], "score": 3})
        tracker.log({"step": 2, "score": 2})
        tracker.close(summary, lambda: False)

    with ThreadPoolExecutor() as pool:
        list(pool.map(job, infos, ["finished", "failed"]))
    rows = [["=1+1", 0.5, 1], ["b", None, "auto"]]
    line = Tracker(node, warnings.append).publish_table(infos[1], ["job", "loss", "mixed"], rows, lambda: False)
    assert not warnings and "wandb sync" in line
    (finished,), (failed, added) = (offline_runs(info.folder) for info in infos)
    facts = [overview(folder) for folder in (finished, failed, added)]
    assert [(one["summary"]["fingerprint"], one["exit_code"]) for one in facts] == [("id0", 0), ("id1", 1), ("id1", 1)]
    assert [one["summary"]["train/loss"] for one in facts[:2]] == [0, 1]
    assert [one["summary"]["score"] for one in facts] == [{"max": 3}] * 3
    assert of_type(entries(added), "run")[0]["run_id"] == "id1"
    assert table(added, "sweep")["data"] == [["=1+1", 0.5, "1"], ["b", None, "auto"]]
    assert table(finished, "test/confusion_matrix_table")["data"][:2] == [["cat", "cat", 3], ["cat", "dog", 1]]


@pytest.mark.slow
@pytest.mark.parametrize("server_is", ["closed", "silent"])
def test_an_outage_falls_back_to_offline(launch, tmp_path, server_is):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if server_is == "silent":
            server.listen()
        env = {"WANDB_BASE_URL": f"http://127.0.0.1:{server.getsockname()[1]}", "no_proxy": "127.0.0.1"}
        env |= {"HOME": str(tmp_path), "WANDB_MODE": "online", "WANDB_API_KEY": "0" * 40}
        run = launch("logger=wandb", "debug=smoke", env=env, prefix=["env", "-uWANDB_SERVICE"]).wait()
    assert "127.0.0.1 did not answer" in run.output
    assert overview(*offline_runs(run.folder))["summary"]["fingerprint"] == run.fingerprint


@pytest.mark.slow
def test_a_sweep_makes_one_run_per_job_in_one_group(command, tmp_path):
    command("-m", "seed=0,1", "debug=smoke", "trainer.accelerator=cpu", "hydra.sweep.dir=sweep")
    jobs = [offline_runs(tmp_path / "sweep" / job) for job in "01"]
    ((best, added),) = (job for job in jobs if len(job) > 1)  # The table's folder belongs to a job's run.
    assert of_type(entries(added), "run")[0]["run_id"] == of_type(entries(best), "run")[0]["run_id"]
    assert of_type(entries(added), "run")[0]["run_group"] == "sweep"  # Adding the table must not move that run.
    assert len(table(added, "sweep")["data"]) == 2
    folders = [job[0] for job in jobs]
    configs = [overview(folder)["config"] for folder in folders]
    assert [(config["seed"], config["choices"]["model"]) for config in configs] == [(0, "mlp"), (1, "mlp")]
    assert configs[0]["setting"] == configs[1]["setting"]
    first, second = (of_type(entries(folder), "run")[0] for folder in folders)
    assert first["run_id"] != second["run_id"] and first["display_name"] != second["display_name"]
    assert first["run_group"] == second["run_group"] == "sweep"


@pytest.mark.slow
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


class Failing(BaseHTTPRequestHandler):
    """A server whose front answers, and which fails every request that has a key."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_error(500 if "Authorization" in self.headers else 401)


@pytest.mark.slow
def test_a_server_that_never_accepts_the_run_leaves_it_offline(launch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Failing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
        env |= {"HOME": str(tmp_path), "WANDB_MODE": "online", "WANDB_API_KEY": "0" * 40}
        run = launch("logger=wandb", "debug=smoke", env=env, prefix=["env", "-uWANDB_SERVICE"]).wait()
        server.shutdown()
    assert "wandb logged offline" in run.output and "did not answer" not in run.output, run.output
    assert overview(*offline_runs(run.folder))["summary"]["fingerprint"] == run.fingerprint
