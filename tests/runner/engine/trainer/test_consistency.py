import pytest
import pytorch_lightning as pl

from tests.support.runs import ddp
from tests.support.user_code.faulty import diagnosis_parts
from tests.support.user_code.faulty.diagnosis_parts import SMALL, Line, part, rows
from tests.support.user_code.faulty.faults import faulty


class FreezesOnTheLeader(pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        if trainer.is_global_zero:
            module.model.bias.requires_grad_(False)


class Drifts(pl.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_rank == 1 and trainer.global_step == self.step:
            module.model.layers[1].weight.data[0, 0] += 1


def drifting(step):
    return [*faulty(), f"callbacks.drifts._target_={__name__}.Drifts", f"callbacks.drifts.step={step}"]


@pytest.mark.parametrize("parity", ["exact", "fast"])
def test_a_parameter_that_is_frozen_on_one_replica_is_named(train, parity):
    freezes = "callbacks.freezes._target_=tests.runner.engine.trainer.test_consistency.FreezesOnTheLeader"
    result = train(*ddp(2), *SMALL, *part("data", rows), *part("model", Line), freezes, f"parity={parity}", code=1)
    assert "At step 2, bias is frozen on replica 0 and not on replica 1." in result.stderr


def test_the_replica_in_the_minority_is_named_at_the_start(train):
    result = train(*ddp(3), *part("data", rows), *part("model", Line, odd_rank=0), code=1)
    assert "replica 0 differ from those of replica 1 at the start, first in the tensor bias." in result.stderr
    assert not list(result.folder.rglob("*.ckpt"))


def test_a_drift_is_found_at_the_next_interval(train):
    steps = ["trainer.max_steps=150", "trainer.checkpoint_every_n_steps=1000"]
    result = train(*ddp(2), *SMALL, *steps, *part("data", rows), *drifting(90), code=1)
    assert "replica 1 differ from those of replica 0 after step 100" in result.stderr
    assert "first in the tensor layers.1.weight." in result.stderr


def test_a_drift_is_found_before_a_checkpoint_can_hold_it(train):
    steps = ["trainer.max_steps=8", "trainer.checkpoint_every_n_steps=2"]
    result = train(*ddp(2), *SMALL, *steps, *part("data", rows), *drifting(3), code=1)
    assert "after step 4, first in the tensor layers.1.weight." in result.stderr
    assert len(list(result.folder.rglob("*.ckpt"))) == 1


def test_a_change_after_the_last_step_is_found_at_the_end(train):
    nudge = f"callbacks.nudge._target_={diagnosis_parts.__name__}.Nudge"
    result = train(*ddp(2), *SMALL, "trainer.max_steps=3", *part("data", rows), *part("model", Line), nudge, code=1)
    assert "replica 1 differ from those of replica 0 after step 3, first in the tensor bias." in result.stderr
    assert not (result.folder / "weights.pt").exists()


def test_a_replica_with_one_other_value_in_its_data_does_not_train(train):
    result = train(*ddp(2), *SMALL, *part("data", rows, odd_rank=1), *part("model", Line), code=1)
    assert "has different data from replica 0" in result.stderr
    assert "its train split has 32 rows with hash" in result.stderr
    assert not result.records
