import lightning as L
from parts import DOUBLE, Classifier, keep, loader

L.seed_everything(6)
L.Trainer(max_epochs=2, logger=False, **DOUBLE).fit(Classifier(), loader())
trainer = L.Trainer(max_epochs=4, logger=False, **DOUBLE)
trainer.fit(model := Classifier(), loader(), ckpt_path="checkpoints/epoch=1-step=12.ckpt")
keep(trainer, model)
