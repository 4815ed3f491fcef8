"""A module that any further validation, or another length, would train differently."""

import pytorch_lightning as pl
import torch
from torch import nn


class Sensitive(pl.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.lr, self.validations = lr, 0
        self.net = nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(64, 10))

    def training_step(self, batch, _):
        inputs, targets = batch
        noisy = inputs + 0.01 * torch.randn_like(inputs)
        return nn.functional.cross_entropy(self.net(noisy), targets) * (1 + self.validations)

    def validation_step(self, batch, _):
        self.log("val/loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

    def on_validation_epoch_end(self):
        self.validations += 1
        torch.rand(1)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.lr)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Annealed(pl.LightningModule):
    """Its step is a sum over rows, so it runs in slices. Its hook changes an attribute and a buffer."""

    def __init__(self, lr):
        super().__init__()
        self.lr, self.temperature, self.net = lr, 1.0, nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
        self.register_buffer("scale", torch.ones(()))

    def training_step(self, batch, _):
        return nn.functional.cross_entropy(self.net(batch[0]) * self.scale / self.temperature, batch[1])

    validation_step = Sensitive.validation_step

    def on_validation_epoch_end(self):
        self.temperature *= 0.9
        self.scale *= 0.8

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class Jitters(pl.Callback):
    """Moves the weights by noise that grows with each validation, which draws a number too."""

    def __init__(self):
        self.draws = []

    def on_validation_end(self, *_):
        self.draws.append(torch.rand(()).item())

    def on_train_batch_end(self, _, module, *__):
        for weight in module.parameters():
            weight.data.add_(torch.randn_like(weight), alpha=1e-4 * (1 + len(self.draws)))
