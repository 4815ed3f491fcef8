"""A module and a callback that call the logger in each way that users do."""

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.loggers import TensorBoardLogger, WandbLogger
from torch import nn
from torch.utils.data import DataLoader

PIXELS = np.arange(48, dtype=np.uint8).reshape(4, 4, 3) * 5


def rows():
    inputs = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
    return [(inputs[row], row % 3, row) for row in range(32)]


class Quiet(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def train_dataloader(self):
        return DataLoader(rows(), 16)

    val_dataloader = train_dataloader

    def forward(self, inputs):
        return self.layer(inputs)

    def training_step(self, batch, batch_idx):
        self.in_a_step("first_row", batch[2][0])
        return F.cross_entropy(self(F.dropout(batch[0], 0.1)), batch[1])

    def validation_step(self, batch, batch_idx):
        if batch_idx == 3:
            self.in_a_step("val_row", batch[2][0])
        return F.cross_entropy(self(batch[0]), batch[1])

    def on_train_epoch_end(self):
        self.in_a_hook()
        with torch.no_grad():  # Replicas would part if logging drew from the generator.
            self.layer.bias += torch.rand(3)

    def in_a_step(self, name, value):
        pass

    def in_a_hook(self):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class ForWandb(Quiet):
    def setup(self, stage):
        import wandb

        wandb.config.update({"note": "early"})
        wandb.watch(self, log="all", log_freq=2)

    def in_a_step(self, name, value):
        import wandb

        self.logger.experiment.log({name: value, f"{name}_image": wandb.Image(PIXELS)})
        self.logger.log_metrics({f"{name}_number": value})

    def in_a_hook(self):
        import wandb

        wandb.log({"histogram": wandb.Histogram([0, 0, 1], num_bins=2), "run": self.logger.experiment.id})
        self.logger.experiment.add_image("of_another_logger", PIXELS)
        self.logger.log_table("broken", columns=["one"], data=[[1, 2]])
        self.logger.experiment.define_metric("refused", summary="no such summary")

    def on_train_end(self):
        assert not isinstance(self.logger, TensorBoardLogger)
        if isinstance(self.logger, WandbLogger):
            self.logger.log_image("pictures", [PIXELS, PIXELS[::-1]], caption=["up", "down"], step=1)
        self.logger.log_text("words", columns=["word", "count"], data=[["a", torch.tensor(2)]])
        self.logger.log_metrics({"late": 7})
        self.logger.experiment.summary["best"] = np.float32(0.5)


class ManualQuiet(Quiet):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


class ManualForWandb(ManualQuiet, ForWandb):
    pass


class ForTensorBoard(Quiet):
    def in_a_step(self, name, value):
        self.logger.experiment.add_scalar(name, value, self.global_step)

    def in_a_hook(self):
        self.writer = self.logger.experiment
        self.writer.add_histogram("histogram", torch.tensor([0.0, 0.0, 1.0]), self.current_epoch)
        self.writer.add_scalars("pair", {"low": 1, "high": 2}, self.current_epoch)
        self.writer.log({"of_another_logger": 1})

    def on_train_end(self):
        if isinstance(self.logger, TensorBoardLogger):
            self.writer.add_image("picture", PIXELS, 9, dataformats="HWC")
        self.writer.add_graph(self, torch.ones(1, 4))
        self.logger.log_image("pictures", [PIXELS])
        self.logger.log_text("words", columns=["word"], data=[["a|b"]])


class Remarking(pl.Callback):
    def on_train_start(self, trainer, module):
        trainer.logger.experiment.add_text("remark", "hello")
