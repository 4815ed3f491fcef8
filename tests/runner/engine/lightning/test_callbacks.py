"""Each callback that Lightning ships works, or is refused before training. test_projects.py has those that train."""

import copy
import inspect
import pickle

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning import callbacks

from runner.engine.lightning.callbacks import refuse_unservable
from runner.errors import InputError
from tests.support.runs import ddp
from tests.support.user_code.lightning_code import projects

HERE = "tests.runner.engine.lightning.test_callbacks"
PROJECT = [
    "data._target_=tests.support.user_code.lightning_code.projects.Data",
    "batch.size=16",
    "batch.shuffle=false",
    "trainer.max_epochs=2",
]
CHANGE_THE_WEIGHTS = {
    *("BackboneFinetuning", "BaseFinetuning", "EarlyStopping", "EMAWeightAveraging", "GradientAccumulationScheduler"),
    *("ModelPruning", "StochasticWeightAveraging", "WeightAveraging"),
}
REFUSED = {
    *("BatchSizeFinder", "LearningRateFinder", "OnExceptionCheckpoint"),
    *("ProgressBar", "RichProgressBar", "TQDMProgressBar"),
}


class Writer(callbacks.BasePredictionWriter):
    pass


def observers():
    return [
        callbacks.Callback(),
        callbacks.Checkpoint(),
        callbacks.DeviceStatsMonitor(cpu_stats=True),
        callbacks.LambdaCallback(on_train_batch_end=lambda trainer, module, outputs, batch, index: batch[0].sum()),
        callbacks.LearningRateMonitor(),
        callbacks.ModelCheckpoint(monitor="val_loss", save_last=True),
        callbacks.ModelSummary(),
        callbacks.SpikeDetection(warmup=100),
        callbacks.ThroughputMonitor(batch_size_fn=lambda batch: len(batch[0])),
        callbacks.Timer("01:00:00:00"),
        Writer(),
    ]


class Observed(projects.Classifier):
    def configure_callbacks(self):
        return observers()

    def on_train_epoch_end(self):
        rows = self.trainer.train_dataloader.dataset.tensors[0].float()
        for twin in (copy.deepcopy(self), pickle.loads(pickle.dumps(self))):
            assert torch.equal(twin(rows), self(rows))
            assert twin.configure_optimizers().param_groups[0]["params"][0] is next(twin.parameters())
        self.log("copied", 2.0)


class Unmonitored(projects.Classifier):
    def validation_step(self, batch, batch_idx):
        self.log("valid_loss", self.training_step(batch, batch_idx))


class Accumulating(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        trainer.accumulate_grad_batches = 2


def test_every_callback_is_known():
    shipped = {name for name in callbacks.__all__ if inspect.isclass(getattr(callbacks, name))}
    watching = {kind.__name__ for one in observers() for kind in type(one).__mro__}

    # The last only draws ModelSummary's table with the package rich.
    assert shipped - watching - CHANGE_THE_WEIGHTS - REFUSED == {"RichModelSummary"}


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_one_that_cannot_be_served_is_refused_with_a_remedy(name):
    with pytest.raises(InputError, match=r"^callbacks\.ours .*\. .*\.$"):
        refuse_unservable({"callbacks.ours": object.__new__(getattr(callbacks, name))})


@pytest.mark.slow
def test_those_that_only_watch_change_no_bit_and_the_module_can_be_copied(train):
    plain = train("model._target_=tests.support.user_code.lightning_code.projects.Classifier", *PROJECT)
    watched = train(f"model._target_={HERE}.Observed", *PROJECT, *ddp(2))

    assert (watched.fingerprint, watched.summary["exact"]) == (plain.fingerprint, True), watched.output
    assert watched.records[-1]["copied"] == 2
    assert list(watched.folder.rglob("last.ckpt"))


@pytest.mark.slow
def test_ema_averages_a_plain_model(train):
    first, second, third = (train(f"trainer.max_steps={steps}").weights for steps in (1, 2, 3))
    averaged = train("trainer.max_steps=3", "callbacks=ema", "callbacks.ema.decay=0.2", *ddp(2)).weights

    # The warm-up's decays are 2/11 and then 3/12, which is more than was set. To float32's rounding.
    expected = {name: 0.2 * (2 * first[name] + 9 * second[name]) / 11 + 0.8 * third[name] for name in first}
    torch.testing.assert_close(averaged, expected)


@pytest.mark.slow
def test_ema_does_not_spoil_the_default_job(train):
    plain, averaged = (train(*more).metrics["test/accuracy"] for more in ([], ["callbacks=ema"]))

    assert averaged >= plain > 0.9


@pytest.mark.slow
def test_a_hook_that_changes_the_accumulation_is_refused(train):
    assert "GradientAccumulationScheduler" in train(f"+callbacks.ours._target_={HERE}.Accumulating", code=2).stderr


@pytest.mark.slow
def test_a_loss_under_another_name_is_offered_as_the_monitor(train):
    run = train(f"model._target_={HERE}.Unmonitored", *PROJECT)

    assert "val/loss" not in run.metrics
    assert "Did you mean valid_loss?" in run.stderr
    assert "the lowest val/loss" in run.stdout


@pytest.mark.slow
def test_a_time_limit_ends_the_run_which_is_then_not_exact(train):
    run = train("trainer.max_time='00:00:00:01'", "trainer.max_epochs=100000")

    assert run.summary["status"] == "finished"
    assert any("time limit" in reason for reason in run.summary["inexact_because"])


@pytest.mark.slow
def test_bf16_true_keeps_the_weights_in_bfloat16_with_one_fingerprint(train):
    one, three = (train("trainer.precision=bf16-true", "trainer.max_epochs=2", *layout) for layout in ([], ddp(3)))

    assert {value.dtype for value in one.weights.values()} == {torch.bfloat16}
    assert one.fingerprint == three.fingerprint
    assert one.metrics["test/accuracy"] > 0.5
