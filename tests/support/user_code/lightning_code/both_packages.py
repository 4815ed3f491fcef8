"""A project that is written for the package lightning."""

import importlib.metadata

import lightning as L
import torch
from lightning.pytorch.callbacks import Callback
from torch.utils.data import DataLoader, TensorDataset


class Line(L.LightningModule):
    def __init__(self, lr=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(3, 1)

    def training_step(self, batch):
        from lightning.pytorch.utilities.grads import grad_norm  # noqa: F401  (Projects also import this late.)

        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    test_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr)


class Points(L.LightningDataModule):
    def train_dataloader(self):
        points = torch.randn(32, 3, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
        return DataLoader(TensorDataset(points, points.sum(1, keepdim=True)), batch_size=16)

    test_dataloader = train_dataloader


class Halving(Callback):
    def on_train_epoch_end(self, trainer, module):
        assert isinstance(trainer, L.Trainer)
        assert L.__version__ == importlib.metadata.version("lightning")
        trainer.optimizers[0].param_groups[0]["lr"] /= 2


def for_the_task(configured_task):
    return torch.nn.Linear(3, configured_task.num_outputs)
