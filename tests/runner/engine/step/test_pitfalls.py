"""Ordinary code gives what it gives in plain PyTorch, or a failure that names the cause."""

import inspect
import shutil
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from runner.engine.data import splits
from runner.engine.state.code import is_users
from tests.support.oracle import batches, history
from tests.support.runs import ddp
from tests.support.user_code import parts, pitfalls, zoo
from tests.support.user_code.parts import choice, own

IN_ORDER = ["batch.size=16", "batch.shuffle=false", "trainer.log_every_n_steps=1"]
SLICINGS = pytest.mark.parametrize("slicing", ["batch.slicing=step", "batch.slicing=networks"])


@SLICINGS
@pytest.mark.parametrize("where", ["rows", "training_step", "validation_step", "on_train_epoch_end"])
def test_a_stop_iteration_is_a_failure_with_the_users_traceback(train, where, slicing):
    data = own("data", pitfalls.faulty_rows, fault="stops") if where == "rows" else own("data", parts.points)
    run = train(own("model", pitfalls.Stops, where=where), data, *IN_ORDER, "trainer.max_epochs=3", slicing, code=1)
    assert "next(iter(()))" in run.stderr
    assert run.summary["status"] == "failed"


@SLICINGS
def test_a_loss_that_overflows_skips_its_update(train, slicing):
    torch.manual_seed(0)
    model, scaler, losses = parts.Plain(1), torch.amp.GradScaler("cpu"), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for inputs, targets in batches(pitfalls.with_an_outlier()["train"], 16, 8):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            losses.append(F.mse_loss(model(inputs), targets))
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert not losses[1].isfinite()
    settings = ["trainer.precision=16-mixed", "optimizer.lr=0.01", "trainer.max_steps=8", "batch.slices=1", slicing]
    run = train(own("model", parts.Plain), own("data", pitfalls.with_an_outlier), *IN_ORDER, *settings)
    # One slice runs the same kernels, and every factor is a power of two.
    torch.testing.assert_close(dict(run.weights), dict(model.state_dict()), rtol=0, atol=0)


@SLICINGS
def test_the_last_validation_runs_once(train, slicing):
    run = train(own("model", pitfalls.DrawsAtValidation), own("data", parts.points), "trainer.max_epochs=2", slicing)
    assert history(run, "val/noise")[1:] == [run.metrics["val/noise"]]


def test_what_validation_writes_to_a_buffer_stays_and_what_the_test_writes_does_not(train):
    experiment = [own("model", pitfalls.CountsInValidation), own("data", parts.points), *IN_ORDER, "batch.eval_rows=3"]
    one, two = (train(*experiment, "trainer.max_steps=7", *layout) for layout in ([], ddp(2)))
    assert one.weights["seen"] == 2 * len(parts.points()["val"])  # Seven steps hold two whole epochs.
    assert one.fingerprint == two.fingerprint


@SLICINGS
def test_generators_without_a_seed_follow_the_runs(train, slicing):
    experiment = [own("model", pitfalls.Unseeded), own("data", pitfalls.rarely_augmented), *IN_ORDER, slicing]
    one, two, other = (train(*experiment, "trainer.max_epochs=4", *more) for more in ([], ddp(2), ["seed=1"]))
    assert one.fingerprint == two.fingerprint != other.fingerprint
    assert one.summary["exact"]


@pytest.mark.parametrize("layout", [[], ddp(2)], ids=["single", "ddp"])
def test_zeros_that_slices_write_to_a_parameter_all_stay(train, layout):
    model = pitfalls.ZeroesEntries()
    model(parts.points()["train"].tensors[0][:16])
    experiment = [own("model", pitfalls.ZeroesEntries), own("data", parts.points), *IN_ORDER, "trainer.max_steps=1"]
    run = train(*experiment, "batch.slicing=step", "trainer.limit_val_batches=0", *layout)
    assert torch.equal(run.weights["unseen"], model.unseen)


def test_a_files_name_does_not_hide_it_from_the_audit(train):
    shutil.copy(inspect.getfile(zoo), "lightning_module.py")
    model = choice("model", {"_target_": "lightning_module.HookReadsTheStep"})
    run = train(model, own("data", zoo.rows), "batch.size=16", "trainer.max_steps=4", "batch.slicing=step")
    assert "self.last" in run.summary["inexact_because"][0]


def test_a_package_that_pip_has_put_beside_the_project_is_not_the_users(monkeypatch, tmp_path):
    for name in ("installed", "written"):
        (tmp_path / name).mkdir()
        monkeypatch.setitem(sys.modules, f"{name}.layers", module := type(sys)(f"{name}.layers"))
        module.__file__ = str(tmp_path / name / "layers.py")
    (tmp_path / "installed-1.0.dist-info").mkdir()
    (tmp_path / "installed-1.0.dist-info/RECORD").write_text("installed/layers.py,,\n")
    assert (is_users("installed.layers"), is_users("written.layers")) == (False, True)


@pytest.mark.parametrize(("rows", "as_objects"), [(64, True), (6400, False)])
def test_a_resume_notices_two_changed_labels(train, command, rows, as_objects):
    np.save("labels.npy", labels := np.arange(rows) % 3)
    model = own("model", pitfalls.TakesObjects if as_objects else pitfalls.Module)
    run = train(model, own("data", pitfalls.labelled, as_objects=as_objects), "trainer.max_steps=2")
    np.save("labels.npy", np.where(np.isin(np.arange(rows), [1, 2]), 0, labels))
    assert "rows have changed" in command(f"resume={run.folder}", "trainer.max_steps=4", code=2).stderr
    np.save("labels.npy", labels)
    assert command(f"resume={run.folder}", "trainer.max_steps=4", folder=run.folder).summary["exact"]


def test_labels_in_memory_count_where_reading_all_rows_is_slow(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(splits, "MAX_HASHING_SECONDS", 0)
    np.save("labels.npy", np.arange(6400) % 3)
    first, second = (splits.Split("train", pitfalls.Labelled(mapped=False)) for _ in range(2))
    second.dataset.labels[1] = 0
    assert first.hash == second.hash
    assert first.further_hashes({}) != second.further_hashes({})


@pytest.mark.parametrize(("fault", "cause"), [("dies", "DataLoader worker (pid"), ("hangs", "loader worker 0")])
def test_a_loader_worker_that_fails_is_named(train, fault, cause):
    experiment = [own("model", parts.Plain), own("data", pitfalls.faulty_rows, fault=fault), *IN_ORDER]
    run = train(*experiment, "trainer.loader_workers=2", "trainer.timeout=4", "trainer.max_restarts=0", code=1)
    assert cause in run.stderr
    assert "updating the weights" not in run.stderr


def test_a_hooks_change_to_a_dataclass_batch_reaches_the_slices(train):
    settings = [own("data", pitfalls.records), *IN_ORDER, "batch.slicing=step", "trainer.max_steps=2"]
    in_hook, in_step = (train(own("model", pitfalls.NegatesRecords, in_hook=flag), *settings) for flag in (True, False))
    assert in_hook.fingerprint == in_step.fingerprint


@pytest.mark.parametrize("fault", [None, "clock"])
def test_the_audit_looks_inside_dataclass_rows(train, fault):
    model, data = own("model", pitfalls.NegatesRecords, in_hook=False), own("data", pitfalls.records, fault=fault)
    run = train(model, data, *IN_ORDER, "batch.slicing=networks", "trainer.max_steps=2")
    assert run.summary["exact"] == (fault is None)
    assert fault is None or "training data" in run.summary["inexact_because"][0]
