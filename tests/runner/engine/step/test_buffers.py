import re

import pytest
import torch

from runner.engine.step.buffers import Buffers
from tests.support.oracle import ROUNDING, batches
from tests.support.runs import ddp
from tests.support.user_code import parts
from tests.support.user_code.parts import own

BATCH_NORM = ["model.batch_norm=true", "trainer.max_steps=1"]


def buffered(rows=50):
    return [own("model", parts.Buffered), own("data", parts.points, rows=rows), "batch.shuffle=false"]


def test_buffers_become_the_row_weighted_mean_of_the_slices(train):
    sliced = ["batch.size=25", "batch.slices=3", "batch.slicing=step"]
    run = train(*buffered(), *sliced, "trainer.max_steps=4", "trainer.precision=64", *ddp(2))
    mean, variance, peak = torch.zeros(4), torch.ones(4), 0
    for inputs, _ in batches(parts.points(50)["train"], 25, 4):
        slices = inputs.double().split([9, 8, 8])
        mean = 0.9 * mean.double() + 0.1 * inputs.double().mean(0)
        variance = 0.9 * variance.double() + 0.1 * sum(len(rows) * rows.var(0) for rows in slices) / 25
        peak = sum(len(rows) * (rows.max().item() if rows.max() > 2 else peak) for rows in slices) / 25
    weights = run.weights
    torch.testing.assert_close(weights["norm.running_mean"], mean, rtol=0, atol=ROUNDING)
    torch.testing.assert_close(weights["norm.running_var"], variance, rtol=0, atol=ROUNDING)
    assert 0 < peak == pytest.approx(weights["peak"].item(), abs=ROUNDING)
    assert torch.equal(weights["constant"], parts.Buffered().constant)
    assert weights["norm.num_batches_tracked"] == 4
    assert weights["first_class"] == inputs[0, :3].argmax()


def test_a_buffer_that_holds_nan_counts_as_changed_only_when_it_is():
    module = torch.nn.Module()
    module.register_buffer("table", torch.tensor([float("nan"), 1.0]))
    buffers = Buffers(module)
    buffers.begin_step()

    def changed():
        return buffers.changed_by(buffers.take())

    assert changed() == {}
    module.table[1] = 2
    assert changed()["table"][1] == 2
    assert module.table[1] == 1


@pytest.mark.slow
def test_buffers_keep_parity_on_more_than_eight_replicas(train):
    experiment = [*buffered(100), "batch.size=44", "batch.slices=11", "trainer.max_steps=4"]
    assert train(*experiment, *ddp(9)).fingerprint == train(*experiment).fingerprint


def test_small_slices_get_one_warning(train):
    assert train(*BATCH_NORM, "batch.size=16", "batch.slices=8", *ddp(2)).output.count("a slice has only 2 rows") == 1


@pytest.mark.parametrize(
    ("rows", "size", "slices", "key"),
    [
        (40, 8, 8, "batch.slices"),
        (61, 2, 1, "batch.size"),
        pytest.param(33, 32, 4, "batch.size", marks=pytest.mark.slow),
    ],
)
def test_a_slice_of_one_row_is_refused_with_a_value_that_works(train, rows, size, slices, key):
    experiment = [*BATCH_NORM, own("data", parts.points, rows=rows)]
    batch = {"batch.size": size, "batch.slices": slices}
    refused = train(*experiment, *(f"{name}={value}" for name, value in batch.items()), code=2)
    assert "BatchNorm cannot normalise" in refused.output
    assert not refused.records
    batch[key] = re.search(rf"{key}, (?:to|such as) (\d+)", refused.output)[1]
    assert train(*experiment, *(f"{name}={value}" for name, value in batch.items())).summary["steps"] == 1


def test_a_training_set_of_one_row_is_refused(train):
    assert "only 1 row" in train(*BATCH_NORM, own("data", parts.points, rows=1), code=2).output


def test_one_image_is_enough_to_normalise(train):
    run = train("model=cnn", "batch.size=8", "trainer.max_steps=1", "debug.eval_slices=1")
    assert run.weights["blocks.1.num_batches_tracked"] == 1


def test_evaluation_leaves_buffers_alone(train):
    experiment = [own("model", parts.Observing), own("data", parts.points), "batch.eval_rows=3", "trainer.max_epochs=2"]
    one, two = train(*experiment), train(*experiment, *ddp(2))
    assert (one.fingerprint, one.metrics) == (two.fingerprint, two.metrics)
