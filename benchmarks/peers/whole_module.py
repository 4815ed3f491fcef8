"""The ResNet of the GPU benchmark as a user's LightningModule, whose step runs whole."""

from typing import Any

import pytorch_lightning as pl
from torch import Tensor

from benchmarks.peers.models import resnet
from benchmarks.peers.workloads import loss_of


class ResNet(pl.LightningModule):
    def __init__(self, **sizes: Any) -> None:
        super().__init__()
        self.model = resnet(**sizes)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        loss = loss_of(self(batch[0]), batch[1])
        self.log("loss", loss)
        return loss
