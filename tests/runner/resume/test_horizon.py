"""A run that planned for its length is not made longer, since no unbroken run would have its weights."""

import pytest

from tests.support.resume_parts import contents
from tests.support.stock import Project

SWA = {"_target_": "StochasticWeightAveraging", "swa_lrs": 0.05, "swa_epoch_start": 2, "annealing_epochs": 3}
ANNEALED = """
import pytorch_lightning as pl
import torch

class Annealed(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 10)

    def training_step(self, batch, _):
        return torch.nn.functional.cross_entropy(self.layer(batch[0].flatten(1)), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]

class Ramped(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, _):
        return self.weight**2 * (1 + self.current_epoch) / self.trainer.max_epochs

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
"""


@pytest.mark.parametrize(
    ("experiment", "named"),
    [
        (["scheduler=cosine", "trainer.max_epochs=2", "batch.size=512"], "scheduler.total_steps="),
        (Project("Normalised", callback=SWA, trainer={"max_epochs": 3}).overrides, "StochasticWeightAveraging"),
        (["model._target_=annealed.Annealed", "trainer.max_epochs=1", "batch.size=512"], "trainer.max_epochs"),
        (["model._target_=annealed.Ramped", "trainer.max_epochs=1", "batch.size=512"], "training_step"),
    ],
    ids=["cosine", "SWA", "a module's own schedule", "a step that follows the length"],
)
def test_it_is_refused_and_left_as_it_is(train, command, tmp_path, experiment, named):
    (tmp_path / "annealed.py").write_text(ANNEALED)
    run = train(*experiment)
    before = contents(run.folder)

    refusal = command(f"resume={run.folder}", "trainer.max_epochs=5", code=2).stderr

    assert named in refusal and f"rerun {run.folder.name}" in refusal and "init_from=" in refusal
    assert contents(run.folder) == before
