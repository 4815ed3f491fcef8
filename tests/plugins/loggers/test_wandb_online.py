"""What a logged-in user's own wandb settings do, seen from a stand-in for the server."""

import json
import os
import shlex
import shutil
import signal
import sys
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import yaml

from runner.config.build import build
from runner.contracts import RunInfo
from runner.files import to_json
from runner.internals.wandb import has_login
from runner.plugins.loggers.wandb.client import WandbClient
from runner.records.tracker import Tracker
from tests.support.runs import REPOSITORY, Result, call, is_alive, wait_until
from tests.support.stand_ins.clusters import LOCAL_SSH
from tests.support.stand_ins.wandb_server import ENTITY, KEY, SWEEP, Server
from tests.support.wandb_files import offline_runs, overview

NODE = yaml.safe_load((REPOSITORY / "conf/logger/wandb.yaml").read_text())
FAILED = {"status": "failed", "error": "No space left.", "fingerprint": None, "metrics": {}}
FINISHED = {"status": "finished", "fingerprint": "abc", "metrics": {"test/loss": 0.5}}


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    import wandb

    wandb.teardown()
    with Server() as server:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "XDG_")) or name == "NETRC"]:
            monkeypatch.delenv(name)
        variables = {"HOME": tmp_path, "WANDB_BASE_URL": server.url, "no_proxy": "127.0.0.1"}
        # wandb's system monitor may ask a cloud's metadata service.
        variables |= {"WANDB_ERROR_REPORTING": "false", "WANDB__DISABLE_STATS": "true"}
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        (tmp_path / ".netrc").write_text(f"machine 127.0.0.1:{server.server_port} login user password {KEY}\n")
        (tmp_path / ".netrc").chmod(0o600)
        monkeypatch.chdir(tmp_path)
        yield server
        wandb.teardown()


@pytest.fixture
def info(tmp_path):
    return RunInfo("ours", tmp_path / "run", {"seed": 0}, "seed=0", "single")


def logged(info, steps=(1, 2), summary=FINISHED, **settings):
    """The logger's last line."""
    warnings = []
    info.folder.mkdir(exist_ok=True)
    (info.folder / "summary.json").write_text(to_json(summary))
    tracker = Tracker(NODE | settings, warnings.append)
    tracker.open(info)
    for step in steps:
        tracker.log({"step": step})
    line = tracker.close(summary, lambda: False)
    assert not warnings
    return line


def write_mode(folder, mode):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "settings").write_text(f"[default]\nmode = {mode}\n")


def sync(line):
    call(sys.executable, "-m", *shlex.split(line.partition("To upload the run: ")[2]))


def export(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", value)


def test_a_run_is_uploaded_under_our_names(server, info):
    assert "wandb has the run" in logged(info)
    run = server.runs[f"{ENTITY}/lockstep/ours"]
    assert (run.fields["displayName"], run.fields["jobType"], run.config["seed"]) == ("seed=0", "single", 0)
    assert [row["step"] for row in run.history] == [1, 2]
    assert (run.summary["fingerprint"], run.exit_code) == ("abc", 0)


@pytest.mark.parametrize("mode", ["offline", "disabled"])
@pytest.mark.parametrize("place", ["wandb", ".wandb", ".config/wandb", "CONFIG_DIR", "DIR", "MODE"])
def test_nothing_is_sent_once_the_user_has_turned_wandb_off(server, info, tmp_path, monkeypatch, mode, place):
    if place.isupper():
        export(monkeypatch, **{place: mode if place == "MODE" else str(tmp_path / "other")})
    write_mode(tmp_path / {"CONFIG_DIR": "other", "DIR": "other/wandb"}.get(place, place), mode)
    logged(info)
    assert server.requests == []
    assert len(offline_runs(info.folder)) == (mode == "offline")


def test_turning_it_off_between_two_runs_of_one_process_holds(server, info, tmp_path):
    logged(info)
    write_mode(tmp_path / "wandb", "offline")
    logged(replace(info, id="second", folder=tmp_path / "second"))
    assert list(server.runs) == [f"{ENTITY}/lockstep/ours"]


@pytest.mark.parametrize("mode", ["offline", "disabled"])
@pytest.mark.parametrize("how", ["command", "variable", "key"])
def test_a_run_that_was_kept_private_stays_so_in_another_folder(server, info, tmp_path, monkeypatch, mode, how):
    import wandb

    with monkeypatch.context() as shell:
        if how == "command":
            write_mode(tmp_path / "wandb", mode)
        export(shell, **({"MODE": mode} if how == "variable" else {}))
        logged(info, summary=FAILED, mode=mode if how == "key" else None)
        wandb.teardown()
    for folder in offline_runs(info.folder):  # Or else those that await `wandb sync` would hold it back.
        shutil.rmtree(folder)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    resumed = replace(info, resumed=True)

    assert "logger.mode=online" in logged(resumed)
    if mode == "disabled":
        Tracker(NODE, pytest.fail).publish_table(info, ["job"], [[0]], lambda: False)
    assert server.requests == []
    assert len(offline_runs(info.folder)) == (mode == "offline")


def test_the_key_lifts_a_stored_mode_for_good(server, info):
    logged(info, mode="disabled")
    logged(replace(info, resumed=True), steps=[3], mode="online")
    logged(replace(info, resumed=True), steps=[4])
    assert [row["step"] for row in server.runs[f"{ENTITY}/lockstep/ours"].history] == [3, 4]


@pytest.mark.parametrize("resumed", [True, False], ids=["a resume of a run that stored no mode", "a rerun"])
def test_the_mode_of_the_folder_where_a_run_began_holds(server, info, tmp_path, resumed):
    write_mode(tmp_path / "project/wandb", "disabled")
    logged(replace(info, resumed=resumed), summary=FINISHED | {"working_folder": str(tmp_path / "project")})
    assert server.requests == []


def test_a_mode_given_to_wandb_setup_holds(server, info):
    import wandb

    wandb.setup(wandb.Settings(mode="offline"))
    assert "offline" in logged(info)
    assert server.requests == []


def test_a_variable_that_wandb_refuses_does_not_make_it_forget_the_mode(server, info, monkeypatch):
    export(monkeypatch, TAGS="", MODE="offline")
    for _ in range(2):
        with pytest.raises(AssertionError, match="Tag at index 0 is empty"):
            logged(info)
    assert server.requests == []


def test_the_variables_hold_unless_a_key_is_set(server, info, tmp_path, monkeypatch):
    export(monkeypatch, PROJECT="p", ENTITY="e", RUN_ID="theirs", NAME="n", TAGS="a,b", RUN_GROUP="g", JOB_TYPE="j")
    export(monkeypatch, NOTES="why")
    keys = ("displayName", "tags", "groupName", "jobType", "notes")
    logged(info)
    assert [server.runs["e/p/theirs"].fields[key] for key in keys] == ["n", ["a", "b"], "g", "j", "why"]
    write_mode(tmp_path / "wandb", "offline")
    logged(
        replace(info, folder=tmp_path / "2"), project="P", entity="E", name="N", tags=["T"], group="G", mode="online"
    )
    assert [server.runs["E/P/theirs"].fields[key] for key in keys] == ["N", ["T"], "G", "j", "why"]


@pytest.mark.parametrize("agent", [{}, {"SWEEP_ID": "s", "PROJECT": "lockstep", "RESUME": "must"}])
def test_the_jobs_of_a_sweep_keep_ids_of_their_own(server, info, tmp_path, monkeypatch, agent):
    export(monkeypatch, RUN_ID="theirs", **agent)
    for job in "01":
        logged(replace(info, id=job, folder=tmp_path / job, sweep="g"))
    assert list(server.runs) == [f"{ENTITY}/lockstep/{job}" for job in "01"]


def test_an_agents_trial_is_the_run_that_it_has_named(server, info, monkeypatch):
    export(monkeypatch, RUN_ID="trial", SWEEP_ID="s", PROJECT="p", ENTITY="e")
    logged(info)
    assert {path: run.fields["sweep"] for path, run in server.runs.items()} == {"e/p/trial": "s"}


@pytest.mark.parametrize(
    "first,second",
    [("online", "online"), ("offline", "online"), pytest.param("online", "offline", marks=pytest.mark.slow)],
)
def test_a_resume_in_another_shell_goes_on_in_the_same_run(server, info, monkeypatch, first, second):
    import wandb

    with monkeypatch.context() as shell:
        export(shell, RUN_ID="theirs", PROJECT="p", NAME="n", MODE=first)
        logged(info, steps=(1, 2, 3), summary=FAILED)
        wandb.teardown()
    with monkeypatch.context() as shell:
        export(shell, RUN_ID="another", PROJECT="q", MODE=second)
        line = logged(replace(info, resumed=True), steps=(3, 4))
        wandb.teardown()
    if "offline" in (first, second):
        sync(line)
    assert list(server.runs) == [f"{ENTITY}/p/theirs"]
    (run,) = server.runs.values()
    assert [(row["_step"], row["step"]) for row in run.history] == list(enumerate([1, 2, 3, 3, 4]))
    assert (run.fields["displayName"], run.summary["status"], run.exit_code) == ("n", "finished", 0)
    assert "error" not in run.summary


def test_a_run_of_the_first_release_resumes_under_its_own_id(server, info, monkeypatch):
    export(monkeypatch, RUN_ID="theirs", PROJECT="p")
    logged(replace(info, resumed=True), project="lockstep")
    assert list(server.runs) == [f"{ENTITY}/lockstep/ours"]


def test_a_sweeps_table_joins_the_run_and_leaves_its_summary(server, info):
    logged(info)
    warnings = []
    Tracker(NODE, warnings.append).publish_table(info, ["job"], [[0]], lambda: False)
    (run,) = server.runs.values()
    assert not warnings and [row["_step"] for row in run.history] == [0, 1, 2]
    assert (run.summary["sweep"]["nrows"], run.summary["fingerprint"]) == (1, "abc")


def test_a_login_under_the_default_servers_old_name_is_found(tmp_path):
    import wandb

    default = wandb.Settings().base_url  # It is only looked up in the file.
    assert not has_login(default)
    (tmp_path / ".netrc").write_text(f"machine api.wandb.ai login user password {KEY}\n")
    assert has_login(default)


def terminate_service():
    (service,) = (child for child in psutil.Process().children() if is_alive(child) and child.name() == "wandb-core")
    service.terminate()
    wait_until(lambda: not is_alive(service))


@pytest.mark.parametrize("mode,killed_after", [("online", 2), ("online", 4), ("offline", 2)])
def test_a_run_is_whole_although_wandbs_service_was_terminated(server, info, mode, killed_after):
    info.folder.mkdir()
    logger = build("logger", NODE | {"mode": mode})
    logger.open(info)
    for step in range(1, 5):
        with (info.folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"step": step}) + "\n")
        logger.log({"step": step})
        if step == killed_after:
            terminate_service()
    line = logger.close(FAILED)
    if mode == "offline":
        sync(line)
    (run,) = server.runs.values()
    assert [row["step"] for row in run.history] == [1, 2, 3, 4]
    assert (run.summary["error"], run.exit_code) == (FAILED["error"], 1)


def test_an_offline_run_keeps_the_users_rows_although_wandbs_service_was_terminated(server, info):
    info.folder.mkdir()
    logger = build("logger", NODE | {"mode": "offline"})
    logger.open(info)
    run = WandbClient(SimpleNamespace(send=lambda message: logger.receive(message, 1))).experiment
    run.log({"mine": 1})
    terminate_service()
    run.log({"mine": 2})
    sync(logger.close(FAILED))
    (uploaded,) = server.runs.values()
    assert [row["mine"] for row in uploaded.history] == [1, 2]


def test_the_jobs_of_a_sweep_share_one_new_service(server, info, tmp_path):
    loggers = {job: build("logger", NODE) for job in "01"}
    for job, logger in loggers.items():
        logger.open(replace(info, id=job, folder=tmp_path / job, sweep="g"))
    terminate_service()
    for logger in loggers.values():
        logger.close(FAILED)
    terminate_service()
    logged(info)
    assert [run.summary["status"] for run in server.runs.values()] == ["failed", "failed", "finished"]


@pytest.mark.slow
@pytest.mark.parametrize("reaches", ["the group", "every process"])
def test_sigterm_leaves_a_whole_run_after_wandb_offline(server, launch, reaches):
    call(sys.executable, "-m", "wandb", "offline")
    started = launch("logger=wandb", "trainer.max_steps=1000000")
    started.wait_for_step(20)
    wait_until(lambda: (started.folder / "wandb/run.json").exists())
    for process in started.descendants() if reaches == "every process" else ():
        process.terminate()
    os.killpg(started.pid, signal.SIGTERM)
    run = started.wait(128 + signal.SIGTERM)
    assert server.requests == [] and "logger failed" not in run.output
    sync(run.stdout.splitlines()[-1])
    (uploaded,) = server.runs.values()
    assert [row["train/loss"] for row in uploaded.history] == [record["train/loss"] for record in run.records]
    assert uploaded.summary["status"] == "interrupted"


@pytest.mark.slow
def test_wandb_offline_holds_on_the_first_host_of_an_ssh_cluster(server, train, tmp_path):
    write_mode(tmp_path / "wandb", "offline")
    (tmp_path / "there").mkdir()
    cluster = ["cluster=ssh", "cluster.hosts=[a]", f"cluster.command=[sh,'{LOCAL_SSH}']"]
    run = train("logger=wandb", "debug=smoke", *cluster, f"cluster.workdir={tmp_path / 'there'}")
    assert server.requests == []
    assert overview(*offline_runs(run.folder))["summary"]["fingerprint"] == run.fingerprint


@pytest.mark.slow
def test_a_training_run_and_its_resume_are_one_run_on_the_server(server, train, command, monkeypatch):
    export(monkeypatch, RUN_ID="theirs")
    run = train("logger=wandb", "trainer.max_steps=10")
    command(f"resume={run.folder}", "trainer.max_steps=20")
    assert list(server.runs) == [f"{ENTITY}/lockstep/theirs"]
    (uploaded,) = server.runs.values()
    losses = [row["train/loss"] for row in uploaded.history if "train/loss" in row]
    assert losses == [record["train/loss"] for record in run.records]
    assert uploaded.summary["fingerprint"] == run.fingerprint


@pytest.mark.slow
def test_an_agent_makes_one_run_of_each_trial_of_the_example_sweep(server, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
    example = REPOSITORY / "examples/wandb_sweep/sweep.yaml"
    keys = yaml.safe_load(example.read_text())["parameters"]
    trials = {"a": ("mlp", 0.25, 0.0), "b": ("cnn", 5e-05, 0.9)}
    trials = {name: dict(zip(keys, values, strict=True)) for name, values in trials.items()}
    trials["b"] |= {"strategy": "ddp", "trainer.nodes": 2, "logger.project": "not-the-sweeps"}
    server.trials = dict(trials)

    call(sys.executable, "-m", "wandb", "sweep", example)
    printed = call(sys.executable, "-m", "wandb", "agent", "--count", 2, f"{ENTITY}/lockstep/{SWEEP}")

    assert list(server.runs) == [f"{ENTITY}/lockstep/{name}" for name in trials], printed
    folders = sorted(tmp_path.glob("outputs/*/*"), key=lambda folder: (folder / "summary.json").stat().st_mtime)
    for trial, uploaded, folder in zip(trials.values(), server.runs.values(), folders, strict=True):
        run = Result(0, "", "", folder)
        assert (run.summary["choices"]["model"], run.config["optimizer"]["lr"]) == (
            trial["model"],
            trial["optimizer.lr"],
        )
        assert (uploaded.fields["sweep"], uploaded.exit_code) == (SWEEP, 0)
        assert uploaded.config.items() >= trial.items()
        assert uploaded.config["model._target_"] == run.config["model"]["_target_"]
        assert uploaded.summary["fingerprint"] == run.fingerprint
        assert uploaded.summary[yaml.safe_load(server.sweep)["metric"]["name"]] == run.metrics["val/accuracy"]


def test_the_summary_has_the_best_score_and_keeps_what_the_user_defined(server, info):
    best = {"metric": "val/accuracy", "value": 0.9, "step": 1}
    summary = FINISHED | {"metrics": {"val/accuracy": 0.7, "val/loss": 0.4, "test/loss": 0.5}, "best": best}
    info.folder.mkdir()
    tracker = Tracker(NODE | {"tags": ["t" * 100]}, pytest.fail)
    users = WandbClient(SimpleNamespace(send=lambda call: tracker.receive(json.dumps(call), 0))).experiment
    tracker.open(info)
    users.define_metric("val/acc*", summary="max")
    users.summary["test/loss"] = 0.25
    for step, accuracy in ((1, 0.9), (2, 0.7)):
        tracker.log({"step": step, "val/accuracy": accuracy})
    tracker.close(summary, lambda: False)

    (run,) = server.runs.values()
    names = ("val/accuracy", "val/loss", "test/loss", "best/val/accuracy", "best/step")
    assert [run.summary[name] for name in names] == [{"max": 0.9}, 0.4, 0.25, 0.9, 1]
    assert run.fields["tags"] == ["t" * 64]


def test_a_project_that_wandb_would_refuse_is_refused_before_the_run(train):
    assert "logger.entity" in train("logger=wandb", "logger.project=team/project", code=2).stderr
