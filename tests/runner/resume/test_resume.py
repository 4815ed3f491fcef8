import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.support import resume_parts
from tests.support.layouts import parameter_server
from tests.support.resume_parts import EVERY_STEP, contents, plant, resume, small, steps
from tests.support.runs import REPOSITORY, ddp
from tests.support.user_code import parts, server_parts
from tests.support.user_code.parts import own
from tests.support.wandb_files import entries, of_type, offline_runs

slow = pytest.mark.slow


def stopped(train, step, *overrides):
    plant("stop", step)
    run = train(*overrides, code=None)
    assert (run.summary["status"], run.summary["steps"]) == ("interrupted", step), run.output
    return run


def history(run):
    of_one_start = ("replica/", "seconds", "samples_per_second", "tokens_per_second", "waiting_share", "peak_memory")
    return [{key: value for key, value in line.items() if not key.startswith(of_one_start)} for line in run.records]


def assert_same(run, unbroken):
    assert run.fingerprint == unbroken.fingerprint
    assert history(run) == history(unbroken)
    for key in ("status", "steps", "samples", "metrics", "best", "exact"):
        assert run.summary[key] == unbroken.summary[key]


@pytest.mark.parametrize(
    ("step", "workers"), [(6, 0), (8, 1), pytest.param(6, 1, marks=slow), pytest.param(8, 0, marks=slow)]
)
def test_a_stopped_run_ends_as_an_unbroken_one(train, command, step, workers):
    unbroken = train(*small())
    run = stopped(train, step, *small(f"trainer.loader_workers={workers}"))
    assert "resume=" in run.stderr
    assert_same(resume(command, run), unbroken)


@pytest.mark.slow
def test_a_run_moves_from_replicas_to_servers_to_one_device(train, command):
    experiment = small("batch.size=8", "batch.slices=4", "trainer.max_epochs=6", "scheduler=cosine")
    unbroken = train(*experiment)
    run = stopped(train, 3, *experiment, *ddp(3))
    plant("stop", 7)
    # One worker, since a signalled worker stops the run only if it is the last.
    resume(command, run, *parameter_server(1, servers=2), code=None)
    assert run.summary["status"] == "interrupted" and 7 <= run.summary["steps"] < 12
    resume(command, run, "strategy=single", "trainer.nodes=1")
    assert run.fingerprint == unbroken.fingerprint
    assert steps(run) == list(range(1, 13))
    assert "worker_shares" not in run.summary


@slow
def test_replicas_beyond_the_slices_idle(train, command):
    run = resume(command, stopped(train, 6, *small()), *ddp(3))
    assert "1 of the replicas will idle" in run.stderr
    assert_same(run, train(*small()))


@slow
def test_the_scaling_factor_stays_when_the_layout_shrinks(train, command):
    run = stopped(train, 3, *small("scaling=linear", *ddp(2)))
    resume(command, run, "strategy=single", "trainer.nodes=1")
    assert (run.summary["global_batch"], run.summary["lr"]) == (8, 0.02)
    assert_same(run, train(*small("scaling=linear", "scaling.factor=2")))


def test_the_loss_scale_and_frozen_layers_are_kept(train, command):
    freezer = parts.choice("callbacks", {"freezer": {"_target_": f"{resume_parts.__name__}.Freezer"}})
    overflowing = own("data", parts.points, rows=16, spread=4)
    experiment = small("trainer.precision=16-mixed", overflowing, freezer)
    unbroken = train(*experiment)
    assert unbroken.records[5]["loss_scale"] < 2**16
    assert_same(resume(command, stopped(train, 6, *experiment)), unbroken)


def test_early_stopping_keeps_its_count(train, command):
    never_better = parts.callbacks(EarlyStopping={"monitor": "val/loss", "patience": 3, "min_delta": 100})
    run = resume(command, stopped(train, 9, *small(never_better, "trainer.max_epochs=9")))
    assert (run.summary["status"], run.summary["steps"]) == ("finished", 16)  # One score, then three epochs of 4.


@slow
def test_an_asynchronous_run_loses_and_repeats_no_batch(train, command):
    tally = [
        own("data", server_parts.numbered, rows=64),
        own("model", resume_parts.StoppableTally, rows=64, workers=2),
        "task=regression",
        f"task.loss._target_={server_parts.__name__}.mean_output",
        "batch.slicing=step",
    ]
    settings = ["optimizer.lr=1", "batch.size=4", "batch.slices=1", "trainer.max_epochs=3", EVERY_STEP]
    for step in (5, 10):  # The first worker leaves with a batch undone, and the second stops the run.
        plant("stop", step)
    run = train(*tally, *settings, *parameter_server(2), "strategy.mode=async", code=None)
    assert run.summary["status"] == "interrupted", run.output
    resume(command, run)
    assert run.weights["clock"] == -48
    assert run.weights["uses"].flatten().tolist() == [-3 / 4] * 64
    assert steps(run) == list(range(1, 49))


@slow
def test_a_killed_run_is_one_wandb_run_with_each_step_once(train, command):
    plant("kill", 7)
    run = train(*small("trainer.checkpoint_every_n_steps=4", "logger=wandb"), code=1)
    assert steps(run) == list(range(1, 7))
    assert "Resuming from step 4" in resume(command, run).stdout
    assert_same(run, train(*small()))
    first, second = map(entries, offline_runs(run.folder))
    assert of_type(first, "run")[0]["run_id"] == of_type(second, "run")[0]["run_id"]
    assert "step" in {metric.get("name") for metric in of_type(second, "metric")}
    # The confusion matrix follows in a row of its own.
    history = [entry["item"] for entry in of_type(second, "history") if "train/loss" in entry["item"]]
    assert [row["step"] for row in history] == list(range(5, 13))


def test_a_finished_run_is_left_alone_unless_it_is_made_longer(train, command):
    run = train(*small("scheduler=cosine", "scheduler.floor=0.5", "trainer.max_steps=6"))
    before = contents(run.folder)
    assert "finished" in resume(command, run, *ddp(2)).stdout
    assert contents(run.folder) == before
    warning = resume(command, run, "trainer.max_steps=10").stderr
    assert "stays at its floor, 0.005" in warning and "init_from=" in warning and "total_steps=10" in warning
    unbroken = train(
        *small("scheduler=cosine", "scheduler.floor=0.5", "scheduler.total_steps=6", "trainer.max_steps=10")
    )
    assert run.fingerprint == unbroken.fingerprint
    assert steps(run) == list(range(1, 11))
    assert run.records[-1]["lr"] == pytest.approx(0.005)  # The schedule still ends at step 6.


def test_refusals_leave_the_folder_as_it_was(train, command):
    Path("rows").write_text("16")
    run = stopped(train, 6, *small(own("data", resume_parts.from_file, path="rows")))
    before = contents(run.folder)
    for override, words in {
        "optimizer.lr=0.1": ["optimizer.lr was 0.01, and would be 0.1", "init_from"],
        "optimizer.betas=[0.5,0.9]": ["optimizer.betas"],
        "seed=1": ["seed"],
        "batch.slices=4": ["batch.slices"],
        "model=linear": ["model._target_"],
        "trainer.max_epochs=2": ["trainer.max_epochs=2", "longer"],
        "trainer.max_steps=11": ["trainer.max_steps=11", "longer"],
    }.items():
        refusal = resume(command, run, override, code=2).stderr
        assert all(word in refusal for word in words), refusal
        assert contents(run.folder) == before
    assert f"resume={run.folder}" in train(f"hydra.run.dir={run.folder}", code=2).stderr
    Path("rows").write_text("20")
    assert "The data has changed" in resume(command, run, *ddp(2), code=2).stderr
    assert contents(run.folder) == before


def test_a_run_resumes_from_elsewhere_without_its_config_files(train, command, monkeypatch, tmp_path):
    Path("rows").write_text("16")
    run = stopped(train, 6, *small(own("data", resume_parts.from_file, path="rows")))
    shutil.rmtree("conf")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    command(f"resume=../{run.folder.name}")
    assert run.summary["status"] == "finished" and steps(run) == list(range(1, 13))
    assert list(Path().iterdir()) == []


def test_the_first_command_can_be_repeated_with_resume_added(train, command):
    Path("rows").write_text("16")
    run = stopped(train, 6, *small(own("data", resume_parts.from_file), "+data.path=rows"))
    resume(command, run, *run.summary["overrides"])
    assert run.summary["status"] == "finished" and steps(run) == list(range(1, 13))


@slow
def test_a_folder_has_one_writer(launch, command, train):
    first = launch("trainer.max_epochs=100000", warm=True)
    first.wait_for_step(1)
    assert "Another process is writing" in resume(command, first, code=2).stderr
    assert "Another process is writing" in train(f"hydra.run.dir={first.folder}", code=2).stderr
    first.process.terminate()
    assert first.wait(code=None).summary["status"] == "interrupted"


def test_a_run_of_format_1_is_evaluated_and_resumed(command, tmp_path):
    folder = shutil.copytree(REPOSITORY / "tests/fixtures/format-1", tmp_path / "stored")
    inputs, targets = (tensor.double() for tensor in resume_parts.whole_numbers()["train"].tensors)
    weight = torch.zeros(1, 2, dtype=torch.float64, requires_grad=True)
    optimizer, losses = torch.optim.SGD([weight], lr=0.125, momentum=0.5), []
    for rows in [slice(0, 4), slice(4, 8)] * 3:
        optimizer.zero_grad()
        (inputs[rows] @ weight.T - targets[rows]).square().mean().backward()
        optimizer.step()
        losses.append((inputs @ weight.T - targets).square().mean().item())

    command("evaluate", folder, "--weights", "last", "--json", "scores.json")
    scores = json.loads(Path("scores.json").read_text())
    assert scores["metrics"]["test/loss"] == pytest.approx(losses[2], rel=1e-12)  # Squares may round in float64.
    run = command(f"resume={folder}", folder=folder)
    assert "Resuming from step 3" in run.stdout
    # The updates hold only short binary fractions, so every processor gives these bits.
    assert run.weights["weight"].tolist() == weight.tolist()
    assert steps(run) == [1, 2, 3, 4, 5, 6]
