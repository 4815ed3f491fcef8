"""The metric that picks the best weights and steers ReduceLROnPlateau, and its direction."""

import json

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torchmetrics.classification import MulticlassAccuracy

from tests.support.runs import ddp
from tests.support.stock import resumed
from tests.support.user_code import parts
from tests.support.user_code.parts import choice, own


class Scored(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.hits, self.val_late, self.calls = parts.Plain(), MulticlassAccuracy(3), MulticlassAccuracy(3), 0

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1]) * (1 + self.calls)

    def validation_step(self, batch):
        logits, self.calls = self.net(batch[0]), self.calls + 1
        top1 = (logits.argmax(1) == batch[1]).float().mean()
        self.val_late.update(logits, batch[1])
        self.log_dict({"returned": self.hits(logits, batch[1]), "val/accuracy": self.hits})
        self.log_dict({"val_loss": F.cross_entropy(logits, batch[1]), "val_top1": top1, "val_acc": top1})

    def on_validation_epoch_end(self):
        self.log("val_late", self.val_late)


def scored(*more):
    return [own("model", Scored), own("data", parts.points), "trainer.max_epochs=3", *more]


def dice_loss(output, target):
    return {"loss": F.cross_entropy(output, target), "dice": output.softmax(1).amax(1).mean()}


@pytest.mark.parametrize("name", ["val_top1", "val_acc", "cindex"])
def test_a_modules_number_has_no_direction_until_it_is_set(train, name):
    refused = train(*scored(f"task.monitor={name}"), code=2)

    assert f"task.monitor={name}" in refused.stderr and "task.monitor_mode=max" in refused.stderr
    assert not refused.records


@pytest.mark.parametrize(
    "settings",
    [
        ["task.monitor=val/scores", "task.metrics.scores._target_=torchmetrics.classification.MulticlassStatScores"],
        ["task.monitor=val/dice", f"task.loss._target_={__name__}.dice_loss"],
    ],
)
def test_nor_has_a_tasks(train, settings):
    assert "task.monitor_mode=max" in train(*settings, code=2).stderr


@pytest.mark.parametrize(
    ("settings", "name", "best"),
    [
        ([], "val/loss", min),
        (["task.monitor=val_top1", "task.monitor_mode=max"], "val_top1", max),
        *(([f"task.monitor={name}"], name, max) for name in ("val/accuracy", "returned", "val_late")),
    ],
)
def test_the_best_weights_follow_what_was_typed(train, settings, name, best):
    run = train(*scored(*settings))

    assert run.summary["monitor"] == {"name": name, "higher_is_better": best is max}
    assert run.summary["best"]["value"] == best(record[name] for record in run.records if name in record)


def test_finding_the_direction_leaves_no_trace_and_a_rerun_keeps_the_monitor(train, command, tmp_path):
    run = train(*scored("task.monitor=val/accuracy"))
    again = command("rerun", run.folder, f"hydra.run.dir={tmp_path / 'again'}", folder=tmp_path / "again")

    assert run.fingerprint == again.fingerprint == train(*scored()).fingerprint
    assert again.summary["monitor"] == {"name": "val/accuracy", "higher_is_better": True}


def plateau(*more, **settings):
    node = {"_target_": "torch.optim.lr_scheduler.ReduceLROnPlateau", "patience": 0, "threshold": 0.3, "factor": 0.5}
    length = ["trainer.max_epochs=19", "trainer.check_val_every_n_epoch=3", "trainer.limit_train_batches=4"]
    return [choice("scheduler", node | settings), *length, "trainer.log_every_n_steps=1", *more]


def rates_of_torch(records, name, mode, is_fed=lambda record, name: name in record):
    """Each step's learning rate, had torch's scheduler been fed the run's own scores."""
    optimizer, rates, value = torch.optim.SGD([torch.zeros(1)], 0.1), [], None
    scheduler = ReduceLROnPlateau(optimizer, mode, factor=0.5, patience=0, threshold=0.3)
    for record in records:
        rates.append(optimizer.param_groups[0]["lr"])
        if (value := record.get(name, value)) is not None and is_fed(record, name):
            scheduler.step(value)
    return rates


@pytest.mark.parametrize(
    ("typed", "settings", "name", "mode"),
    [
        (["task.monitor=val/accuracy", *ddp(2)], {"mode": "max"}, "val/accuracy", "max"),
        (["task.monitor=val/f1"], {}, "val/f1", "max"),
        ([], {}, "val/loss", "min"),
    ],
)
def test_a_plateau_gets_the_monitor_once_for_each_validation(train, command, typed, settings, name, mode):
    run = train(*plateau(*typed, "trainer.checkpoint_every_n_steps=26", **settings))
    rates, fingerprint = [record["lr"] for record in run.records], run.fingerprint

    assert rates == rates_of_torch(run.records, name, mode)
    assert rates[-1] < rates[0]
    assert resumed(command, run).fingerprint == fingerprint


def test_a_plateau_that_would_seek_the_worst_score_is_refused(train):
    assert "scheduler.mode=min" in train(*plateau("task.monitor=val/loss", mode="max"), code=2).stderr


def test_a_run_from_release_0_2_still_feeds_its_plateau_the_last_loss_at_each_epoch(train, command, tmp_path):
    run = train(*plateau("task.monitor=val/f1"))
    summary = {key: value for key, value in run.summary.items() if key != "ends_at_first_limit"}
    (run.folder / "summary.json").write_text(json.dumps(summary))
    folder = run.folder
    for name in ("again", "and again"):
        run = command(
            "rerun", folder, f"hydra.run.dir='{tmp_path / name}'", folder=(folder := tmp_path / name), code=None
        )

        expected = rates_of_torch(run.records, "val/loss", "min", lambda record, _: record["step"] % 4 == 0)
        assert [record["lr"] for record in run.records] == expected
