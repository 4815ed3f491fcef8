import pytorch_lightning as pl
import torch
from parts import DOUBLE, keep, network, rows
from torch.utils.data import DataLoader, IterableDataset


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield from (inputs for inputs, _ in rows(50))


class Autoencoder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network(6)

    def training_step(self, batch, index):
        return (self.net(batch) - batch).square().sum()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


pl.seed_everything(12)
(trainer := pl.Trainer(max_steps=15, **DOUBLE)).fit(model := Autoencoder(), DataLoader(Endless(), batch_size=8))
keep(trainer, model)
