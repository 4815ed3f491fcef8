import pytorch_lightning as pl
import torch
from parts import keep, metrics, network, rows
from torch.utils.data import DataLoader

torch.set_default_dtype(torch.float64)


class Contrastive(pl.LightningModule):
    def setup(self, stage):
        self.net, self.rows = network(4), rows()

    def train_dataloader(self):
        return DataLoader(self.rows, batch_size=12)

    def training_step(self, batch):
        scores = self.net(batch[0]) @ self.net(batch[0].flip(1)).T
        return torch.nn.functional.cross_entropy(scores, torch.arange(len(scores)))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]


torch.manual_seed(3)
trainer = pl.Trainer(max_epochs=4, max_steps=19, accelerator="cpu", logger=False, gradient_clip_val=0.5)
trainer.fit(model := Contrastive())
keep(trainer, model, metrics=metrics(trainer), lr=trainer.optimizers[0].param_groups[0]["lr"])
