import pytest

from tests.support.oracle import history
from tests.support.runs import ddp
from tests.support.user_code import parts
from tests.support.user_code.parts import own


@pytest.mark.slow
def test_random_rows_do_not_depend_on_loader_workers_or_replicas(train):
    experiment = [own("data", parts.noisy), "model.dropout=0.3", "batch.size=8", "trainer.max_epochs=2"]
    plain = train(*experiment)
    for layout in (["trainer.loader_workers=2"], ["trainer.loader_workers=1", *ddp(3)]):
        run = train(*experiment, *layout)
        assert (run.fingerprint, run.metrics) == (plain.fingerprint, plain.metrics), layout


def test_random_rows_are_drawn_afresh_in_each_epoch(train):
    frozen = ["optimizer.lr=0", "batch.size=22", "batch.shuffle=false", "trainer.log_every_n_steps=1"]
    assert len(set(history(train(own("data", parts.noisy), *frozen, "trainer.max_epochs=3"), "train/loss"))) == 3
