"""Steps that a CUDA graph can serve, and steps that it would freeze."""

import os
import random
import signal
import sys
import time
from contextlib import suppress

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from tests.support.user_code import parts

SETTINGS = {"weight": 1.0}


def rows(ignored=False, wrong_row=None):
    splits = parts.points(rows=150)
    inputs, targets = splits["train"].tensors
    if ignored:
        targets[::29] = -100
    if wrong_row:
        targets[wrong_row] = -1
    return {**splits, "train": TensorDataset(inputs, targets)}


def sentences():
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
    def __init__(self, how="item"):
        super().__init__()
        self.how, self.on_host = how, torch.ones(4)

    def forward(self, inputs):
        if self.how == "item":
            inputs = inputs / inputs.abs().max().item()
        elif self.how == "device":
            torch.cuda.synchronize()
        elif self.how == "event":
            (event := torch.cuda.Event()).record()
            event.synchronize()
        elif self.how == "copy":
            inputs = inputs * self.on_host.to(inputs.device, non_blocking=True)
        return super().forward(inputs)


def fail(how):
    if how == "abort":
        os.abort()
    elif how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "stall":
        time.sleep(600)
    elif how == "error":
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    elif how == "memory":
        torch.empty(2**45, device="cuda")
    elif how == "caught memory":  # As in cuDNN's convolutions.
        with suppress(torch.OutOfMemoryError):
            fail("memory")


class Fragile(Net):
    """Fails in a dry run or a capture. It leaves word of a capture in the environment, where no audit looks."""

    def __init__(self, how=None, when=None):
        super().__init__()
        self.how, self.when = how, when

    def forward(self, inputs):
        if torch.cuda.is_current_stream_capturing():
            os.environ["HAS_CAPTURED"] = "1"
            if self.when == "capture":
                fail(self.how)
        elif self.when == "dry run" and torch.cuda.current_stream() != torch.cuda.default_stream():
            fail(self.how)
        return super().forward(inputs)


class Hungry(Net):
    """On the simulated device, a slice seems to take 50 GiB."""

    def forward(self, inputs):
        sys.modules["tests.support.simulated_cuda.memory"].state.peak = 50 * 2**30
        return super().forward(inputs)


class Fails(pl.Callback):
    """From step 7, on the last replica: in a process that has captured a `Fragile`, or else `always`."""

    def __init__(self, how, always=False):
        self.how, self.always = how, always

    def on_train_batch_start(self, trainer, *_):
        is_last = int(os.environ["RANK"]) + 1 == int(os.environ["WORLD_SIZE"])
        if trainer.global_step >= 6 and is_last and (self.always or "HAS_CAPTURED" in os.environ):
            fail(self.how)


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
        self.accuracy(logits, batch[1])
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
        elif self.what == "workspaces":  # As a model compiled with mode="reduce-overhead" does.
            torch._C._cuda_clearCublasWorkspaces()
        elif self.what == "clone":
            self.kept = [weight.clone() for weight in module.parameters()]

    def on_train_start(self, trainer, module):
        if self.what == "unseen" and trainer.global_step >= self.at:
            os.environ["WEIGHT"] = "0.5"


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.second, self.scale = Net(), nn.Linear(3, 2), 1.0

    def forward(self, inputs, shift=0.0):
        hidden = self.body(inputs + shift)
        return hidden * self.scale * float(os.environ.get("WEIGHT", 1)), self.second(hidden)


class Whole(pl.LightningModule):
    """A step that no graph could hold, around a network that one can. The `trick` begins in step 7."""

    def __init__(self, trick=None):
        super().__init__()
        self.net, self.trick = Heads(), trick

    def training_step(self, batch, batch_idx):
        (inputs, targets), step = batch, self.global_step
        trick, shift = self.trick if step >= 6 else None, 0.0
        if trick == "changes":
            self.net.scale, shift = 0.5, 0.25 * (step >= 12)
            self.net.second.requires_grad_(step < 9)
        elif trick == "restless":
            self.net.scale = 1 / step
        elif trick == "unseen":
            os.environ["WEIGHT"] = "0.5"
        logits, second = self.net(inputs, shift=shift)
        with torch.no_grad():
            teacher = self.net(inputs.flip(0))[0]
        loss = F.cross_entropy(logits, targets) + (self.net(2 * inputs)[0] - teacher).square().mean()
        if trick == "backwards":  # A second output, whose gradient is expanded, and a second pass.
            second.sum().mul(0.01).backward(retain_graph=True)
            loss = loss + torch.autograd.grad(logits.square().sum(), self.net.body[4].bias, retain_graph=True)[0].sum()
        self.log("value", loss.item() * (1 + step))
        return loss


class KeepsACall(pl.LightningModule):
    """Each step differentiates the last step's call of a frozen network, after it has made its own."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)).requires_grad_(False)
        self.net, self.kept = nn.Linear(4, 3), []

    def training_step(self, batch, batch_idx):
        leaf = batch[0].clone().requires_grad_()
        self.kept.append((leaf, self.frozen(leaf).square().sum()))
        shift = 0
        if len(self.kept) > 1:
            leaf, output = self.kept.pop(0)
            shift = torch.autograd.grad(output, leaf)[0].mean(0)
        return F.cross_entropy(self.net(batch[0] + shift), batch[1])

    def on_train_epoch_end(self):
        self.kept.clear()
