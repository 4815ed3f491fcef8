"""What a user's own hooks and ModelCheckpoint save."""

from collections import Counter, defaultdict
from fractions import Fraction
from pathlib import Path

import fsspec
import pytest
import pytorch_lightning as pl
import torch
from fsspec.implementations.memory import MemoryFileSystem
from torch import nn

from runner.engine.checkpoint import pickles
from runner.engine.checkpoint.restore import read_weights
from runner.engine.trainer.plugins import AtomicIO
from runner.errors import InputError, RunError
from tests.support.resume_parts import resume, small
from tests.support.runs import ddp
from tests.support.user_code import parts
from tests.support.user_code.parts import own


class Shrinks(pl.LightningModule):
    """Only its two hooks can carry the factor, which has no __dict__."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.factor = nn.Linear(4, 3), Fraction(1)

    def training_step(self, batch, _):
        self.factor *= Fraction(2, 3)
        return nn.functional.cross_entropy(self.layer(batch[0]), batch[1]) * float(self.factor)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["own"] = {"factor": self.factor}

    def on_load_checkpoint(self, checkpoint):
        self.factor = checkpoint["own"]["factor"]


def test_a_run_whose_hook_adds_an_object_resumes(train, command):
    experiment = [own("model", Shrinks), own("data", parts.points, rows=16), "batch.size=4"]
    run = train(*experiment, "trainer.max_steps=2")
    assert "Warning" not in run.stderr
    torch.load(run.folder / "checkpoints/step-000000002.ckpt", weights_only=True)
    rebuilt = Shrinks.load_from_checkpoint(run.folder / "checkpoints/with_objects/last.ckpt", weights_only=False)
    assert rebuilt.factor == Fraction(4, 9)

    assert "Resuming from step 2" in resume(command, run, "trainer.max_steps=4", *ddp(2)).stdout
    assert run.fingerprint == train(*experiment, "trainer.max_steps=4").fingerprint


class SavesAFunction(Shrinks):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["own"] = lambda: None


class SavesWhatAStepMakes(Shrinks):
    def on_train_batch_end(self, *_):
        self.made = 1

    def on_save_checkpoint(self, checkpoint):
        checkpoint["own"] = self.made


def test_an_object_that_cannot_be_pickled_is_refused_before_step_1(train):
    experiment = [own("data", parts.points, rows=16), "batch.size=4", "trainer.max_steps=2"]
    run = train(own("model", SavesAFunction), *experiment, "trainer.log_every_n_steps=1", code=2)
    assert "'own' holds a function" in run.stderr and not run.records
    assert train(own("model", SavesWhatAStepMakes), *experiment).summary["steps"] == 2


def test_only_what_torch_would_refuse_is_packed(tmp_path):
    content = {"plain": [Counter(a=1), torch.float32], "odd": ({Fraction(1): 2}, defaultdict(list, a=[1]), Path("x"))}
    stored, keys = pickles.packed(content)
    torch.save(stored, tmp_path / "file")
    assert stored["plain"] == content["plain"] and set(keys) == {"odd"}
    assert pickles.unpacked(torch.load(tmp_path / "file", weights_only=True)) == content
    with pytest.raises(RunError, match="'own' holds a function"):
        pickles.packed({"own": [lambda: None]})


def test_weights_are_never_unpickled(tmp_path):
    torch.save(pickles.packed({"state_dict": {"_extra_state": Fraction(1)}})[0], tmp_path / "file.ckpt")
    with pytest.raises(InputError, match="could run code"):
        read_weights(str(tmp_path / "file.ckpt"))


class InMemory(pl.callbacks.ModelCheckpoint):
    """The store ends with the training process, so this copies it out."""

    def __init__(self):
        super().__init__("memory://bucket/run", filename="{step}", every_n_train_steps=1)

    def on_fit_end(self, trainer, module):
        fsspec.filesystem("memory").get("bucket/run", "copied", recursive=True)


def test_a_model_checkpoint_writes_to_its_url(train, tmp_path):
    run = train(*small("trainer.max_steps=3", f"+callbacks.own._target_={__name__}.InMemory"))
    assert not list(tmp_path.rglob("memory*"))
    (saved,) = Path("copied").iterdir()
    assert saved.name == "step=3.ckpt"
    assert torch.equal(torch.load(saved)["state_dict"]["model.layers.1.weight"], run.weights["layers.1.weight"])


def test_a_bucket_that_refuses_is_reported(monkeypatch):
    def refuse(*_):
        raise PermissionError("Access Denied")

    AtomicIO().save_checkpoint({"step": 1}, "memory://closed/a.ckpt")
    assert AtomicIO().load_checkpoint("memory://closed/a.ckpt") == {"step": 1}
    monkeypatch.setattr(MemoryFileSystem, "pipe_file", refuse)
    with pytest.raises(RunError, match=r"closed/a\.ckpt.*Access Denied"):
        AtomicIO().save_checkpoint({}, "memory://closed/a.ckpt")


def test_a_model_checkpoint_named_best_and_ours_both_stay(train):
    run = train(*small(parts.callbacks(ModelCheckpoint={"filename": "best", "monitor": "val/loss", "mode": "max"})))
    losses = {record["val/loss"]: record["step"] for record in run.records if "val/loss" in record}
    ours, theirs = (torch.load(run.folder / "checkpoints" / name) for name in ("best.ckpt", "best-v1.ckpt"))
    assert (ours["global_step"], theirs["global_step"]) == (run.summary["best"]["step"], losses[max(losses)])
