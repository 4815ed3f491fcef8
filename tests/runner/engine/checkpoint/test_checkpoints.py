import errno
import io
import itertools
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from runner.engine.checkpoint.files import Damaged, Unloadable, load
from runner.errors import InputError
from tests.support.resume_parts import Ballasted, checkpoint_names, contents, plant, resume, small, steps
from tests.support.runs import Result
from tests.support.user_code.parts import own

EVERY_4 = "trainer.checkpoint_every_n_steps=4"


def test_the_last_two_and_the_best_are_kept_as_lightning_checkpoints(train):
    run = train(*small("trainer.checkpoint_every_n_steps=5", "task=classification", "task.monitor=val/loss"))
    assert checkpoint_names(run) == ["best.ckpt", "step-000000010.ckpt", "step-000000012.ckpt"]
    best, _, last = (torch.load(run.folder / "checkpoints" / name, weights_only=True) for name in checkpoint_names(run))
    assert {"epoch", "loops", "lr_schedulers", "callbacks", "pytorch-lightning_version"} <= set(last)
    assert (last["global_step"], last["lockstep"]["format"]) == (12, 2)
    assert list(last["optimizer_states"][0]["param_groups"][0]["betas"]) == [0.9, 0.999]
    expected = {f"model.{name}": value for name, value in run.weights.items()}
    torch.testing.assert_close(last["state_dict"], expected, rtol=0, atol=0)
    value, step = min((record["val/loss"], record["step"]) for record in run.records if "val/loss" in record)
    assert best["global_step"] == step
    assert run.summary["best"] == {"step": step, "metric": "val/loss", "value": value}


@pytest.mark.parametrize(("checkpoint", "crash"), [(4, 7), pytest.param(0, 3, id="before any checkpoint")])
def test_the_best_weights_of_a_crashed_attempt_stand_until_they_are_beaten(train, command, checkpoint, crash):
    plant("kill", crash)
    settings = ["trainer.validate_every_n_steps=1", "task=classification", "task.monitor=val/loss"]
    run = train(*small(EVERY_4, *settings), code=1)
    path = run.folder / "checkpoints/best.ckpt"
    best = torch.load(path, weights_only=True)
    assert best["global_step"] > checkpoint
    best["lockstep"]["best"]["value"] = 0.0  # As after a lucky step that an inexact run does not repeat.
    torch.save(best, path)

    resume(command, run)
    assert torch.load(path, weights_only=True)["global_step"] == best["global_step"]
    assert run.summary["best"] == {"step": best["global_step"], "metric": "val/loss", "value": 0.0}


@pytest.mark.slow
def test_a_damaged_checkpoint_falls_back_to_the_one_before(train, command, tmp_path):
    plant("stop", 6)
    first = train(*small(EVERY_4), code=None)
    whole = (first.folder / "checkpoints/step-000000006.ckpt").read_bytes()
    weights = torch.load(io.BytesIO(whole), weights_only=True)["state_dict"]["model.layers.1.weight"]
    flipped = bytearray(whole)
    flipped[whole.index(weights.numpy().tobytes())] ^= 1
    unbroken = train(*small())
    for name, content in {"truncated": whole[: len(whole) // 2], "flipped": flipped}.items():
        copy = Result(0, "", "", shutil.copytree(first.folder, tmp_path / name))
        (copy.folder / "checkpoints/step-000000006.ckpt").write_bytes(content)
        run = resume(command, copy)
        assert "step-000000006.ckpt is damaged" in run.stderr and "Resuming from step 4" in run.stdout
        assert run.fingerprint == unbroken.fingerprint and steps(run) == list(range(1, 13))


def test_no_flipped_bit_changes_what_is_loaded_or_passes_for_another_fault(tmp_path):
    file, weights = io.BytesIO(), torch.arange(1.0, 9.0)
    torch.save({"weights": weights}, file)
    whole = file.getvalue()
    # Every bit of the tensor's entry in the archive's directory, which no checksum covers, and a sample of the rest.
    entry = whole.rindex(b"archive/data/0") - 46
    for bit in [*range(8 * entry, 8 * (entry + 60)), *range(0, 8 * len(whole), 11)]:
        content = bytearray(whole)
        content[bit // 8] ^= 1 << bit % 8
        (tmp_path / "file").write_bytes(content)
        try:
            loaded = load(tmp_path / "file")
        except Damaged:
            continue
        assert torch.equal(loaded["weights"], weights), bit


@pytest.mark.parametrize(
    ("content", "words"), [({"lockstep": {"format": 99}}, "Upgrade"), ({"place": Path("x")}, "could run code")]
)
def test_a_newer_format_and_pickled_objects_are_refused(content, words, tmp_path):
    torch.save(content, tmp_path / "file")
    with pytest.raises(InputError, match=words):
        load(tmp_path / "file")


def test_a_read_that_fails_once_is_no_damage(tmp_path, monkeypatch):
    class Flaky(io.FileIO):
        def readinto(self, buffer):
            self.count()
            return super().readinto(buffer)

        def readall(self):
            self.count()
            return super().readall()

        def count(self):
            if next(reads) == failing:
                raise OSError(errno.EIO, os.strerror(errno.EIO))

    torch.save({"weights": torch.ones(10_000), "more": torch.ones(10_000)}, tmp_path / "file")
    monkeypatch.setattr(io, "FileIO", Flaky)
    reads, failing = itertools.count(), None
    load(tmp_path / "file")
    total = next(reads)
    assert total > 4
    for failing in range(total):  # noqa: B007
        reads = itertools.count()
        with pytest.raises(Unloadable, match="Input/output error"):
            load(tmp_path / "file")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
@pytest.mark.slow
def test_a_lack_of_memory_fails_the_resume_and_costs_nothing(train, command):
    run = train(*small(own("model", Ballasted), "trainer.max_steps=2", "batch.slices=1"))
    files = {path: path.stat().st_mtime_ns for path in [*run.folder.glob("*.json*"), *run.folder.glob("*/*.ckpt")]}
    del files[run.folder / "processes.json"]
    Path("short-of-memory").touch()
    for _ in ("with best.ckpt", "without it"):
        failed = resume(command, run, "trainer.max_steps=3", code=1)
        assert "memory ran out" in failed.stderr and "damaged" not in failed.stderr
        assert {path: path.stat().st_mtime_ns for path in files} == files
        (run.folder / "checkpoints/best.ckpt").unlink(missing_ok=True)
        files.pop(run.folder / "checkpoints/best.ckpt", None)
    Path("short-of-memory").unlink()
    assert "Resuming from step 2" in resume(command, run, "trainer.max_steps=3").stdout


def test_a_damaged_best_checkpoint_is_reported(train, command):
    run = train(*small("trainer.max_steps=4", "optimizer.lr=0", "model=linear"))
    best, path = run.summary["best"], run.folder / "checkpoints/best.ckpt"
    path.write_bytes(path.read_bytes()[:-100])
    assert "best.ckpt is damaged" in resume(command, run, "trainer.max_steps=8").stderr
    assert run.summary["best"] == best  # No later score is better, so none passes for the best.
    assert "best.ckpt cannot be read" in command("evaluate", run.folder, "--weights", "best", code=2).stderr


@pytest.mark.parametrize(("fault", "words"), [("full", "could not be saved"), ("kill-while-saving", "SIGXFSZ")])
@pytest.mark.slow
def test_a_save_that_is_cut_short_leaves_the_earlier_checkpoint(train, command, fault, words):
    plant(fault, 6)
    run = train(*small("trainer.checkpoint_every_n_steps=3"), code=1)
    assert words in run.stderr and run.summary["status"] == "failed"
    assert ("step-000000006.ckpt.partial" in checkpoint_names(run)) == (fault == "kill-while-saving")
    assert "Resuming from step 3" in resume(command, run).stdout
    assert checkpoint_names(run) == ["best.ckpt", "step-000000009.ckpt", "step-000000012.ckpt"]
    assert run.fingerprint == train(*small()).fingerprint and steps(run) == list(range(1, 13))


@pytest.mark.slow
def test_init_from_takes_a_folder_a_file_or_a_checkpoint(train):
    source = train(*small())
    before = contents(source.folder)
    for place in ("", "weights.pt", "checkpoints/step-000000012.ckpt"):
        run = train(*small(f"init_from={source.folder / place}", "optimizer.lr=0", "seed=5", "trainer.max_steps=1"))
        assert run.summary["init_fingerprint"] == source.fingerprint and steps(run) == [1]
        assert torch.equal(run.weights["layers.1.weight"], source.weights["layers.1.weight"])
    assert contents(source.folder) == before


def test_init_from_names_each_tensor_that_does_not_fit(train):
    torch.save({"layers.1.weight": torch.zeros(16, 5), "extra": torch.zeros(1)}, "misfit.pt")
    run = train(*small("init_from=misfit.pt"), code=2)
    assert "layers.1.weight has the shape (16, 5) there, and (16, 4) here" in run.stderr
    assert "extra is not in this model" in run.stderr and "layers.1.bias is missing" in run.stderr
    assert not run.folder.exists()


@pytest.mark.slow
def test_a_run_with_no_checkpoint_refuses_other_first_weights(train, command):
    weights = train(*small()).weights
    torch.save(weights, "first.pt")
    plant("kill", 2)
    run = train(*small("init_from=first.pt"), code=1)
    weights["layers.1.bias"] += 1
    torch.save(weights, "first.pt")
    assert "init_from=first.pt have changed" in resume(command, run, code=2).stderr
