"""Lightning projects as people write them."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MaxMetric, MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC, MulticlassPrecision, MulticlassRecall


def collate(rows):
    return {"x": torch.stack([x for x, _ in rows]), "y": torch.tensor([y for _, y in rows])}


class Points(pl.LightningDataModule):
    def __init__(self, loader="plain"):
        super().__init__()
        self.loader = loader

    def setup(self, stage):
        x = torch.randn(70, 4, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
        self.rows = list(zip(x, x[:, :3].argmax(1).tolist(), strict=True))

    def train_dataloader(self):
        rows = self.rows[:37]
        return DataLoader(rows, 16, collate_fn=collate, drop_last=self.loader == "drop_last")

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
        assert len(self.trainer.datamodule.rows) == 70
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
        self._tally = {"rows": 1}

    def training_step(self, batch, batch_idx):
        if self.trait == "counts":
            self.calls += 1
            self._tally["rows"] += len(batch["y"])
        return F.cross_entropy(self.layer(batch["x"]), batch["y"]) * (1 + self.calls / self._tally["rows"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Habits(pl.LightningModule):
    """Has its own loader, and does in hooks what a worker and a resumed run must follow."""

    def __init__(self, beta=1.0):
        super().__init__()
        self.save_hyperparameters()
        self.layer, self.best = nn.Linear(4, 3), MaxMetric()

    def train_dataloader(self):
        return DataLoader([(torch.ones(4), row % 3) for row in range(32)], 16)

    val_dataloader = train_dataloader

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * 2, batch[1]

    def on_train_epoch_start(self):
        self.hparams.beta, self.weights = 1.0 + self.current_epoch, torch.arange(1.0, 4.0) + self.current_epoch

    def training_step(self, batch, batch_idx):
        self.log("input", batch[0].mean())
        return (
            self.hparams.beta
            * (F.cross_entropy(self.layer(batch[0]), batch[1], reduction="none") * self.weights[batch[1]]).mean()
        )

    def on_validation_epoch_start(self):
        self._seen = []

    def validation_step(self, batch, batch_idx):
        self._seen.append((batch[1].numpy(), "rows"))
        self.log("val_loss", F.cross_entropy(self.layer(batch[0]), batch[1]), on_step=True, on_epoch=True)

    def on_validation_batch_end(self, *_):
        self.log("constant", 1.0)

    def on_validation_epoch_end(self):
        rows = len(self.all_gather(torch.cat([targets for targets, _ in self._seen])))
        self.best.update(10.0 - self.global_step)
        self.log_dict({"rows": float(rows), "best": self.best.compute()}, reduce_fx="sum", sync_dist=True)
        self.logger.experiment.add_image("weights", self.layer.weight)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
