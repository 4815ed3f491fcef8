"""An ordinary Lightning project. Nothing in it knows of Lockstep, and `python project.py` still trains it."""

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy


class Digits(pl.LightningDataModule):
    def __init__(self, batch_size: int = 32) -> None:
        super().__init__()
        self.batch_size = batch_size

    def setup(self, stage: str) -> None:
        images, labels = load_digits(return_X_y=True)
        pixels = torch.tensor(images / 16, dtype=torch.float32)
        self.rows = [{"pixels": row, "label": int(label)} for row, label in zip(pixels, labels, strict=True)]

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.rows[:1400], self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.rows[1400:], self.batch_size)


class Classifier(pl.LightningModule):
    def __init__(self, width: int = 64, lr: float = 0.01) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 10))
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def training_step(self, batch: dict, batch_idx: int) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self.layers(batch["pixels"]), batch["label"])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: dict, batch_idx: int) -> None:
        logits = self.layers(batch["pixels"])
        self.accuracy.update(logits, batch["label"])
        self.log_dict({"val_loss": nn.functional.cross_entropy(logits, batch["label"]), "val_acc": self.accuracy})

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


if __name__ == "__main__":
    pl.Trainer(max_epochs=3).fit(Classifier(), Digits())
