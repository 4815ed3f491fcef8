"""Ordinary code that an engine can get wrong without a sign."""

import os
import random
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from tests.support.user_code.parts import Plain, points


class Rows(Dataset):
    """Reading goes wrong once a file says so, or in a loader worker."""

    def __init__(self, fault):
        self.rows, self.fault, self.pid = points(64)["train"], fault, os.getpid()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        if self.fault == "stops" and Path("armed").exists():
            next(iter(()))
        if os.getpid() != self.pid and row == 40:
            os.kill(os.getpid(), signal.SIGKILL) if self.fault == "dies" else time.sleep(600)
        return self.rows[row]


def faulty_rows(fault):
    return {"train": Rows(fault)}


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Plain()

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val/loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Stops(Module):
    def __init__(self, where):
        super().__init__()
        self.where = where

    def reach(self, where):
        if where == self.where and self.global_step >= 3:
            Path("armed").touch() if where == "rows" else next(iter(()))

    def training_step(self, batch):
        self.reach("training_step")
        return super().training_step(batch)

    def validation_step(self, batch):
        self.reach("validation_step")

    def on_train_batch_end(self, *_):
        self.reach("rows")

    def on_train_epoch_end(self):
        self.reach("on_train_epoch_end")


class DrawsAtValidation(Module):
    def on_validation_epoch_end(self):
        self.log("val/noise", torch.rand(()))


class CountsInValidation(Module):
    """As an observer for quantisation does. Training reads what validation has left."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros((), dtype=torch.float64))

    def training_step(self, batch):
        return super().training_step(batch) / (1 + self.seen / 10)

    def validation_step(self, batch):
        self.seen += len(batch[0])

    test_step = validation_step


class Unseeded(Plain):
    def __init__(self):
        super().__init__()
        noise = np.random.default_rng().normal() + np.random.RandomState().normal() + random.Random().random()
        self[0].bias.data += noise


class RarelyAugmented(TensorDataset):
    def __getitem__(self, row):
        inputs, target = super().__getitem__(row)
        return inputs + (np.random.default_rng().normal() if random.random() < 0.05 else 0), target


def rarely_augmented():
    return {"train": RarelyAugmented(*points(64)["train"].tensors)}


class ZeroesEntries(Plain):
    def __init__(self):
        super().__init__()
        self.unseen = nn.Parameter(torch.ones(64), requires_grad=False)

    def forward(self, inputs):
        self.unseen.data[(inputs[:, 0] * 1000).long() % 64] = 0
        return super().forward(inputs)


def with_an_outlier():
    inputs, targets = points(32, 1.0)["train"].tensors
    inputs[20] = 1e6
    return {"train": TensorDataset(inputs, targets)}


@dataclass
class Batch:
    inputs: torch.Tensor
    targets: torch.Tensor


class Labelled(Dataset):
    """Its labels are in a file, which it reads whole or maps."""

    def __init__(self, mapped):
        self.labels = np.load("labels.npy", mmap_mode="r" if mapped else None)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        return torch.full((4,), row / len(self)), int(self.labels[row])


def labelled(as_objects=False, mapped=True):
    rows = Labelled(mapped)
    if as_objects:
        rows.collate_fn = lambda items: Batch(*torch.utils.data.default_collate(items))
    return {"train": rows}


class TakesObjects(Module):
    def training_step(self, batch):
        return super().training_step([batch.inputs, batch.targets])


class Records(Rows):
    """Each row is a dataclass. With the fault "clock", its inputs differ at every read."""

    def __getitem__(self, row):
        inputs, target = self.rows[row]
        return Batch(inputs + (time.time() % 1 if self.fault == "clock" else 0), target)

    @staticmethod
    def collate_fn(rows):
        return Batch(torch.stack([row.inputs for row in rows]), torch.stack([row.targets for row in rows]))


def records(fault=None):
    return {"train": Records(fault)}


class NegatesRecords(Module):
    def __init__(self, in_hook):
        super().__init__()
        self.in_hook = in_hook

    def on_train_batch_start(self, batch, batch_idx):
        if self.in_hook:
            batch.inputs = -batch.inputs

    def training_step(self, batch):
        return super().training_step((batch.inputs if self.in_hook else -batch.inputs, batch.targets))
