import sys

import lightning as L
from parts import DOUBLE, Classifier, Data, keep, loader

devices = int(sys.argv[1])
L.seed_everything(8)
model, settings = Classifier(), {"max_epochs": 2, "devices": devices, "strategy": "ddp" if devices > 1 else "auto"}
(first := L.Trainer(**settings, **DOUBLE)).fit(model, loader(size=32 // first.world_size))
(trainer := L.Trainer(**settings, **DOUBLE)).fit(model, Data(24))  # It divides its batch by the world's size.
keep(trainer, model)
