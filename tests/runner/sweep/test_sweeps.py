import csv
import json

import pytest
import yaml

from runner.sweep.gpus import Gpus
from tests.support import wandb_files
from tests.support.faults import faulty
from tests.support.resume_parts import contents
from tests.support.runs import records

SHORT = ["trainer.max_steps=4", "trainer.log_every_n_steps=1"]


@pytest.fixture
def sweep(command, tmp_path):
    def sweep(*overrides, code=0, folder="sweep", logger="none"):
        settings = [f"logger={logger}", "trainer.accelerator=cpu", f"hydra.sweep.dir={folder}"]
        return command("-m", *settings, *overrides, code=code, folder=tmp_path / folder)

    return sweep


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
    assert "optimizer.lr was 0.1, and would be 0.2" in sweep(*grid, "optimizer.lr=0.2", code=2).stderr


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
