import lightning as L
from parts import Classifier, keep, loader

(trainer := L.Trainer(max_epochs=2, accelerator="cpu")).fit(model := Classifier(dropout=0.3), loader(shuffle=True))
keep(trainer, model)
