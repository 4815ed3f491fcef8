import lightning as L
from parts import DOUBLE, Classifier, Data, keep, metrics

L.seed_everything(13)
(trainer := L.Trainer(fast_dev_run=3, **DOUBLE)).fit(model := Classifier(), datamodule=Data())
keep(trainer, model, metrics=metrics(trainer))
