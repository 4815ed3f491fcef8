"""Sweeps that are run again with more values, more trials, or by halving."""

import json
import math
import shutil
import signal
from pathlib import Path

import pandas as pd
import pytest
import yaml

from runner.launch.supervisor import supervise
from runner.sweep.jobs import Sweep
from tests.support.resume_parts import contents, released_run
from tests.support.runs import ddp, records
from tests.support.user_code.faulty.faults import faulty

SHORT = ["trainer.max_steps=2"]
PARTS = "tests.support.user_code.lightning_code.sweep_parts"
HALVING = ["hydra.launcher.halving=3", "task.monitor=val/loss"]


def stored(folder="sweep"):
    return {int(path.parent.name): json.loads(path.read_text()) for path in Path(folder).glob("*/summary.json")}


def typed(summary, key):
    return next(item.partition("=")[2] for item in summary["overrides"] if item.startswith(f"{key}="))


def test_values_can_be_added_to_any_key_and_only_new_jobs_run(sweep, tmp_path):
    sweep(*SHORT, "seed=0,1")
    before = [contents(tmp_path / "sweep" / number) for number in "01"]
    # The stored runs have the default learning rate, though it was not typed.
    grown = sweep(*SHORT, "optimizer.lr=0.2,1e-1", "seed=2,1,0")

    assert [contents(tmp_path / "sweep" / number) for number in "01"] == before
    runs = stored()
    assert [(runs[n]["lr"], typed(runs[n], "seed")) for n in range(2, len(runs))] == [
        *((0.2, seed) for seed in "210"),
        (0.1, "2"),
    ]
    assert "Job 0: optimizer.lr=0.1 seed=0" in grown.stdout
    frame = pd.DataFrame({"lr": run["lr"], **run["metrics"]} for run in runs.values())
    expected = frame.groupby("lr")["val/accuracy"].agg(["mean", "std"]).sort_values("mean", ascending=False)
    means = pd.read_csv("sweep/means.csv")
    assert list(means["jobs"]) == [f"optimizer.lr={lr}" for lr in expected.index]
    assert (list(means["count"]), list(means["over"])) == ([3, 3], ["seeds", "seeds"])
    assert means[["val/accuracy mean", "val/accuracy std"]].to_numpy() == pytest.approx(expected.to_numpy())


def test_a_logger_groups_a_grown_sweep_as_its_table_does(sweep, command):
    for grid in ("optimizer.lr=0.1 seed=0,1", "optimizer.lr=0.2 seed=0,1", "optimizer.lr=0.1 model=mlp,linear seed=2"):
        sweep(*SHORT, *grid.split())
    command("resume=sweep/0")

    names = [summary["setting"] for _, summary in sorted(stored().items())]
    assert [names.index(name) for name in names] == [0, 0, 2, 2, 0, 5]
    assert "optimizer.lr=0.2" in names[2] and "model=linear" in names[5]
    assert sorted(pd.read_csv("sweep/means.csv")["count"]) == [1, 2, 3]


def test_equal_jobs_run_once_and_another_layout_is_another_job(sweep):
    sweep(*SHORT, "batch.slices=8,null", "hydra.launcher.n_jobs=2")
    assert list(stored()) == [0]
    sweep(*SHORT, "batch.slices=8", *ddp(2))
    assert {number: run["replicas"] for number, run in stored().items()} == {0: 1, 1: 2}


def test_a_job_on_other_data_is_another_job(sweep):
    for name, flip in (("a", 0), ("b", 1)):
        Path(f"{name}.csv").write_text("x,y\n" + "".join(f"{n / 7},{'uv'[(n > 40) ^ flip]}\n" for n in range(80)))
        sweep(*SHORT, "data=table", f"data.path={name}.csv", "data.target=y")

    assert len({run["data"]["train"]["hash"] for run in stored().values()}) == 2


def test_a_stored_job_keeps_the_factor_and_the_warm_up_of_its_release(sweep, train):
    grid = ["scaling=linear", "trainer.nodes=2"]
    old = train(*grid, *SHORT, "scaling.factor=1", "scaling.warmup_steps=100")
    overrides = [item for item in old.summary["overrides"] if not item.startswith("scaling.")]
    shutil.copytree(old.folder, "sweep/0")
    Path("sweep/0/summary.json").write_text(json.dumps(old.summary | {"overrides": overrides}))

    sweep(*grid, "trainer.max_steps=3")

    scaling = yaml.safe_load(Path("sweep/0/config.yaml").read_text())["scaling"]
    assert (list(stored()), stored()[0]["steps"], scaling["factor"], scaling["warmup_steps"]) == ([0], 3, 1, 100)


def test_a_job_of_an_earlier_release_keeps_the_defaults_that_it_had(sweep):
    old = released_run("sweep/0")
    task, overrides = old.config["task"], [item for item in old.summary["overrides"] if "hydra." not in item]
    for steps in (6, 7):  # The second finds a summary that this release has written.
        sweep(*overrides, f"trainer.max_steps={steps}")

    config = yaml.safe_load(Path("sweep/0/config.yaml").read_text())
    assert (list(stored()), stored()[0]["steps"], config["task"]["metrics"]) == ([0], 7, task["metrics"])


def test_a_setting_with_a_diverged_seed_does_not_win(sweep):
    # Only seed 2 reaches the fault's step.
    grid = ["trainer.max_steps=4", "+model.step=${seed}", *faulty("raises")]
    sweep(*grid, "optimizer.lr=0.1", "seed=2,98", code=1)
    result = sweep(*grid, "optimizer.lr=0.0001", "seed=98,99")

    means = pd.read_csv("sweep/means.csv")
    assert means[["optimizer.lr", "count", "failed"]].to_numpy().tolist() == [[0.0001, 2, 0], [0.1, 1, 1]]
    assert means["val/accuracy mean"].is_monotonic_increasing
    assert "optimizer.lr=0.0001 is best" in result.stdout


def test_a_stored_study_goes_on_with_new_trials_and_a_nan_fails_one(sweep, monkeypatch):
    optuna = pytest.importorskip("optuna")
    study = ["experiment=optuna_search", *SHORT, "hydra.sweeper.n_trials=2", "hydra.sweeper.study_name=a"]
    study.append(f"hydra.sweeper.storage='sqlite:///{Path('study.db').absolute()}'")
    sweep(*study)

    def spoil_one(job, *arguments):
        ended = supervise(job, *arguments)
        if job.folder.endswith("2"):
            ended.summary["metrics"]["val/loss"] = math.nan
        return ended

    monkeypatch.setattr("runner.sweep.launcher.supervise", spoil_one)
    sweep(*study)

    assert len({run["lr"] for run in stored().values()}) == 4
    trials = optuna.load_study("a", "sqlite:///study.db").trials
    assert [trial.state.name for trial in trials] == ["COMPLETE", "COMPLETE", "FAIL", "COMPLETE"]


@pytest.mark.slow
def test_halving_over_27_jobs_survives_an_interruption_and_trains_the_winner_as_unbroken(sweep, train, monkeypatch):
    experiment = ["trainer.max_steps=54", "scheduler=cosine", HALVING[1]]
    grid = [*HALVING, *experiment, "optimizer.lr=0.001,0.003,0.01,0.03,0.06,0.1,0.2,0.4,0.8"]
    grid += ["optimizer.momentum=0.0,0.5,0.9", "hydra.launcher.n_jobs=2"]

    def stop_in_the_second_rung(self, entry, check=Sweep.check):
        if sum(run["steps"] == 6 for run in stored().values()) >= 3:
            signal.raise_signal(signal.SIGTERM)
        return check(self, entry)

    with monkeypatch.context() as patch:
        patch.setattr(Sweep, "check", stop_in_the_second_rung)
        sweep(*grid, code=128 + signal.SIGTERM)
    assert max(run["steps"] for run in stored().values()) == 6
    sweep(*grid)

    runs, alive = stored(), range(27)
    for step, kept in ((2, 9), (6, 3), (18, 1)):
        logs = {n: {line["step"]: line for line in records(Path(f"sweep/{n}"))} for n in alive}
        alive = sorted(alive, key=lambda n, logs=logs, step=step: logs[n][step]["val/loss"])[:kept]
        assert {n for n, run in runs.items() if run["steps"] > step} == set(alive)
    assert sum(run["steps"] for run in runs.values()) == 18 * 2 + 6 * 6 + 2 * 18 + 54 <= 27 * 54 / 4
    assert sorted(run["status"] for run in runs.values()) == ["finished"] + ["pruned"] * 26
    winner = runs[alive[0]]
    own = [item for item in winner["overrides"] if item.startswith("optimizer.")]
    assert winner["fingerprint"] == train(*experiment, *own).fingerprint


@pytest.mark.parametrize(
    "more",
    [
        ["scheduler._target_=torch.optim.lr_scheduler.ReduceLROnPlateau", "+scheduler.patience=0", "batch.size=256"],
        [f"model._target_={PARTS}.Sensitive", "+model.lr=${optimizer.lr}"],
        [f"model._target_={PARTS}.Annealed", "+model.lr=${optimizer.lr}", "batch.slicing=step"],
        [f"callbacks.own._target_={PARTS}.Jitters"],
        pytest.param(["scaling=linear", "callbacks=ema", "strategy=fsdp", "trainer.nodes=2"], marks=pytest.mark.slow),
        pytest.param(["strategy=parameter_server", "strategy.servers=2", "trainer.nodes=2"], marks=pytest.mark.slow),
    ],
)
def test_halving_keeps_a_settings_seeds_together(sweep, train, more):
    experiment = ["trainer.max_steps=20", HALVING[1], *more]
    sweep(*HALVING, *experiment, "optimizer.lr=0.0001,0.5", "seed=0,1")

    runs = stored()
    assert [runs[number]["status"] for number in range(4)] == ["pruned", "pruned", "finished", "finished"]
    assert runs[3]["fingerprint"] == train(*experiment, "optimizer.lr=0.5", "seed=1").fingerprint
    assert list(pd.read_csv("sweep/sweep.csv")["status"]) == ["finished", "finished", "pruned", "pruned"]


def test_a_loser_that_was_interrupted_at_its_rung_is_pruned(sweep):
    grid, file = [*HALVING, "trainer.max_steps=6", "optimizer.lr=0.0001,0.5"], Path("sweep/0/summary.json")
    sweep(*grid)
    file.write_text(json.dumps((pruned := stored()[0]) | {"status": "interrupted"}))
    sweep(*grid)

    assert stored()[0] == pruned and list(pd.read_csv("sweep/sweep.csv")["status"]) == ["finished", "pruned"]


def test_halving_stops_where_it_cannot_rank(sweep):
    assert "from 2" in sweep("hydra.launcher.halving=1", "seed=0,1", code=2).stderr
    assert "task.monitor" in sweep(*HALVING, *SHORT, "seed=0,1", "trainer.limit_val_batches=0", code=1).stderr
