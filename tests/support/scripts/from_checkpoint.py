import lightning as L
import torch
from parts import DOUBLE, Classifier, keep, loader

L.seed_everything(6)
for epochs in (2, 2, 4):  # As a job that is submitted again. The second has nothing left to train.
    saves = L.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=4, save_top_k=-1, save_last=True)
    trainer = L.Trainer(max_epochs=epochs, logger=False, callbacks=saves, **DOUBLE)
    trainer.fit(model := Classifier(), loader(), ckpt_path="last")
within_an_epoch = torch.load("checkpoints/epoch=1-step=8.ckpt")["loops"]["fit_loop"]["epoch_loop.batch_progress"]
keep(trainer, model, progress=within_an_epoch)
