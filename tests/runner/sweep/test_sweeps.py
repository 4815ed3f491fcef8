import csv
import itertools
import json
import signal
from pathlib import Path

import pytest
import yaml

from runner.sweep.grid import CHECKED_FIRST, MAX_CHECKED_UP_FRONT, checking_order
from runner.sweep.jobs import Sweep
from runner.sweep.launcher import Gpus
from tests.support import wandb_files
from tests.support.resume_parts import contents
from tests.support.runs import records, wait_until
from tests.support.user_code.faulty.faults import faulty

SHORT = ["trainer.max_steps=4", "trainer.log_every_n_steps=1"]


def summaries(result):
    return [json.loads(path.read_text()) for path in sorted(result.folder.glob("*/summary.json"))]


def fingerprints(result):
    return [summary["fingerprint"] for summary in summaries(result)]


def table(result):
    with (result.folder / "sweep.csv").open() as file:
        return list(csv.DictReader(file))


def test_a_sweep_crosses_strategies(sweep):
    result = sweep(*SHORT, "strategy=single,ddp,parameter_server", "trainer.nodes=2")

    assert len(set(fingerprints(result))) == 1
    assert [summary["replicas"] for summary in summaries(result)] == [1, 2, 2]
    assert [row["name"] for row in table(result)] == ["strategy=single", "strategy=ddp", "strategy=parameter_server"]


@pytest.mark.slow
def test_scaling_follows_each_jobs_own_nodes(sweep):
    result = sweep(*SHORT, "strategy=ddp", "trainer.nodes=1,2,4", "scaling=fixed,linear")

    assert [summary["global_batch"] for summary in summaries(result)] == [64, 64, 64, 128, 64, 256]
    assert len({fingerprints(result)[job] for job in (0, 1, 2, 4)}) == 1


def test_jobs_at_once_give_the_serial_results_best_first(sweep):
    grid = [*SHORT, "optimizer.lr=0.001,0.5,0.1", "task.monitor=val/loss"]
    serial, together = sweep(*grid), sweep(*grid, "hydra.launcher.n_jobs=3", folder="together")

    assert fingerprints(together) == fingerprints(serial)
    assert len(set(fingerprints(serial))) == 3
    assert together.stdout.index("[2] Job 2") < together.stdout.index("Finished")
    losses = [summary["metrics"]["val/loss"] for summary in summaries(serial)]
    assert [int(row["job"]) for row in table(together)] == sorted(range(3), key=losses.__getitem__) != [0, 1, 2]


@pytest.mark.parametrize("who", ["replica 1", pytest.param("all", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_job_that_raises_spoils_no_other(sweep, who):
    # The second job alone reaches the fault's step.
    grid = [*SHORT, "strategy=ddp", "trainer.nodes=2", "seed=98,2,99", "+model.step=${seed}"]
    result = sweep(*grid, *faulty("raises", who=who), logger="wandb", code=1)

    assert [summary["status"] for summary in summaries(result)] == ["finished", "failed", "finished"]
    assert result.stderr.count("ValueError: a planted fault") == 1
    assert "Job 1 failed: ValueError: a planted fault" in result.stdout
    assert table(result)[-1]["job"] == "1"
    runs = [wandb_files.offline_runs(result.folder / str(job)) for job in range(3)]
    assert len({run.name.rpartition("-")[2] for found in runs for run in found}) == 3
    assert [bool(wandb_files.overview(found[0])["exit_code"]) for found in runs] == [False, True, False]


def test_a_sweep_run_again_skips_and_resumes(sweep, tmp_path):
    grid = [*SHORT, "seed=0,1", *faulty("is_terminated", step=2, marker=tmp_path / "once")]
    first = sweep(*grid, code=1)
    assert [summary["status"] for summary in summaries(first)] == ["interrupted", "finished"]
    finished = contents(first.folder / "1")

    again = sweep(*grid)

    assert "Resuming from step" in again.stdout
    assert finished == contents(first.folder / "1")
    assert fingerprints(again) == fingerprints(sweep(*grid, folder="unbroken"))
    assert [record["step"] for record in records(again.folder / "0")] == [1, 2, 3, 4]
    assert "A run can only be made longer" in sweep(*grid, "trainer.max_steps=2", code=2).stderr


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("batch.size=64,0", "batch.size=0"),
        ("hydra.launcher.n_jobs=0", "hydra.launcher.n_jobs=0"),
        ("hydra.sweep.subdir=same", "would share the folder"),
    ],
)
def test_no_job_starts_unless_all_can(sweep, override, message):
    result = sweep("seed=0,1", override, code=2)

    assert message in result.stderr
    assert not result.folder.exists()


@pytest.mark.parametrize("name", ["means.csv", "sweep.csv"])
def test_a_users_file_is_not_replaced(sweep, name):
    Path("sweep").mkdir()
    Path("sweep", name).write_text("mine")

    assert name in sweep("seed=0,1", code=2).stderr
    assert [path.read_text() for path in Path("sweep").iterdir()] == ["mine"]


@pytest.fixture
def checked(monkeypatch):
    """The numbers of the jobs checked so far. `checked.then` is called after each check."""

    class Checked(list):
        then = staticmethod(lambda: None)

    def check(self, entry, original=Sweep.check):
        found.append(entry.place)
        found.then()
        return original(self, entry)

    found = Checked()
    monkeypatch.setattr(Sweep, "check", check)
    return found


def test_every_value_is_among_the_first_jobs_checked():
    keys = [[f"{key}={value}" for value in range(count)] for key, count in (("a", 10), ("b", 4), ("c", 25))]
    jobs = list(itertools.product(*keys))
    order = checking_order(jobs)

    assert sorted(order) == list(range(1000))
    assert {item for place in order[:25] for item in jobs[place]} == set(itertools.chain(*keys))
    assert order[:2] == [0, 999]


@pytest.mark.parametrize("grid", [["seed=range(500)", "batch.size=64,32,0"], ["seed=range(998,-2,-1)"]])
def test_a_wrong_value_in_a_large_sweeps_last_job_refuses_it(sweep, grid):
    result = sweep(*grid, code=2)

    assert "is not valid" in result.stderr
    assert not result.folder.exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_checks_and_leaves_nothing(sweep, checked, number):
    checked.then = lambda: len(checked) == 3 and signal.raise_signal(number)
    result = sweep("seed=range(1000)", code=128 + number)

    assert len(checked) == 3
    assert "Checking 1,000 jobs" in result.stdout
    assert not result.folder.exists()


def test_a_large_sweep_starts_after_a_few_checks(sweep, checked, tmp_path):
    def stop_at_the_first_checks_meanwhile():
        if len(checked) == CHECKED_FIRST + 2:  # The one before was job 0's, as it started.
            wait_until(lambda: (tmp_path / "sweep/0/weights.pt").exists())
            signal.raise_signal(signal.SIGTERM)

    checked.then = stop_at_the_first_checks_meanwhile
    result = sweep(*SHORT, "seed=range(1000)", code=128 + signal.SIGTERM)

    assert len(checked) == CHECKED_FIRST + 2
    assert "999 jobs were not started." in result.stdout
    assert (result.folder / "0/.hydra/overrides.yaml").read_text().endswith("seed=0\n")
    assert [row["name"] for row in table(result)][-1] == "seed=999"


def test_a_fault_that_is_found_late_is_shown_once_and_fails_only_its_jobs(sweep, monkeypatch):
    monkeypatch.setattr("runner.sweep.launcher.CHECKED_FIRST", 1)
    monkeypatch.setattr("runner.sweep.launcher.MAX_CHECKED_UP_FRONT", 1)
    result = sweep(*SHORT, "seed=0,1", "batch.size=64,0", code=2)

    assert result.stderr.count("batch.size=0 is not valid") == 1
    assert "Error in job 1 (seed=0 batch.size=0)" in result.stderr
    assert "Checking: job 4/4" in result.stdout
    statuses = {row["job"]: row["status"] for row in table(result)}
    assert statuses == {"0": "finished", "1": "failed", "2": "finished", "3": "failed"}


def test_a_small_sweep_is_refused_for_one_wrong_combination(sweep):
    seeds = f"seed=range({MAX_CHECKED_UP_FRONT // 4})"
    result = sweep(seeds, "batch.size=64,4", "batch.slices=8,2", code=2)

    assert "batch.slices=8 is more than batch.size=4" in result.stderr
    assert not result.folder.exists()


def test_a_file_that_is_edited_during_a_sweep_changes_no_job(sweep, checked):
    recipe = Path("conf/experiment/mine.yaml")
    recipe.parent.mkdir(parents=True)
    recipe.write_text("# @package _global_\noptimizer: {lr: 0.25}")
    checked.then = lambda: recipe.write_text("# @package _global_\noptimizer: {lr: 0.5}")
    grid = [*SHORT, "experiment=mine", "model=mlp,linear"]

    assert [summary["lr"] for summary in summaries(sweep(*grid))] == [0.25, 0.25]
    assert [summary["lr"] for summary in summaries(sweep(*grid, folder="later"))] == [0.5, 0.5]


def test_jobs_get_separate_gpus_and_wait_for_them():
    gpus = Gpus(["0", "1", "2"])
    first, second = gpus.take(2), gpus.take(1)

    assert (first, second, gpus.take(1), gpus.take(0)) == (["0", "1"], ["2"], None, [])
    gpus.give_back(first)
    assert gpus.take(5) is None
    gpus.give_back(second)
    assert gpus.take(5) == ["0", "1", "2"]


def test_optuna_finds_the_trial_with_the_lowest_validation_loss(sweep):
    pytest.importorskip("optuna")
    result = sweep("experiment=optuna_search", *SHORT, "hydra.sweeper.n_trials=3")

    best = min(summaries(result), key=lambda summary: summary["metrics"]["val/loss"])
    found = yaml.safe_load((result.folder / "optimization_results.yaml").read_text())
    assert (found["best_value"], found["best_params"]["optimizer.lr"]) == (best["metrics"]["val/loss"], best["lr"])
    assert len(set(fingerprints(result))) == 3
    refused = sweep("experiment=optuna_search", "task.monitor=val/accuracy", folder="worst", code=2)
    assert "hydra.sweeper.direction=maximize" in refused.stderr
