"""Ways of using metrics whose values depend on the order of calls, or on when Lightning resets them."""

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
import torchmetrics as tm
from torch.utils.data import DataLoader
from torchmetrics.image.fid import FrechetInceptionDistance

from runner.migrations.metric_states import restore_merged
from tests.support.runs import ddp
from tests.support.stock import QUIET
from tests.support.user_code import parts
from tests.support.user_code.lightning_code.every_metric import Features
from tests.support.user_code.parts import own


def loaders():
    data = parts.points(spread=1.0)
    return {"train": DataLoader(data["train"], 16), "val": [DataLoader(data[name], 4) for name in ("val", "test")]}


class Logged(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.pearson, self.both = torch.nn.Linear(4, 1), tm.PearsonCorrCoef(), tm.R2Score()
        self.fid = FrechetInceptionDistance(Features(), reset_real_features=False)
        self.unregistered = {"mse": tm.MeanSquaredError()}

    def training_step(self, batch):
        output = self.net(batch[0])
        self.pearson(output[:, 0], batch[1][:, 0])
        self.log("pearson", self.pearson, on_step=True, on_epoch=True)
        return F.mse_loss(output, batch[1])

    def on_validation_start(self):
        images = torch.rand(9, 3, 2, 2, generator=torch.Generator().manual_seed(0))
        self.fid.update(images, real=self.current_epoch == 0)

    def validation_step(self, batch, batch_idx, dataloader_idx):
        output = self.net(batch[0])
        self.fid.update((batch[0] * output)[:, :3, None, None], real=False)
        self.both.update(output, batch[1])
        self.unregistered["mse"].update(output, batch[1])
        self.log_dict({"fid": self.fid, "both": self.both})

    def on_validation_epoch_end(self):
        self.log("never_reset", self.unregistered["mse"].compute())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


class ReadsTheValueSoFar(Logged):
    def validation_step(self, batch, batch_idx, dataloader_idx):
        super().validation_step(batch, batch_idx, dataloader_idx)
        self.log("so_far", 100 * self.both.compute(), batch_size=len(batch[0]))


@pytest.mark.slow
@pytest.mark.parametrize("slicing", ["networks", "step"])
@pytest.mark.parametrize("kind", [Logged, ReadsTheValueSoFar])
def test_logged_metrics_are_stocks(train, kind, slicing):
    settings = ["trainer.max_epochs=3", "trainer.precision=64", f"batch.slicing={slicing}"]
    run = train(own("model", kind), own("data", loaders), *settings, *ddp(3))
    torch.manual_seed(0)
    trainer = pl.Trainer(max_epochs=3, precision="64-true", num_sanity_val_steps=0, logger=False, **QUIET)
    trainer.fit(kind(), *loaders().values())

    expected = {name: float(value) for name, value in trainer.logged_metrics.items()}
    assert len(expected) >= 7
    # Lightning keeps what it logs in float32.
    assert {name: run.records[-1][name] for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", [tm.PearsonCorrCoef, tm.MeanSquaredError, tm.SpearmanCorrCoef])
def test_a_metric_goes_on_from_the_states_that_release_0_2_stored(kind):
    batches, held = torch.randn(3, 2, 5, generator=torch.Generator().manual_seed(0)), {}
    whole, restored = kind(), kind()
    for batch in batches[:2]:
        (alone := kind()).update(*batch)
        for name, state in alone.metric_state.items():
            held.setdefault(f".{name}", []).extend(state if isinstance(state, list) else [state])
    restore_merged({".metric": restored}, {"held": {".metric": held}})
    restored.update(*batches[2])
    whole.update(*batches.movedim(1, 0).flatten(1))

    torch.testing.assert_close(restored.compute(), whole.compute())
