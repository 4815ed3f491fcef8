"""Steps that are right only on the whole batch, written for the stock Trainer on one device."""

import copy
import os
import random

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.utilities import rank_zero_only
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryAUROC

from tests.support.user_code.lightning_code.projects import BATCH, Classifier, Data, mlp, table


class Step(Classifier):
    """Trains and validates on `loss`, and logs it."""

    def loss(self, x, y):
        return F.cross_entropy(self(x), y)

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(*batch), on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))


class Together(pl.LightningModule):
    """Several steps side by side, each with its own weights, so that one run tests them all."""

    def __init__(self, steps):
        super().__init__()
        self.steps = nn.ModuleDict({name: globals()[name]() for name in steps.split("-")})

    def training_step(self, batch, batch_idx):
        losses = {name: step.loss(*batch) for name, step in self.steps.items()}
        self.log_dict(losses, on_step=True, on_epoch=True)
        return sum(losses.values())

    def configure_optimizers(self):
        return torch.optim.SGD([one for one in self.parameters() if one.requires_grad], lr=0.05, momentum=0.9)


class Part(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(6, 3)


# Losses that are no mean over rows


class Dice(Part):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(inplace=True), nn.Conv2d(4, 1, 3, padding=1))

    def loss(self, x, y):
        images = x.view(-1, 1, 2, 3)
        found, mask = self.net(images).sigmoid(), images > 1
        return 1 - (2 * (found * mask).sum() + 1) / (found.sum() + mask.sum() + 1)


class Summed(Part):
    def loss(self, x, y):
        return F.cross_entropy(self.net(x), y, reduction="sum")


class ClassWeights(Part):
    def loss(self, x, y):
        return F.cross_entropy(self.net(x), y, weight=x.new_tensor([1, 1, 9]))


class MaskedMean(Part):
    def loss(self, x, y):
        mask = x[:, 3:] > 0.5
        return ((self.net(x) - x[:, :3]).square() * mask).sum() / mask.sum()


class MostlyIgnored(Part):
    def loss(self, x, y):
        return F.cross_entropy(self.net(x), y.where(x[:, 5] >= x[:, 5].quantile(0.7), -100))


class Survival(Part):
    """Cox's partial likelihood."""

    def loss(self, x, y):
        order = x[:, 0].argsort(descending=True)
        risk, died = self.net(x)[order, 0], y[order] > 0
        return (risk.logcumsumexp(0) - risk)[died].mean()


class Ranking(Part):
    def loss(self, x, y):
        scores = self.net(x)[:, 0]
        return F.softplus(scores - scores[:, None])[y[:, None] > y].mean()


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(3))

    def forward(self, x):
        return x + self.table.unsqueeze(0)


class Skipping(Part):
    """In a slice of one row, the table's gradient is a view of the one that the skip connection gets too."""

    def __init__(self):
        super().__init__()
        self.skip, self.positions = nn.Linear(6, 3), Positions()

    def loss(self, x, y):
        return F.cross_entropy(self.skip(x) + self.positions(self.net(x)), y)


class InBatchNegatives(Part):
    def loss(self, x, y):
        queries, keys = F.normalize(self.net(x)), F.normalize(self.net(self.view(x)))
        return F.cross_entropy(queries @ keys.T * 5, torch.arange(len(x), device=x.device))

    def view(self, x):
        return x.tanh()


class Triplets(Part):
    """Mines the hardest negative of each row."""

    def loss(self, x, y):
        points = self.net(x)
        distances = (points[:, None] - points).square().sum(2)
        nearest = distances.masked_fill(y[:, None] == y, torch.inf).argmin(1)
        return F.triplet_margin_loss(points, self.net(0.9 * x), self.net(x[nearest]))


class Decorrelating(Part):
    def loss(self, x, y):
        return (self.net(x).T.cov() - torch.eye(3, device=x.device)).square().sum()


# Noise in the step


class NoisyNegatives(InBatchNegatives):
    def view(self, x):
        return x + 0.1 * torch.randn_like(x)


class Mixup(Part):
    def loss(self, x, y):
        share, order = torch.rand(()).item(), torch.randperm(len(x))
        logits = self.net(share * x + (1 - share) * x[order])
        return share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y[order])


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.times, self.net = nn.Embedding(10, 6), mlp(6, 6)
        nn.init.zeros_(self.net[-1].weight)

    def forward(self, x, time):
        return self.net(x + self.times(time))


class Diffusion(Part):
    def __init__(self):
        super().__init__()
        self.net = Denoiser()

    def loss(self, x, y):
        time, noise = torch.randint(10, (len(x),)).to(x.device), torch.randn_like(x)
        kept = (1 - time[:, None] / 10).to(x.dtype)
        return F.mse_loss(self.net(kept.sqrt() * x + (1 - kept).sqrt() * noise, time=time), noise)


# State


class Counter(Part):
    """A term that begins after a warm-up, and noise from generators of its own."""

    def __init__(self):
        super().__init__()
        self.calls, self.generator, self.coin = 0, torch.Generator().manual_seed(3), random.Random(4)

    def loss(self, x, y):
        self.calls += 1
        logits = self.net(x + self.coin.random() * torch.randn(x.shape, generator=self.generator).to(x))
        return F.cross_entropy(logits, y) + (logits.mean(0).square().sum() if self.calls > 4 else 0)


class MoCo(Part):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(40, 3)))

    def loss(self, x, y):
        with torch.no_grad():
            for theirs, ours in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
                theirs.data = 0.9 * theirs.data + 0.1 * ours.data
            keys = F.normalize(self.teacher(x.tanh()))
        queries = F.normalize(self.net(x))
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ self.queue.T], 1)
        self.queue = torch.cat([keys, self.queue])[:40]
        return F.cross_entropy(logits * 5, torch.zeros_like(y))


class Quantizing(nn.Module):
    """Its codebook is a moving average."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(6, 2), mlp(2, 6)
        self.register_buffer("sums", torch.randn(5, 2) / 4)
        self.register_buffer("counts", torch.ones(5))

    def forward(self, x):
        points, codebook = self.encoder(x), self.sums / self.counts[:, None]
        chosen = F.one_hot(torch.cdist(points, codebook).argmin(1), 5).to(x.dtype)
        self.counts.lerp_(chosen.sum(0), 0.1)
        self.sums.lerp_(chosen.T @ points.detach(), 0.1)
        codes = chosen @ codebook
        return self.decoder(points + (codes - points).detach()), F.mse_loss(points, codes)


class VQVAE(Part):
    def __init__(self):
        super().__init__()
        self.net = Quantizing()

    def loss(self, x, y):
        restored, commitment = self.net(x)
        return F.mse_loss(restored, x) + commitment / 4


class Gated(nn.Module):
    """It begins to centre its rows at a step that no schedule of probes would meet."""

    def __init__(self):
        super().__init__()
        self.net, self.progress = mlp(6, 3), {"calls": 0}

    def forward(self, x):
        return self.net(x - x.mean(0) if self.progress["calls"] > 5 else x)


class LateCoupling(Part):
    def __init__(self):
        super().__init__()
        self.net = Gated()

    def loss(self, x, y):
        self.net.progress["calls"] += 1
        return F.cross_entropy(self.net(x), y)


# Networks that cannot be sliced as they are


class MessagePassing(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.update = mlp(6, 6), mlp(6, 3)

    def forward(self, nodes, edges):
        return self.update(nodes.index_add(0, edges[1], self.message(nodes[edges[0]])))


class Graph(Part):
    def __init__(self):
        super().__init__()
        self.net = MessagePassing()

    def loss(self, x, y):
        return F.cross_entropy(self.net(x, (torch.cdist(x, x) < 2.5).nonzero().T), y)


class Hooked(Part):
    def __init__(self):
        super().__init__()
        self.net[1].register_forward_hook(self.keep)
        self.net[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))

    def keep(self, layer, inputs, output):
        self.hidden = output

    def loss(self, x, y):
        return F.cross_entropy(self.net(x), y) + self.hidden.std(0).mean()


class Checkpointed(Part):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = mlp(6, 6), mlp(6, 6), mlp(6, 6)

    def loss(self, x, y):
        hidden = checkpoint(self.second, self.first(x), use_reentrant=True)
        return F.cross_entropy(self.net(checkpoint(self.third, hidden, use_reentrant=False)), y)


class Recomputing(Checkpointed):
    """The same inside a network."""

    def forward(self, x):
        return self.net(checkpoint(self.third, checkpoint(self.second, self.first(x), use_reentrant=True)))

    def loss(self, x, y):
        return F.cross_entropy(self(x), y)


class Normed(Part):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.spectral_norm(self.net[0])
        nn.utils.parametrizations.weight_norm(self.net[2])

    def loss(self, x, y):
        with nn.utils.parametrize.cached():
            return F.cross_entropy(self.net(x) + self.net(x / 2), y)


class MetaLearning(Part):
    def loss(self, x, y):
        weights = dict(self.net.named_parameters())
        slopes = torch.autograd.grad(F.cross_entropy(self.net(x), y), list(weights.values()), create_graph=True)
        adapted = {name: weight - slope for (name, weight), slope in zip(weights.items(), slopes, strict=True)}
        return F.cross_entropy(torch.func.functional_call(self.net, adapted, x.tanh()), y)


# Hugging Face


def bert(kind):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return getattr(transformers, kind)(transformers.BertConfig(vocab_size=9, **sizes, **dropout))


def tokens(x):
    """Rows of two to six tokens."""
    mask = torch.arange(6, device=x.device) < 2 + 4 * x[:, :1].abs()
    return {"input_ids": (3 * x.abs()).long().clamp(1, 8) * mask, "attention_mask": mask.long()}


class Encoder(Part):
    def __init__(self):
        super().__init__()
        self.net = bert("BertModel")

    def loss(self, x, y):
        return F.cross_entropy(self.net(**tokens(x)).pooler_output, y)


class OwnLoss(Part):
    def __init__(self):
        super().__init__()
        self.net = bert("BertForMaskedLM")

    def loss(self, x, y):
        inputs = tokens(x)
        return self.net(**inputs, labels=inputs["input_ids"].where(x > 0.3, -100)).loss


# Those that need a run of their own


class Padded(Data):
    def train_dataloader(self):
        return DataLoader([(x[: 2 + int(y) + int(x[5] > 1.5)], y) for x, y in self.train_rows], 8, collate_fn=self.pad)

    def val_dataloader(self):
        return DataLoader([(x[: 2 + int(y)], y) for x, y in self.val_rows], 8, collate_fn=self.pad)

    @staticmethod
    def pad(rows):
        return pad_sequence([x for x, _ in rows], batch_first=True), torch.stack([y for _, y in rows])


class LastState(Step):
    def __init__(self):
        super().__init__()
        self.recurrent = nn.GRU(1, 6, batch_first=True)

    def forward(self, x):
        return self.net(self.recurrent(x[..., None])[0][:, -1])


class SkipsNaN(Step):
    def training_step(self, batch, batch_idx):
        scale = batch[0].new_ones(len(batch[0]), 1)
        scale[3] = torch.nan if batch_idx == 1 else 1
        loss = self.loss(batch[0] * scale, batch[1])
        return None if loss.isnan() else loss


class RawLogits(Step):
    """torchmetrics applies a sigmoid only to a batch that has a value outside [0, 1]."""

    def __init__(self):
        super().__init__()
        self.auroc = BinaryAUROC()

    def training_step(self, batch, batch_idx):
        logits, targets = 2 * self(batch[0])[:, 0] + 0.5, batch[1] == 0
        self.auroc(logits, targets)
        self.log("auroc", self.auroc, on_step=True, on_epoch=True)
        return F.binary_cross_entropy_with_logits(logits, targets.to(logits))


class Lazy(Step):
    forward = pl.LightningModule.forward

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.LazyLinear(3))

    def loss(self, x, y):
        return F.cross_entropy(self.net(x), y)


class InDouble(Step):
    """ModelPruning keeps a copy of the first weights before the stock Trainer converts them."""

    def __init__(self):
        super().__init__()
        self.double()


class Replaying(Step):
    """Its memory is too long for a snapshot to copy, and no checkpoint can hold its items."""

    def __init__(self):
        super().__init__()
        self.memory = []

    def training_step(self, batch, batch_idx):
        self.memory += [Meter()] * 70_000
        return self.loss(*batch) * 70_000 / len(self.memory)


class Remembering(Step):
    """Its state is in large tables, in an object, and in a tensor that is trained but is no parameter."""

    def __init__(self):
        super().__init__()
        self.table, self.bank = np.zeros(100_000), torch.zeros(100_000, dtype=torch.float64)
        self.history, self.meter = [0.0] * 1000, Meter()
        self.temperature = torch.ones((), dtype=torch.float64, requires_grad=True)

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]) * self.temperature, batch[1])
        scale = 1 + self.table[1] + float(self.bank[1]) + self.history[1] + self.meter.mean
        self.table[1] = self.bank.data[1] = self.history[1] = loss.item() / 4
        self.meter.add(loss.item())
        return loss / scale

    def configure_optimizers(self):
        return torch.optim.SGD([*self.parameters(), self.temperature], lr=0.1, momentum=0.9)


class Meter:
    def __init__(self):
        self.mean = 0.0

    def add(self, value):
        self.mean += (value - self.mean) / 2


class Watching(Step):
    """Its hooks add a forward hook at the start, log inside the step, and add noise to the gradients."""

    def on_train_start(self):
        self.criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
        self.net[0].register_forward_hook(lambda layer, inputs, output: output / 2)

    def training_step(self, batch, batch_idx):
        return self.criterion(self(batch[0]), batch[1])

    def on_before_optimizer_step(self, optimizer):
        self.log("norm", self.net[0].weight.grad.norm())
        self.net[0].weight.grad += torch.randn_like(self.net[0].weight) / 100


class LogsInForward(Step):
    def forward(self, x):
        logits = self.net(x)
        if self.training:
            self.log("spread", logits.std())
        return logits


class Unfreezing(Step):
    """Its BatchNorm begins frozen, so the batch has the usual number of slices."""

    def __init__(self):
        super().__init__()
        self.net = mlp(6, 3, nn.BatchNorm1d(8).eval())

    def on_train_epoch_start(self):
        self.net[1].train(self.current_epoch > 0)


class Normalising(Step):
    def __init__(self, images=False):
        super().__init__()
        convolution = [nn.Unflatten(1, (1, 2, 4)), nn.Conv2d(1, 1, 3, padding=1), nn.BatchNorm2d(1), nn.Flatten()]
        self.net = mlp(6, 3, *convolution if images else [nn.BatchNorm1d(8)])


class PenalisedGAN(Step):
    """The critic has the older spectral norm, which a hook computes, and is frozen in the generator's turn."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.net, self.critic = mlp(2, 6), mlp(6, 1)
        nn.utils.spectral_norm(self.critic[2])

    def training_step(self, batch, batch_idx):
        real, (for_generator, for_critic) = batch[0], self.optimizers()
        with self.toggled_optimizer(for_generator):
            fake = self.net(torch.randn(len(real), 2).to(real))
            self.descend(for_generator, -self.critic(fake).mean())
        with self.toggled_optimizer(for_critic):
            between = real.lerp(fake.detach(), torch.rand_like(real[:, :1])).requires_grad_()
            (slopes,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
            self.log("penalty", penalty := (slopes.norm(dim=1) - 1).square().mean())
            self.descend(for_critic, self.critic(fake.detach()).mean() - self.critic(real).mean() + penalty)

    def descend(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.critic(batch[0]).mean())

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.05) for part in (self.net, self.critic)]


class Dropping(Step):
    def __init__(self):
        super().__init__()
        self.net = mlp(6, 3, nn.Dropout(0.2))


class Unseeded(Step):
    def loss(self, x, y):
        return super().loss(x, y) * random.SystemRandom().random()


class Declared(Step):
    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(*batch), "loss_weight": len(batch[1])}


class DeclaredLastState(LastState):
    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(*batch), "loss_weight": len(batch[1])}


class WronglyDeclared(Declared):
    def loss(self, x, y):
        return F.cross_entropy(self(x) @ self(x.tanh()).T, torch.arange(len(x)))


class CountedEncoder(nn.Module):
    """Notes in a file for each process how many rows each call has had."""

    def __init__(self, folder):
        super().__init__()
        self.net, self.folder = mlp(6, 3), folder

    def forward(self, x):
        with open(f"{self.folder}/rows-{os.getpid()}", "a") as file:
            print(len(x), file=file)
        return self.net(x)


class Counted(Step):
    validation_step = pl.LightningModule.validation_step

    def __init__(self, folder):
        super().__init__()
        self.net = CountedEncoder(folder)

    def loss(self, x, y):
        return F.cross_entropy(self.net(x) @ self.net(x.tanh()).T, torch.arange(len(x)))


class Larger(Data):
    def __init__(self, rows, size=BATCH):
        super().__init__()
        self.rows, self.size = rows, size

    def train_dataloader(self):
        return DataLoader(table(self.rows, 1), self.size)


# Plain models


def plain(input_shape, num_outputs):
    return mlp(input_shape[0], num_outputs)


def rows():
    return {"train": table(60, 1), "val": table(21, 2)}


def soft_f1(logits, targets):
    found, true = logits.softmax(1), F.one_hot(targets, 3)
    return 1 - (2 * (found * true).sum(0) / (found + true).sum(0)).mean()


class Centring(nn.Module):
    def __init__(self, input_shape, num_outputs, is_centring=False):
        super().__init__()
        self.net, self.is_centring = mlp(input_shape[0], num_outputs), is_centring

    def forward(self, x):
        return self.net(x - x.mean(0) if self.is_centring else x)


class BeginsCentring(pl.Callback):
    def on_train_batch_start(self, trainer, module, *_):
        module.model.is_centring = trainer.global_step >= 5


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.probe = nn.Linear(6, 3), nn.Linear(6, 3)

    def forward(self, x):
        return self.body(x), self.probe(x)


class OnlineProbe(Step):
    def __init__(self):
        super().__init__()
        self.net, self.automatic_optimization, self.scale = TwoHeads(), False, 1.0

    @rank_zero_only
    def calibrate(self, x):
        self.scale = 1 / self.net(x)[0].detach().std()

    def training_step(self, batch, batch_idx):
        self.calibrate(batch[0])
        self.optimizers().zero_grad()
        for logits in self.net(batch[0]):
            self.manual_backward(F.cross_entropy(logits * self.scale, batch[1]))
        self.optimizers().step()

    def loss(self, x, y):
        return F.cross_entropy(self.net(x)[1], y)

    def on_after_backward(self):
        if self.trainer.is_global_zero:
            self.net(torch.ones(16, 6).to(self.net.body.weight))


class Stacking(Step):
    """Its discriminator gets real rows and fake ones in one call, and must normalise them together."""

    def __init__(self):
        super().__init__()
        self.net = mlp(6, 1, nn.BatchNorm1d(8))

    def loss(self, x, y):
        real, fake = self.net(torch.cat([x, x + 3])).chunk(2)
        return F.softplus(-real).mean() + F.softplus(fake).mean()
