import lightning as L
from parts import DOUBLE, Classifier, keep, loader


class Captioned(Classifier):
    def validation_step(self, batch, index):
        super().validation_step(batch, index)
        if not self.trainer.sanity_checking:
            self.logger.log_text(f"batch_{index}", ["label"], [[int(batch[1][0])]])


L.seed_everything(14)
logger = L.pytorch.loggers.WandbLogger(project="own", offline=True)
(trainer := L.Trainer(max_epochs=1, logger=logger, **DOUBLE)).fit(model := Captioned(), loader(), loader(40, 1))
keep(trainer, model)
