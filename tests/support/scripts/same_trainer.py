import lightning as L
from parts import DOUBLE, Classifier, keep, loader

L.seed_everything(4)
model, trainer = Classifier(), L.Trainer(max_epochs=2, **DOUBLE)
trainer.fit(model, loader())
trainer.fit(model, loader())  # Nothing is left to do.
model.net[0].requires_grad_(False)
trainer.fit_loop.max_epochs += 2
trainer.fit(model, loader(48, 1))
keep(trainer, model)
