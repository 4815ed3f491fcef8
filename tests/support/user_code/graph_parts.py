"""Steps that a CUDA graph can serve, and steps that it would freeze."""

import importlib
import os
import random

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from tests.support.user_code import parts

SETTINGS = {"weight": 1.0}


def rows(recorded, ignored=False, wrong_row=None):
    """With `recorded`, the process captures on a CPU."""
    if recorded:
        importlib.import_module("tests.support.recorded_graphs")
    splits = parts.points(rows=150)
    inputs, targets = splits["train"].tensors
    if ignored:
        targets[::29] = -100
    if wrong_row:
        targets[wrong_row] = -1
    return {**splits, "train": TensorDataset(inputs, targets)}


def sentences(recorded):
    rows(recorded)
    return {"train": [(" ".join(["my card is late"] * (1 + row % 3)), row % 3) for row in range(48)]}


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 3))
        self.register_buffer("sliced", torch.ones(4, 8)[:, :4])


class InPlace(Net):
    def __init__(self):
        super().__init__()
        self.offset = torch.zeros(())

    def forward(self, inputs):
        return super().forward(inputs + self.offset.add_(0.01))


class Mixup(Net):
    def __init__(self, source):
        super().__init__()
        self.source = source

    def forward(self, inputs):
        share = np.random.beta(2, 2) if self.source == "numpy" else random.random()
        return super().forward(share * inputs + (1 - share) * inputs.roll(1, 0) if self.training else inputs)


class Waits(Net):
    def forward(self, inputs):
        return super().forward(inputs / inputs.abs().max().item())


class Module(pl.LightningModule):
    """`weight` says what the loss is multiplied by."""

    def __init__(self, weight="one", frozen=False):
        super().__init__()
        self.net, self.accuracy, self.weight, self.factor = Net(), MulticlassAccuracy(3, average="micro"), weight, 1.0
        self.net[0].requires_grad_(not frozen)
        self.losses = []

    def training_step(self, batch, batch_idx):
        return self.step(batch, batch_idx)

    def step(self, batch, batch_idx):
        logits = self.net(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        self.accuracy.update(logits, batch[1])
        self.log_dict({"loss": loss, "accuracy": self.accuracy})
        self.losses.append(loss.detach())
        weights = {
            "one": lambda: 1,
            "global_step": lambda: 1 + self.global_step / 10,
            "current_epoch": lambda: 1 + self.current_epoch,
            "batch_idx": lambda: 1 + batch_idx % 2,
            "logger": lambda: self.logger.experiment.log({"loss": loss}) or 1,
            "attribute": lambda: self.factor,
            "global": lambda: SETTINGS["weight"],
            "unseen": lambda: float(os.environ.get("WEIGHT", 1)),
        }
        return loss * weights[self.weight]()

    def on_train_epoch_end(self):
        self.log("epoch_loss", torch.stack(self.losses).mean())
        self.losses.clear()


class Change(pl.Callback):
    """After step `at`, or after every step."""

    def __init__(self, what, at=None):
        self.what, self.at = what, at

    def on_train_batch_end(self, trainer, module, *_):
        step = trainer.global_step
        if self.at not in (None, step):
            return
        if self.what == "attribute":
            module.factor = 1 / (1 + step)
        elif self.what == "global":
            SETTINGS["weight"] = 0.5
        elif self.what == "unseen":
            os.environ["WEIGHT"] = "0.5"
        elif self.what == "thaw":
            module.net[0].requires_grad_(True)
        elif self.what == "mode":
            module.net[1].eval()
        elif self.what == "dropout":
            module.net[3].p = 0.6

    def on_train_start(self, trainer, module):
        if self.what == "unseen" and trainer.global_step >= self.at:
            os.environ["WEIGHT"] = "0.5"
