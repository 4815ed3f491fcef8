"""Lightning projects as people write them."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC, MulticlassPrecision, MulticlassRecall


def collate(rows):
    return {"x": torch.stack([x for x, _ in rows]), "y": torch.tensor([y for _, y in rows])}


class Stream(IterableDataset):
    def __iter__(self):
        return iter(())


class Points(pl.LightningDataModule):
    def __init__(self, loader="plain"):
        super().__init__()
        self.loader = loader

    def setup(self, stage):
        x = torch.randn(70, 4, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
        self.rows = list(zip(x, x[:, :3].argmax(1).tolist(), strict=True))

    def train_dataloader(self):
        rows = self.rows[:37]
        if self.loader == "several":
            return [DataLoader(rows), DataLoader(rows)]
        if self.loader == "iterable":
            return DataLoader(Stream())
        sampler = WeightedRandomSampler([1] * 37, 37) if self.loader == "sampler" else None
        return DataLoader(rows, 16, sampler=sampler, collate_fn=collate, drop_last=self.loader == "drop_last")

    def val_dataloader(self):
        return DataLoader(self.rows[37:58], 16, collate_fn=collate)

    def test_dataloader(self):
        return DataLoader(self.rows[58:], 16, collate_fn=collate)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return {**batch, "x": batch["x"] * 2}


class Full(pl.LightningModule):
    """Uses most of what a module can: setup, epochs, schedules, metrics, lists of outputs and hooks."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.train_acc, self.auroc = MulticlassAccuracy(3, average="micro"), MulticlassAUROC(3)
        self.several = MetricCollection([MulticlassPrecision(3), MulticlassRecall(3)], prefix="val_")
        self.outputs = []

    def setup(self, stage):
        if stage == "fit":
            torch.manual_seed(0)
            self.layers = nn.Sequential(
                nn.Linear(4, 8), nn.Tanh(), nn.Dropout(self.hparams.dropout), nn.Linear(8, 3)
            ).double()

    def training_step(self, batch, batch_idx):
        logits = self.layers(batch["x"])
        loss = F.cross_entropy(logits, batch["y"]) * (1 + self.current_epoch + self.global_step / 10)
        self.train_acc(logits, batch["y"])
        self.log("train_acc", self.train_acc, on_step=True, on_epoch=True)
        self.log("mean_loss", loss, on_step=False, on_epoch=True, batch_size=len(logits))
        return {"loss": loss}

    def validation_step(self, batch):
        logits = self.layers(batch["x"])
        self.several.update(logits, batch["y"])
        self.auroc.update(logits.softmax(1), batch["y"])
        self.outputs.append(logits[:, 0])
        self.log("val_loss", F.cross_entropy(logits, batch["y"]), batch_size=len(logits))
        self.log("val_rows", float(len(logits)), reduce_fx="sum", batch_size=len(logits))
        self.log_dict(self.several, batch_size=len(logits))

    def on_validation_epoch_end(self):
        self.log_dict({"val_auroc": self.auroc.compute(), "val_median": torch.cat(self.outputs).median()})
        self.auroc.reset()
        self.outputs.clear()

    def test_step(self, batch, batch_idx):
        self.log("test_loss", F.cross_entropy(self.layers(batch["x"]), batch["y"]), batch_size=len(batch["y"]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Bare(pl.LightningModule):
    def __init__(self, trait=None):
        super().__init__()
        self.layer, self.trait, self.calls = nn.Linear(4, 3), trait, 0
        self.automatic_optimization = trait != "manual"

    def training_step(self, batch, batch_idx):
        if self.trait == "counts":
            self.calls += 1
        if self.trait == "gathers":
            self.all_gather(batch["y"])
        return F.cross_entropy(self.layer(batch["x"]), batch["y"])

    def configure_optimizers(self):
        return (
            [torch.optim.SGD([weight], 0.1) for weight in self.parameters()]
            if self.trait == "two"
            else torch.optim.SGD(self.parameters(), 0.1)
        )
