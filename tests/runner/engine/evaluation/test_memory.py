"""A metric whose state grows with the rows is named, with its cost and a remedy that works."""

import re

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics.classification import MulticlassAUROC

from tests.support.user_code import parts
from tests.support.user_code.parts import own

ONE_STEP = ["trainer.max_steps=1", "model=linear"]


def wide(rows, classes=1000, regression=False):
    def split(count):
        targets = torch.zeros(1) if regression else torch.tensor([classes - 1])
        return TensorDataset(torch.zeros(1, 4).expand(count, 4), targets.expand(count))

    return {"train": split(64), "val": split(10), "test": split(rows)}


def lower_the_bar():
    """In the training process, so that a few rows count as large."""
    from runner.engine.evaluation import memory

    memory.LARGE_BYTES = 200


class Scored(pl.LightningModule):
    def __init__(self):
        super().__init__()
        lower_the_bar()
        self.net, self.area = parts.Plain(), MulticlassAUROC(3)

    def training_step(self, batch, _):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def test_step(self, batch, _):
        self.area.update(self.net(batch[0]), batch[1])
        self.log("area", self.area)


class Picky(MulticlassAUROC):
    def __init__(self, num_classes):
        super().__init__(num_classes)
        lower_the_bar()

    def update(self, preds, target):
        assert len(target) > 1
        super().update(preds, target)


def test_the_default_auroc_states_its_cost_before_training_and_the_remedies_work(command, train):
    data = own("data", wide, rows=50_000)
    # For each row: 1,000 probabilities and a target, of 8 bytes each.
    warning = command("plan", data, *ONE_STEP).stderr
    assert "task.metrics.auroc keeps about 400 MB for the 50,000 test rows" in warning

    remedies = re.findall(r"task\.metrics\.auroc\S*=\w+", warning)
    assert len(remedies) == 2
    for remedy in remedies:
        assert command("plan", data, *ONE_STEP, remedy).stderr == ""
    exact, binned = (train("trainer.max_steps=20", *more) for more in ([], remedies[1:]))
    assert binned.metrics["test/auroc"] == pytest.approx(exact.metrics["test/auroc"], abs=0.005)  # One bin's width.
    assert "keeps about" not in exact.stderr


def test_any_listing_metric_is_foreseen(command):
    metric = "task.metrics.rank._target_=torchmetrics.regression.SpearmanCorrCoef"
    warning = command("plan", own("data", wide, rows=10**7, regression=True), *ONE_STEP, metric).stderr

    assert "task.metrics.rank keeps about 160 MB" in warning
    assert "Set task.metrics.rank=null" in warning


@pytest.mark.parametrize("name", ["self.area", "task.metrics.picky"])
def test_one_that_cannot_be_foreseen_is_named_at_its_first_slice(train, name):
    picky = [own("model", parts.Plain), f"task.metrics.picky._target_={__name__}.Picky"]
    run = train(
        own("data", parts.points), "trainer.max_steps=1", *([own("model", Scored)] if "self" in name else picky)
    )

    assert run.stderr.count(f"{name} keeps about") == 1
