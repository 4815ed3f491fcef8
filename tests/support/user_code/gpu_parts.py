"""Code that works under stock Lightning on a GPU only because tensors are where it expects them."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy

from tests.support.user_code.parts import Plain


class Hooked(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.accuracy, self.best = Plain(), MulticlassAccuracy(3, average=None), MeanMetric()
        self.register_buffer("class_weights", torch.tensor([1.0, 2.0, 3.0]))

    def training_step(self, batch):
        logits = self.net(batch[0])
        self.accuracy.update(logits, batch[1])
        return {"loss": F.cross_entropy(logits, batch[1]), "predicted": logits.argmax(1)}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert outputs["loss"].device == self.device
        self.log("hits", (outputs["predicted"] == batch[1]).sum().double())
        weighted = self.accuracy.compute() * self.class_weights
        self.best.update(weighted)
        self.log_dict({"weighted": weighted.sum(), "mean": (self.best.compute() * self.class_weights).sum()})


class LogsGradients(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Plain()

    def training_step(self, batch):
        logits = self.net(batch[0])
        if logits.requires_grad:
            logits.register_hook(lambda gradient: self.logger.experiment.add_scalar("g", gradient.norm(), 0))
        return F.cross_entropy(logits, batch[1])


class WithTables(Plain):
    """8.4 MB of buffers. `writes` says how a step changes the first, from the step `first_step` on."""

    def __init__(self):
        super().__init__()
        for number in range(8):
            self.register_buffer(f"table_{number}", torch.rand(512, 512), persistent=False)

    def forward(self, inputs):
        return super().forward(inputs * self.table_0[0, :4] + self.table_7[1, :4])


class WritesATable(pl.LightningModule):
    def __init__(self, how, first_step):
        super().__init__()
        self.net, self.how, self.first_step = Plain(), how, first_step
        self.register_buffer("table", torch.rand(100, 100))

    def training_step(self, batch):
        inputs = batch[0] + self.table[7, 3:7]
        if self.global_step >= self.first_step:
            if self.how == "assign":
                self.table = self.table + inputs.mean()
            else:
                (self.table.data if self.how == "data" else self.table)[7, 3:7] += inputs.mean(0)
        return F.cross_entropy(self.net(inputs), batch[1])


class SharesAWeight(nn.Module):
    """One weight has three gradients to add, of which one comes through autocast. The step casts another itself."""

    def __init__(self):
        super().__init__()
        self.table, self.gain = nn.Embedding(3, 4), nn.Parameter(torch.rand(4))
        self.frozen = nn.Linear(4, 4).requires_grad_(False)

    def forward(self, inputs):
        with torch.autocast(inputs.device.type, enabled=False):
            gain = self.gain.to(torch.bfloat16).add_(1)
        states = self.table(inputs[:, :3].argmax(1)) * self.table(inputs[:, 1:].argmin(1)) + self.frozen(inputs)
        return F.linear(states * gain, self.table.weight)


class JoinsItsBiases(nn.Module):
    """Autograd cuts both gradients from one tensor, so the second starts in the middle of a vector."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.rand(4)), nn.Parameter(torch.rand(4096))
        self.odd, self.output = nn.Parameter(torch.rand(1)), nn.Linear(4101, 3)

    def forward(self, inputs):
        return self.output(torch.cat([self.odd, self.second, self.first]) * inputs[:, :1])


class AddsViews(nn.Module):
    """Autograd gives both parameters one gradient's memory."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Parameter(torch.rand(12)), nn.Parameter(torch.rand(12))

    def forward(self, inputs):
        return inputs @ (self.left.view(4, 3) + self.right.view(4, 3))
