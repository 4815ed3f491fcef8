import lightning as L
import torch
from parts import DOUBLE, Classifier, keep, rows
from torch.utils.data import DataLoader, random_split

torch.manual_seed(10)
scores = []
for fold in range(3):
    train, val = (DataLoader(part, batch_size=16) for part in random_split(rows(), [64, 32]))
    trainer = L.Trainer(max_epochs=2, logger=False, enable_checkpointing=False, **DOUBLE)
    trainer.fit(model := Classifier(), train, val)
    scores += trainer.test(model, val, verbose=False)
    if trainer.is_global_zero:
        with open("folds.txt", "a") as file:
            print(fold, file=file)
keep(trainer, model, scores=scores)
