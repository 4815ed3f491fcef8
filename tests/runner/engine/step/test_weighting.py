"""Small inputs on which averaging the replicas' own results gives a wrong answer."""

import math

import pytest
import torch

from tests.support.layouts import on_layouts
from tests.support.oracle import ROUNDING, assert_same_training, history, plain_loop
from tests.support.runs import shared_data
from tests.support.user_code import parts
from tests.support.user_code.parts import own

IN_ORDER = ["trainer.precision=64", "batch.shuffle=false", "trainer.log_every_n_steps=1", "batch.slicing=step"]
ZERO, ONE = [1, 0], [0, 1]


def near(value):
    return pytest.approx(value, abs=ROUNDING)


def costing(loss):
    """Logits whose cross-entropy for class 0 is `loss`."""
    return [0, math.log(math.expm1(loss))]


@pytest.fixture
def echo(train, layout):
    """Trains for one step on all of `rows`, which are logits and targets, and tests on them."""

    def echo(rows, *overrides, slices=2, eval_rows=3, test=None):
        data = own("data", parts.listed, train=rows, test=test or rows)
        batch = [f"batch.size={len(rows[0])}", f"batch.slices={slices}", f"batch.eval_rows={eval_rows}"]
        return train(own("model", parts.Echo), data, *batch, "trainer.max_steps=1", *IN_ORDER, *layout, *overrides)

    return echo


@on_layouts(2)
def test_five_rows_are_counted_once_in_metrics_and_logged_values(echo):
    rows = [[ZERO, ONE, ONE, ZERO, ZERO], [1, 1, 1, 0, 0]]
    run = echo(rows, "task.loss._target_=tests.support.user_code.parts.loss_with_a_constant")
    assert (run.metrics["test/accuracy"], run.metrics["test/samples"]) == (near(0.8), 5)
    assert history(run, "train/constant") == [run.metrics["test/constant"]] == [1.0]
    assert history(run, "train/ones") == [run.metrics["test/ones"]] == [near(0.6)]


@on_layouts(3)
def test_one_test_row_on_three_replicas(echo):
    run = echo([[ZERO, ONE, ONE], [0, 1, 1]], slices=3, test=[[ONE], [1]])
    assert (run.metrics["test/accuracy"], run.metrics["test/samples"]) == (1.0, 1)


@on_layouts(2)
def test_the_loss_is_weighted_by_rows(echo):
    one, five = costing(1), costing(5)
    run = echo([[one, one, one, five], [0, 0, 0, 0]], slices=3)  # Slices of 2, 1 and 1, of which replica 0 holds two.
    assert history(run, "train/loss") == [run.metrics["test/loss"]] == [near(2.0)]


@on_layouts(2)
def test_the_loss_is_weighted_by_counted_tokens(echo):
    run = echo([[[costing(1)] * 3, [costing(5)] * 3], [[0, 0, 0], [0, -100, -100]]], eval_rows=1)
    assert history(run, "train/loss") == [run.metrics["test/loss"]] == [near(2.0)]


@on_layouts(2)
def test_a_slice_of_ignored_targets_adds_nothing(train, layout):
    rows = [parts.points(4)["train"].tensors[0].tolist(), [-100, -100, 2, 1]]
    data = own("data", parts.listed, train=rows, test=rows)
    batch = ["batch.size=4", "batch.slices=2", "batch.eval_rows=2", "trainer.max_steps=2"]
    run = train(own("model", parts.Plain), data, *batch, *IN_ORDER, *layout)
    counted = parts.listed(train=[part[2:] for part in rows])["train"]
    model, losses = plain_loop(parts.Plain, lambda weights: torch.optim.SGD(weights, 0.1), counted, 2, 2)
    assert_same_training(run, model, losses)
    inputs, targets = counted.tensors
    assert run.metrics["test/loss"] == near(torch.nn.functional.cross_entropy(model(inputs), targets).item())


@on_layouts(2)
def test_a_batch_of_ignored_targets_skips_the_update(train, layout):
    data = own("data", parts.listed, train=[[[1, 2, 3, 4]] * 4, [2, 1, -100, -100]])
    experiment = [own("model", parts.Plain), data, "batch.size=2", "optimizer=adamw", *IN_ORDER, *layout]
    counted = parts.listed(train=[[[1, 2, 3, 4]] * 2, [2, 1]])["train"]
    model, _ = plain_loop(parts.Plain, torch.optim.AdamW, counted, 2, 2)
    run = train(*experiment, "trainer.max_steps=4")
    torch.testing.assert_close(dict(run.weights), dict(model.state_dict()), rtol=0, atol=ROUNDING)


@on_layouts(2)
@pytest.mark.parametrize("eval_rows", [4, 2], ids=["all-on-one", "one-class-on-each"])
def test_auroc_ranks_all_rows_together(echo, eval_rows):
    logits = [[math.log(1 - score), math.log(score)] for score in (0.2, 0.6, 0.5, 0.9)]
    assert echo([logits, [0, 0, 1, 1]], eval_rows=eval_rows).metrics["test/auroc"] == near(0.75)


@on_layouts(2)
def test_the_schedule_counts_updates(train, layout):
    schedule = ["scheduler=cosine", "scheduler.warmup_steps=4", "trainer.max_epochs=2"]
    run = train(own("data", parts.points, rows=64), "batch.size=8", *schedule, *IN_ORDER, *layout)
    decay = [0.05 * (1 + math.cos(math.pi * step / 12)) for step in range(12)]
    assert run.summary["steps"] == 16
    assert history(run, "lr") == near([0.025, 0.05, 0.075, 0.1, *decay])


@on_layouts(2)
def test_early_stopping_sees_the_score_of_all_rows(train, layout):
    rows = [[[ZERO] * 4] * 6 + [[ONE, ZERO, ZERO, ZERO], [ONE] * 4], [0] * 8]
    stop = parts.callbacks(EarlyStopping={"monitor": "val/accuracy", "mode": "max", "stopping_threshold": 0.8})
    data = own("data", parts.listed, train=rows, val=rows)
    batch = ["batch.size=8", "batch.eval_rows=4", "trainer.max_epochs=4"]
    run = train(own("model", parts.Scripted), data, stop, *batch, *IN_ORDER, *layout)
    assert history(run, "val/accuracy") == [0.75, 0.875]
    assert (run.summary["status"], run.summary["steps"]) == ("finished", 2)


@on_layouts(3)
def test_mnist_has_ten_thousand_test_rows(train, layout):
    run = train("data=mnist", f"data.root={shared_data('mnist')}", "model=linear", "trainer.max_steps=2", *layout)
    assert run.metrics["test/samples"] == 10_000
    per_class = [sum(row) for row in run.metrics["test/confusion_matrix"]]
    assert per_class == [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009]
