from lightning.pytorch.cli import LightningCLI

from tests.support.scripts.parts import Classifier, Data, keep

if __name__ == "__main__":
    cli = LightningCLI(Classifier, Data)
    keep(cli.trainer, cli.model, optimizer=type(cli.trainer.optimizers[0]).__name__)
