"""Lightning projects of many kinds, written for the stock Trainer with no thought of slices."""

import copy
from collections import deque

import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from pytorch_lightning import callbacks
from pytorch_lightning.utilities import CombinedLoader
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, Sampler, TensorDataset, WeightedRandomSampler

BATCH = 16


def table(rows, seed):
    x = torch.randn(rows, 6, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return TensorDataset(x, x[:, :3].argmax(1))


def mlp(inputs, outputs, *middle):
    return nn.Sequential(nn.Linear(inputs, 8), *middle, nn.Tanh(), nn.Linear(8, outputs))


class Data(pl.LightningDataModule):
    """An epoch has three whole batches and one of 12 rows."""

    def setup(self, stage):
        self.train_rows, self.val_rows = table(60, 1), table(21, 2)

    def train_dataloader(self):
        return DataLoader(self.train_rows, BATCH)

    def val_dataloader(self):
        return DataLoader(self.val_rows, 8)


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp(6, 3)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return SGD(self.parameters(), lr=0.1, momentum=0.9)


# Manual optimization


class GAN(pl.LightningModule):
    def __init__(self, random=False):
        super().__init__()
        self.automatic_optimization, self.random = False, random
        self.generator = mlp(2, 4, *[nn.BatchNorm1d(8)] * random)
        self.discriminator = mlp(4, 1, *[nn.Dropout(0.2)] * random)

    def judged(self, rows, label):
        scores = self.discriminator(rows)
        return F.binary_cross_entropy_with_logits(scores, torch.full_like(scores, label))

    def training_step(self, batch):
        real, noise = batch[0][:, :4], batch[0][:, 4:]
        for_generator, for_discriminator = self.optimizers()
        self.toggle_optimizer(for_generator)
        self.fakes = self.generator(torch.randn_like(noise) if self.random else noise)
        loss = self.judged(self.fakes, 1)
        self.log("g_loss", loss)
        self.manual_backward(loss)
        for_generator.step()
        for_generator.zero_grad()
        self.untoggle_optimizer(for_generator)

        with self.toggled_optimizer(for_discriminator):
            self.manual_backward(self.judged(real, 1) + self.judged(self.fakes.detach(), 0))
            self.clip_gradients(for_discriminator, 0.05, "norm")
            for_discriminator.step()
            for_discriminator.zero_grad()
        for scheduler in self.lr_schedulers():
            scheduler.step()

    def configure_optimizers(self):
        optimizers = [Adam(part.parameters(), lr=0.01) for part in (self.generator, self.discriminator)]
        return optimizers, [lr_scheduler.ExponentialLR(one, 0.9) for one in optimizers]


class Wasserstein(GAN):
    """Clips the critic's weights, penalises its gradient, and leaves gradients lying from step to step."""

    def training_step(self, batch, batch_idx):
        real, noise = batch[0][:, :4].requires_grad_(), batch[0][:, 4:]
        for_generator, for_critic = self.optimizers()
        (slopes,) = torch.autograd.grad(self.discriminator(real).sum(), real, create_graph=True)
        gap = self.discriminator(self.generator(noise)).mean() - self.discriminator(real).mean()
        for_critic.zero_grad()
        self.manual_backward(gap + (slopes.norm(dim=1) - 1).square().mean())
        for_critic.step()
        for weight in self.discriminator.parameters():
            weight.data.clamp_(-0.2, 0.2)
        if batch_idx % 2:
            self.manual_backward(-self.discriminator(self.generator(noise)).mean())
            for_generator.step()
            for_generator.zero_grad()

    def configure_optimizers(self):
        return [SGD(part.parameters(), lr=0.05) for part in (self.generator, self.discriminator)]


class Manual(Classifier):
    """Accumulates over two batches, scales and clips the sum in place, and decays the rate itself."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer, loss = self.optimizers(), super().training_step(batch, batch_idx)
        self.manual_backward(loss)
        if batch_idx % 2:
            for weight in self.parameters():
                weight.grad /= 2
            nn.utils.clip_grad_norm_(self.parameters(), 0.3)
            optimizer.param_groups[0]["lr"] *= 0.9 + self.global_step / 100
            optimizer.step()
            optimizer.zero_grad()
        return loss


class Closure(Manual):
    def training_step(self, batch, batch_idx):
        def closure():
            optimizer.zero_grad()
            self.manual_backward(loss := Classifier.training_step(self, batch, batch_idx))
            return loss

        optimizer = self.optimizers()
        optimizer.step(closure=closure)

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=2)


class SharpnessAware(Manual):
    """Moves the weights uphill, takes the gradient there, and moves them back."""

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        self.manual_backward(Classifier.training_step(self, batch, batch_idx))
        with torch.no_grad():
            norm = torch.stack([weight.grad.norm() for weight in self.parameters()]).norm()
            moves = [0.05 * weight.grad / norm for weight in self.parameters()]
            torch._foreach_add_(list(self.parameters()), moves)
        optimizer.zero_grad()
        self.manual_backward(Classifier.training_step(self, batch, batch_idx))
        with torch.no_grad():
            torch._foreach_sub_(list(self.parameters()), moves)
        optimizer.step()
        optimizer.zero_grad()


class KeepsItsSchedulers(Manual):
    """Returns neither from configure_optimizers, and names the loss that it gives to one."""

    def training_step(self, batch, batch_idx):
        optimizer, loss = self.optimizers(), Classifier.training_step(self, batch, batch_idx)
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        self.cosine.step()
        self.plateau.step(metrics=loss)

    def configure_optimizers(self):
        optimizer = SGD(self.parameters(), lr=0.1)
        self.cosine = lr_scheduler.CosineAnnealingLR(optimizer, 12)
        self.plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=0)
        return optimizer


class AutoClipping(Manual):
    """Hooks keep a history of the gradients' norms, and the step clips by what they have just found."""

    def __init__(self):
        super().__init__()
        self.history, self.usual = [], 1.0

    def on_after_backward(self):
        self.history.append(float(torch.stack([weight.grad.norm() for weight in self.parameters()]).norm()))
        self.usual = sum(self.history) / (1 + len(self.history))

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(Classifier.training_step(self, batch, batch_idx))
        nn.utils.clip_grad_norm_(self.parameters(), self.usual / 2)
        optimizer.step()


# Steps that gather


class Contrastive(Classifier):
    def __init__(self):
        super().__init__()
        self.other = mlp(6, 3)

    def everyones(self, keys):
        return self.all_gather(keys, sync_grads=True).reshape(-1, 3), self.global_rank

    def training_step(self, batch, batch_idx):
        queries, (keys, rank) = self(batch[0]), self.everyones(self.other(batch[0]))
        return F.cross_entropy(queries @ keys.T, torch.arange(len(queries), device=keys.device) + rank * len(queries))


class GatherLayer(torch.autograd.Function):
    """As self-supervised libraries write it."""

    @staticmethod
    def forward(context, tensor):
        parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, tensor)
        return tuple(parts)

    @staticmethod
    def backward(context, *gradients):
        summed = torch.stack(gradients)
        dist.all_reduce(summed)
        return summed[dist.get_rank()]


def gathered(keys):
    if dist.is_initialized() and dist.get_world_size() > 1:
        return torch.cat(GatherLayer.apply(keys)), dist.get_rank()
    return keys, 0


class ThroughALibrary(Contrastive):
    def everyones(self, keys):
        return gathered(keys)


class Normalised(Classifier):
    def __init__(self, synchronised=False):
        super().__init__()
        self.net = mlp(6, 3, (nn.SyncBatchNorm if synchronised else nn.BatchNorm1d)(8))


# Other kinds of model


class Variational(Classifier):
    def __init__(self):
        super().__init__()
        self.encoder, self.net = mlp(6, 4), mlp(2, 6)

    def training_step(self, batch, batch_idx):
        mean, log_variance = self.encoder(batch[0]).chunk(2, dim=1)
        drawn = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return F.mse_loss(self(drawn), batch[0]) + (mean**2 + log_variance.exp() - log_variance).mean() / 10

    validation_step = training_step


class SelfDistilling(Classifier):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), (self.teacher(batch[0].flip(1)) * 4).softmax(1))

    def on_train_batch_end(self, *_):
        for theirs, ours in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            theirs.data.lerp_(ours.data, 0.2)


class Translating(Classifier):
    def __init__(self):
        super().__init__()
        self.words, self.net = nn.Embedding(4, 5), nn.Linear(5, 4)
        self.encoder, self.decoder = nn.GRU(5, 5, batch_first=True), nn.GRU(5, 5, batch_first=True)

    def training_step(self, batch, batch_idx):
        source = batch[0].abs().long().clamp(max=3)
        target = source.flip(1)
        decoded, _ = self.decoder(self.words(target[:, :-1]), self.encoder(self.words(source))[1])
        return F.cross_entropy(self(decoded).flatten(0, 1), target[:, 1:].flatten())

    validation_step = training_step


class Forecasting(Classifier):
    def __init__(self):
        super().__init__()
        self.recurrent, self.net = nn.LSTM(1, 4, batch_first=True), nn.Linear(4, 2)

    def error(self, series):
        return F.smooth_l1_loss(self(self.recurrent(series[:, :4, None])[0][:, -1]), series[:, 4:])

    def training_step(self, batch, batch_idx):
        self.log("rate", self.optimizers().param_groups[0]["lr"] * (not hasattr(self.trainer, "no_such_thing")))
        return self.error(batch[0])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.error(batch[0]))

    def configure_optimizers(self):
        optimizer = Adam(self.parameters(), lr=0.05)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val_loss"}


class SecondOrder(Classifier):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=2, lr=0.1, line_search_fn="strong_wolfe")


class OwnBackward(Classifier):
    def backward(self, loss):
        (loss / 2).backward()


class LinearProbe(Classifier):
    """The first layer has gradients, which no optimizer applies and no clipping may count."""

    def configure_optimizers(self):
        return SGD(self.net[-1].parameters(), lr=0.5)


class OneCycle(Classifier):
    def configure_optimizers(self):
        optimizer = SGD(self.parameters(), lr=0.1, momentum=self.trainer.gradient_clip_val)
        schedule = lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class WarmingUp(Classifier):
    """Steps its schedule itself, probes its input by a backward pass of its own, and stops the run."""

    def training_step(self, batch, batch_idx):
        self.lr_schedulers().step()
        inputs = batch[0].clone().requires_grad_()
        F.cross_entropy(self(inputs), batch[1]).backward()
        self.trainer.should_stop = self.global_step == 9
        return super().training_step((batch[0] + 0.1 * inputs.grad.sign(), batch[1]), batch_idx)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [lr_scheduler.ExponentialLR(optimizer, 1.1)]


class FineTuned(Classifier):
    def __init__(self):
        super().__init__()
        self.backbone = mlp(6, 6)

    def forward(self, x):
        return self.net(self.backbone(x))

    def configure_optimizers(self):
        return Adam([weight for weight in self.parameters() if weight.requires_grad], lr=0.02)

    def configure_callbacks(self):
        return callbacks.BackboneFinetuning(unfreeze_backbone_at_epoch=1, verbose=False)


class Mixing(Classifier):
    """Its hooks change the batch, and steer the rate by what the steps return."""

    def on_train_batch_start(self, batch, batch_idx):
        batch[0] = 0.8 * batch[0] + 0.2 * batch[0].flip(0)

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        return {"loss": F.cross_entropy(logits, batch[1]), "logits": logits}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        right = (outputs["logits"].argmax(1) == batch[1]).double().mean()
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.05 + 0.1 * float(right)


class Collecting(Classifier):
    """Steers the rate by a list of all its steps' outputs, and has a hook that counts."""

    def __init__(self):
        super().__init__()
        self.outputs, self.epochs = [], 0

    def on_train_epoch_start(self):
        self.epochs += 1

    def training_step(self, batch, batch_idx):
        self.outputs.append(batch[0].sum())
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] = 1 / (5 + abs(float(sum(self.outputs))))
        self.outputs.clear()


class Counting(Classifier):
    """Counts its validation rows as code for DDP does, and steers the rate by their number and by their outputs."""

    def on_validation_epoch_start(self):
        self.rows, self.summed = 0, 0.0

    def validation_step(self, batch, batch_idx):
        self.rows += len(batch[1])
        return self(batch[0])

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        self.summed += float((outputs * batch[0][:, :3]).sum())

    def on_validation_epoch_end(self):
        self.log("gathered", self.all_gather(torch.tensor(float(self.rows))).sum())
        self.log("reduced", self.trainer.strategy.reduce(torch.tensor(float(self.rows)), reduce_op="sum"))
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.1 / (1 + abs(self.summed) / self.rows)


class PlateauByHand(Manual):
    """Its hook halves the rate after every validation but the first."""

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, 1)  # Each batch makes an update.

    def on_validation_epoch_end(self):
        self.lr_schedulers().step(1.0)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)]


class OnRankZero(Classifier):
    def on_validation_epoch_end(self):
        if self.trainer.is_global_zero:
            self.log("countdown", float(min(1, self.current_epoch)), rank_zero_only=True)

    def configure_callbacks(self):
        return [callbacks.EarlyStopping("countdown", patience=1, check_on_train_epoch_end=False)]


class Skipping(Classifier):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if (self.current_epoch, batch_idx) == (0, 2) else None


# Loaders


class TwoValidations(Data):
    def val_dataloader(self):
        return [DataLoader(self.val_rows, 8), DataLoader(table(10, 3), 8)]


class ValidatesTwice(Classifier):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]) + dataloader_idx)


class Weighted(Data):
    """With a generator of its own, its order does not depend on anything else that draws."""

    def __init__(self, own_generator=True):
        super().__init__()
        self.own_generator = own_generator

    def train_dataloader(self):
        self.generator = torch.Generator().manual_seed(5) if self.own_generator else None
        self.sampler = WeightedRandomSampler(1.0 + self.train_rows.tensors[1], 40, generator=self.generator)
        return DataLoader(self.train_rows, BATCH, sampler=self.sampler, drop_last=True)


class ByClass(Sampler):
    def __init__(self, classes):
        self.batches = [(classes == number).nonzero().flatten().tolist() for number in range(3)]
        self.epoch = 0

    def __len__(self):
        return 3

    def __iter__(self):
        self.epoch += 1
        return iter(self.batches[self.epoch % 3 :] + self.batches[: self.epoch % 3])


class Bucketed(Data):
    def train_dataloader(self):
        return DataLoader(self.train_rows, batch_sampler=ByClass(self.train_rows.tensors[1]))


class Rows(IterableDataset):
    scale = 1

    def __init__(self, rows, noise=0.0, own_generator=False, endless=False):
        self.rows, self.noise, self.endless = rows, noise, endless
        self.generator = torch.Generator().manual_seed(0) if own_generator else None

    def __iter__(self):
        while True:
            for x, y in self.rows:
                yield x * self.scale + self.noise * torch.randn(6, generator=self.generator, dtype=x.dtype), y
            if not self.endless:
                return


class Streaming(Data):
    def __init__(self, **settings):
        super().__init__()
        self.settings = settings

    def train_dataloader(self):
        return DataLoader(Rows(self.train_rows, **self.settings), BATCH)

    def val_dataloader(self):
        return DataLoader(Rows(self.val_rows), 8)


class Reshuffling(Classifier):
    """Changes its stream at the start of each epoch, as users of Hugging Face's do."""

    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.scale = 1 + self.current_epoch


class Prebatched(Data):
    def train_dataloader(self):
        return DataLoader([self.train_rows[start : start + 20] for start in (0, 20, 40)], batch_size=None)


class SemiSupervised(Data):
    def __init__(self, mode=None):
        super().__init__()
        self.mode = mode

    def train_dataloader(self):
        loaders = {"labelled": DataLoader(table(20, 4), 8), "unlabelled": DataLoader(self.train_rows, BATCH)}
        return CombinedLoader(loaders, self.mode) if self.mode else loaders


class Consistent(Classifier):
    def training_step(self, batch, batch_idx):
        unlabelled = batch["unlabelled"][0]
        return super().training_step(batch["labelled"], batch_idx) + F.mse_loss(
            self(unlabelled), self(0.9 * unlabelled)
        )


class Replay(IterableDataset):
    def __init__(self, memory):
        self.memory = memory

    def __iter__(self):
        yield from list(self.memory)[-32:]


class Reinforcing(pl.LightningModule):
    """Plays one move in each step, and learns from a stream of its latest moves."""

    def __init__(self):
        super().__init__()
        self.net, self.state = mlp(2, 2), torch.ones(2, dtype=torch.float64)
        self.memory = deque(((self.state * move, move % 2, move / 32) for move in range(32)), maxlen=40)

    def training_step(self, batch, batch_idx):
        action = int(self.net(self.state).argmax())
        self.memory.append((self.state, action, float(self.state[action])))
        self.state = (3 * self.state + action).cos()
        states, actions, rewards = batch
        return F.mse_loss(self.net(states).gather(1, actions[:, None])[:, 0], rewards)

    def train_dataloader(self):
        return DataLoader(Replay(self.memory), BATCH)

    def configure_optimizers(self):
        return Adam(self.parameters(), lr=0.01)
