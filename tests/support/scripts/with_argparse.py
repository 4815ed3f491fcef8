import argparse

import lightning as L
from parts import DOUBLE, Classifier, Summed, keep, loader, metrics

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--lr", type=float, default=0.05)
parser.add_argument("--summed", action="store_true")

if __name__ == "__main__":
    options = parser.parse_args()
    L.seed_everything(7)
    model = (Summed if options.summed else Classifier)(options.lr)
    trainer = L.Trainer(max_epochs=options.epochs, logger=L.pytorch.loggers.CSVLogger("logs"), **DOUBLE)
    trainer.fit(model, loader(), loader(40, 1))
    trainer.save_checkpoint("final.ckpt")
    outputs = model(loader().dataset[:2][:1][0].double()[None])
    keep(trainer, model, metrics=metrics(trainer), outputs=outputs.detach(), attributes=sorted(vars(model)))
