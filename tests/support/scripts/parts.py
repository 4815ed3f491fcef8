"""What the scripts beside this file share. Each is a user's whole program, and leaves what it found in result.pt."""

import os
import signal
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

DOUBLE = {"precision": "64-true", "accelerator": "cpu", "log_every_n_steps": 2}


def rows(count=96, seed=0):
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, :3] + inputs[:, 3:]).argmax(1))


def loader(count=96, seed=0, size=16, **more):
    return DataLoader(rows(count, seed), batch_size=size, **more)


def network(outputs=3, dropout=0.0):
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Dropout(dropout), nn.Linear(12, outputs))


def keep(trainer, module, **more):
    if trainer.is_global_zero:
        found = {"weights": module.state_dict(), "step": trainer.global_step, "epoch": trainer.current_epoch}
        assert not Path("result.pt").exists()
        torch.save(found | more, "result.pt")


def metrics(trainer):
    return {name: float(value) for name, value in trainer.callback_metrics.items()}


class Classifier(L.LightningModule):
    def __init__(self, lr: float = 0.05, dropout: float = 0.0):
        super().__init__()
        self.save_hyperparameters()
        self.net = network(dropout=dropout)

    @property
    def example_input_array(self):
        return ([torch.ones(2, 6, dtype=self.dtype)],)

    def forward(self, batch):
        return self.net(batch[0])

    def training_step(self, batch, index):
        loss = F.cross_entropy(self(batch), batch[1])
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", F.cross_entropy(self(batch), batch[1]))

    def test_step(self, batch, index):
        self.log("test_loss", F.cross_entropy(self(batch), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


class Summed(Classifier):
    def training_step(self, batch, index):
        return {"loss": super().training_step(batch, index), "loss_weight": len(batch[1])}


class Data(L.LightningDataModule):
    def __init__(self, size: int = 16):
        super().__init__()
        self.size, self.calls = size, []

    def setup(self, stage):
        self.calls.append(f"setup {stage.value if hasattr(stage, 'value') else stage}")

    def teardown(self, stage):
        self.calls.append(f"teardown {stage.value if hasattr(stage, 'value') else stage}")

    def train_dataloader(self):
        return loader(size=self.size // self.trainer.world_size)

    def val_dataloader(self):
        return loader(40, 1)

    def test_dataloader(self):
        return loader(24, 2)


class Killer(L.Callback):
    """Kills replica 1 once, if the folder above has the file `kill`."""

    def on_train_batch_start(self, trainer, module, batch, index):
        is_due = Path("../kill").exists() and (trainer.global_rank, trainer.global_step) == (1, 9)
        if is_due and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
