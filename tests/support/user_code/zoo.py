"""Models, data sets, optimizers and hooks as users write them. About half keep state outside their weights."""

import copy
import functools
import itertools
import random
import time
from collections import Counter, deque

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split

from tests.support.user_code.parts import Plain, points

ROWS = 48
GLOBAL_GENERATOR = np.random.default_rng(0)
SCHEDULE = {"scale": 1.0}


def rows():
    return points(ROWS)


# Sound models


class Normalised(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3))


class Reparametrised(nn.Sequential):
    def __init__(self):
        first, last = nn.utils.spectral_norm(nn.Linear(4, 8)), nn.utils.parametrizations.weight_norm(nn.Linear(8, 3))
        super().__init__(first, nn.Tanh(), last)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.output = nn.LSTM(1, 6, num_layers=2, dropout=0.1, batch_first=True), nn.Linear(6, 3)

    def forward(self, inputs):
        self.lstm.flatten_parameters()
        return self.output(self.lstm(inputs[..., None])[0][:, -1])


class Attention(nn.Module):
    """Keeps its last attention map for plots, and caches its positions."""

    def __init__(self):
        super().__init__()
        self.embed, self.attend, self.output = nn.Linear(1, 4), nn.MultiheadAttention(4, 2, 0.1), nn.Linear(4, 3)
        self._positions = {}

    def forward(self, inputs):
        if (length := inputs.shape[1]) not in self._positions:
            self._positions[length] = torch.arange(length, device=inputs.device).sin()[:, None, None]
        states = self.embed(inputs.T[..., None]) + self._positions[length]
        states, weights = self.attend(states, states, states)
        self.last_attention = weights.detach()
        return self.output(states.mean(0))


class GrowingTable(Plain):
    """Rebuilds a buffer when it is too short, as rotary embeddings do."""

    def __init__(self):
        super().__init__()
        self.length = 1
        self.register_buffer("table", torch.ones(1), persistent=False)

    def forward(self, inputs):
        if inputs.shape[1] > self.length:
            self.length = inputs.shape[1]
            self.register_buffer("table", torch.arange(self.length, device=inputs.device).cos(), persistent=False)
        return super().forward(inputs * self.table[: inputs.shape[1]])


class KeepsStatistics(Plain):
    def __init__(self):
        super().__init__()
        self.calls, self.times, self.sizes, self.warned = 0, [], Counter(), False

    def forward(self, inputs):
        self.calls += 1
        self.times.append(time.perf_counter())
        self.sizes[len(inputs)] += 1
        if not self.warned:
            self.warned = True
        return super().forward(inputs)


class DrawsGlobally(Plain):
    def forward(self, inputs):
        noise = torch.randn_like(inputs) * float(np.random.rand()) * random.random()
        return super().forward(inputs + noise if self.training else inputs)


class Checkpointed(Plain):
    def forward(self, inputs):
        return torch.utils.checkpoint.checkpoint(super().forward, inputs, use_reentrant=False)


class Teacher(pl.LightningModule):
    """A momentum teacher, moved a quarter of the way to the student inside the step."""

    def __init__(self, how="assign", first_step=0):
        super().__init__()
        self.student, self.how, self.first_step = Plain(), how, first_step
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        if self.global_step >= self.first_step:
            self.follow()
        logits = self.student(batch[0])
        return F.cross_entropy(logits, batch[1]) + F.mse_loss(logits, self.teacher(batch[0]))

    @torch.no_grad()
    def follow(self):
        for ours, theirs in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            if self.how == "assign":
                ours.data = 0.75 * ours.data + 0.25 * theirs.data
            elif self.how == "data":
                ours.data.mul_(0.75).add_(theirs.data, alpha=0.25)
            else:
                ours.lerp_(theirs, 0.25)


class Clamps(Plain):
    def forward(self, inputs):
        if self.training:
            self[0].weight.data.clamp_(-0.3, 0.3)
            with torch.no_grad():
                self[2].weight.mul_(0.99)
        return super().forward(inputs)


class MaxNorm(nn.Embedding):
    def __init__(self):
        super().__init__(4, 3, max_norm=1.0)

    def forward(self, inputs):
        return super().forward(inputs.argmax(1))


class Prototypes(Plain):
    """Slices write different values."""

    def __init__(self):
        super().__init__()
        self.centre = nn.Parameter(torch.zeros(4), requires_grad=False)

    def forward(self, inputs):
        if self.training:
            self.centre.data.lerp_(inputs.mean(0), 0.1)
        return super().forward(inputs - self.centre)


class Tally(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.tensor(0))

    def forward(self, inputs):
        self.seen += len(inputs)
        return super().forward(inputs)


# Models that hide state


class OwnGenerator(Plain):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, inputs):
        return super().forward(inputs + 0.1 * torch.randn(inputs.shape, generator=self.generator).to(inputs))


class Ramps(Plain):
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs) * min(1.0, self.calls / 100)


class SwitchesLate(Plain):
    """Its counter matters only after the run's last audit."""

    def __init__(self):
        super().__init__()
        self.state = {"progress": [0]}

    def forward(self, inputs):
        self.state["progress"][0] += 1
        return super().forward(inputs) * (2 if self.state["progress"][0] > 10_000 else 1)


class CountsOnItsClass(Plain):
    count = 0

    def forward(self, inputs):
        CountsOnItsClass.count += 1
        return super().forward(inputs + 0.01 * CountsOnItsClass.count)


class DrawsFromAGlobal(Plain):
    def forward(self, inputs):
        return super().forward(inputs * GLOBAL_GENERATOR.uniform(0.9, 1.1))


class Queue(Plain):
    def __init__(self):
        super().__init__()
        self.negatives = deque(maxlen=4)

    def forward(self, inputs):
        centre = torch.stack(list(self.negatives)).mean(0) if len(self.negatives) == 4 else 0
        self.negatives.append(inputs.mean(0))
        return super().forward(inputs - centre)


class ScalesByItsFirstBatch(Plain):
    scale = None

    def forward(self, inputs):
        if self.scale is None:
            self.scale = inputs.std()
        return super().forward(inputs / self.scale)


class CarriesItsState(Plain):
    def __init__(self):
        super().__init__()
        self.hidden = torch.zeros(4)

    def forward(self, inputs):
        inputs = inputs + self.hidden.to(inputs)
        self.hidden = 0.1 * inputs.mean(0).detach()
        return super().forward(inputs)


class Cycles(nn.Module):
    def __init__(self):
        super().__init__()
        self.factors = itertools.cycle(np.linspace(0.5, 1.5, 101).tolist())

    def forward(self, inputs):
        return inputs * next(self.factors)


class HoldsAnIterator(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), Cycles(), nn.Linear(4, 3))


class ReadsItsList(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.losses = Plain(), []

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        scale = self.losses[-1] if self.losses else 1
        self.losses.append(loss.detach())
        return loss / scale


class HookReadsTheStep(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.last = Plain(), 0.0

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.last = loss.item()
        return loss

    def on_train_batch_end(self, *_):
        self.log("last", self.last)


# Data sets


class Augmented(Dataset):
    def __init__(self, kind):
        self.inputs, self.targets = rows()["train"].tensors
        self.kind, self.noise, self.cache, self.reads = kind, 1.0, {}, 0
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        self.reads += 1
        if self.kind == "own generator":
            return self.inputs[row] + float(self.rng.normal()), self.targets[row]
        if self.kind == "cached":
            if row not in self.cache:
                self.cache[row] = self.inputs[row].tanh()
            return self.cache[row], self.targets[row]
        if self.kind == "in place":
            return self.inputs[row].mul_(0.9), self.targets[row]
        return self.inputs[row] + self.noise * SCHEDULE["scale"] * torch.randn(4), self.targets[row]


class Memoised(Augmented):
    @functools.cache  # noqa: B019
    def __getitem__(self, row):
        return self.inputs[row].tanh(), self.targets[row]


def augmented(kind="global generator"):
    return {**rows(), "train": Memoised(kind) if kind == "memoised" else Augmented(kind)}


class Module(pl.LightningDataModule):
    def __init__(self, reads_epoch=False):
        super().__init__()
        self.reads_epoch = reads_epoch

    def setup(self, stage):
        self.train_set = Augmented("global generator")

    def train_dataloader(self):
        return DataLoader(self.train_set, 16, shuffle=True)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] / (1 + self.trainer.current_epoch), batch[1]] if self.reads_epoch else batch


class SplitsAtRandom(pl.LightningDataModule):
    """A row's first input is its number."""

    def setup(self, stage):
        inputs = torch.arange(85.0)[:, None].repeat(1, 4)
        self.train_set, self.test_set = random_split(TensorDataset(inputs, torch.arange(85) % 3), [64, 21])

    def train_dataloader(self):
        return DataLoader(self.train_set, 16)

    def test_dataloader(self):
        return DataLoader(self.test_set, 16)


# Optimizers


class Langevin(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        early = torch.rand(())
        loss = super().step(closure)
        for weight in self.param_groups[0]["params"]:
            weight.add_(torch.randn_like(weight), alpha=0.01 * early)
        return loss


class CountsItsSteps(torch.optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.t, self.noise = 0, np.random.RandomState(0)

    def step(self, closure=None):
        loss = super().step(closure)
        self.t += 1
        for weight in self.param_groups[0]["params"]:
            weight.data.mul_(1 - 0.01 * self.noise.rand() / self.t)
        return loss


class Lookahead(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params := list(params), {"lr": lr})
        self.inner, self.slow, self.count = torch.optim.Adam(params, 0.01), [p.detach().clone() for p in params], 0

    def step(self, closure=None):
        loss = self.inner.step(closure)
        self.count += 1
        if self.count % 3 == 0:
            for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True):
                fast.data.copy_(slow.lerp_(fast.data, 0.5))
        return loss


# Callbacks


class HalvesTheNoise(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.datamodule.train_set.noise /= 2


class HalvesAGlobal(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        SCHEDULE["scale"] /= 2


class Decays(pl.Callback):
    """Has no state_dict."""

    def __init__(self):
        self.seen = 0

    def on_train_batch_start(self, trainer, module, *_):
        self.seen += 1
        next(module.parameters()).data.mul_(1 - random.random() / (10 + self.seen))


class SwapsALayer(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        module.model[1] = nn.ReLU()


class Averages(pl.Callback):
    """Keeps a copy of the model, and no state_dict."""

    average = None

    def on_train_batch_end(self, trainer, module, *_):
        self.average = self.average or copy.deepcopy(module.model)
        for ours, theirs in zip(self.average.parameters(), module.model.parameters(), strict=True):
            ours.data.lerp_(theirs.data, 0.5)

    def on_train_end(self, trainer, module):
        module.model.load_state_dict(self.average.state_dict())


# Losses


class Objective(pl.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.net, self.kind = Plain(), kind

    def loss(self, inputs, targets):
        logits = self.net(inputs)
        if self.kind == "sum":
            return F.cross_entropy(logits, targets, reduction="sum")
        if self.kind == "tokens":
            counted = (inputs[:, :3] > 0).float()
            return (logits.square() * counted).sum() / counted.sum()
        if self.kind == "negatives":
            return F.cross_entropy(logits @ inputs[:, :3].T, torch.arange(len(inputs), device=inputs.device))
        return F.cross_entropy(logits + torch.randn_like(logits), targets)

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)
