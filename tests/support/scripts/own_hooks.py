import lightning as L
import torch
from lightning.pytorch.utilities import rank_zero_only
from parts import DOUBLE, Classifier, keep, loader, metrics
from torchmetrics import Accuracy


class Watched(Classifier):
    def __init__(self):
        super().__init__()
        self.accuracy, self.seen = Accuracy("multiclass", num_classes=3), []

    def training_step(self, batch, index):
        loss = super().training_step([batch[0] + torch.randn_like(batch[0]), batch[1]], index)
        self.log("train/loss", loss, on_step=False, on_epoch=True, prog_bar=True, logger=False)
        self.log("epoch", 10.0 * self.current_epoch)
        return loss

    def on_validation_end(self):
        self.seen.append(self.trainer.num_val_batches)

    def validation_step(self, batch, index):
        self.accuracy(self([batch[0] + torch.randn_like(batch[0])]), batch[1])  # It shifts the noise of training.
        self.log("accuracy", self.accuracy)

    def on_train_epoch_end(self):
        self.seen.append(self.current_epoch)
        self.log("norm", self.net[0].weight.norm())


class Decay(L.Callback):
    def on_train_epoch_start(self, *_):
        trainer.optimizers[0].param_groups[0]["lr"] = 0.1 / (1 + trainer.current_epoch)  # The script's own variable.


@rank_zero_only
def once():
    with open("once.txt", "a") as file:
        file.write("once\n")


L.seed_everything(11)
once()
model = Watched()
model.net.register_forward_hook(lambda layer, inputs, output: 2 * output)
trainer = L.Trainer(max_epochs=4, check_val_every_n_epoch=2, callbacks=Decay(), **DOUBLE)
trainer.fit(model, loader(num_workers=1, persistent_workers=True, multiprocessing_context="fork"), loader(40, 1))
found = metrics(trainer)
model.seen += [sorted(trainer.progress_bar_metrics), sorted(trainer.logged_metrics)]
outputs = model([torch.ones(1, 6).double()]).detach()
keep(trainer, model, metrics=found, seen=model.seen, outputs=outputs, again=trainer.validate(model, loader(40, 2)))
