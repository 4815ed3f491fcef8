from pathlib import Path

import lightning.pytorch as pl
import torch
from parts import DOUBLE, Classifier, Data, keep, loader

pl.seed_everything(1)
best = pl.callbacks.ModelCheckpoint("saved", monitor="val_loss", save_top_k=2, save_last=True)
stop = pl.callbacks.EarlyStopping("val_loss", min_delta=0.05, patience=2)
trainer = pl.Trainer(max_epochs=30, val_check_interval=0.5, callbacks=[best, stop], **DOUBLE)
model, data = Classifier(0.2), Data()
trainer.fit(model, data)
scores = trainer.test(ckpt_path="best", datamodule=data) + trainer.validate(model, data)
predictions = torch.cat(trainer.predict(model, loader(8, 3)))
again = Classifier.load_from_checkpoint(best.best_model_path)
name = Path(best.best_model_path).name
keep(trainer, again, scores=scores, predictions=predictions, best=name, calls=data.calls)
