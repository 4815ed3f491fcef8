"""A user's script for three devices. It notes when its first step has ended, in the file that its argument names."""

import sys
import time
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(784, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))

    def training_step(self, batch: Any) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def on_train_batch_end(self, *_: Any) -> None:
        if self.trainer.is_global_zero and self.global_step == 1:
            Path(sys.argv[1]).write_text(str(time.time()))

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    rows = TensorDataset(torch.rand(960, 784), torch.randint(10, (960,)))
    pl.Trainer(accelerator="cpu", strategy="ddp", devices=3, max_steps=2).fit(Classifier(), DataLoader(rows, 32))
