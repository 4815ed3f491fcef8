"""In float64, slices and replicas train as a plain loop on whole batches does."""

from functools import partial

import pytest
import torch

from tests.support.oracle import assert_same_training, plain_loop
from tests.support.runs import ddp
from tests.support.user_code import gpu_parts, parts
from tests.support.user_code.parts import own

# 37 rows end each epoch with 5, in too few slices for 3 replicas.
EXPERIMENT = ["trainer.precision=64", "batch.shuffle=false", "batch.size=16", "trainer.log_every_n_steps=1"]
LAYOUTS = pytest.mark.parametrize(
    "layout",
    [
        pytest.param([], id="single"),
        pytest.param(ddp(3), id="exact"),
        pytest.param([*ddp(3), "parity=fast"], id="fast"),
        pytest.param([*ddp(2), "parity=fast", "batch.slices=5"], id="fast-accumulating", marks=pytest.mark.slow),
        pytest.param([*ddp(3), "parity=fast", "batch.slices=2"], id="fast-idle-replica", marks=pytest.mark.slow),
    ],
)


@LAYOUTS
def test_momentum_and_weight_decay(train, layout):
    settings = ["optimizer.momentum=0.9", "optimizer.weight_decay=0.01", "trainer.max_steps=9"]
    run = train(own("model", parts.Plain), own("data", parts.points), *EXPERIMENT, *settings, *layout)
    optimizer = partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01)
    assert_same_training(run, *plain_loop(parts.Plain, optimizer, parts.points()["train"], 16, 9))


@LAYOUTS
def test_two_parameters_that_autograd_gives_one_gradient(train, layout):
    run = train(
        own("model", gpu_parts.AddsViews), own("data", parts.points), *EXPERIMENT, "trainer.max_steps=3", *layout
    )
    optimizer = partial(torch.optim.SGD, lr=0.1)
    assert_same_training(run, *plain_loop(gpu_parts.AddsViews, optimizer, parts.points()["train"], 16, 3))


@LAYOUTS
def test_awkward_parameters_with_clipping_and_class_weights(train, layout):
    settings = ["optimizer=adamw", "optimizer.lr=0.01", "optimizer.weight_decay=0.1", "trainer.max_steps=9"]
    settings += ["trainer.gradient_clip_val=0.3", "task.class_weights=[0.2,1,3]", "batch.slicing=step"]
    run = train(own("model", parts.Awkward), own("data", parts.points), *EXPERIMENT, *settings, *layout)
    optimizer = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1)
    dense = partial(parts.Awkward, sparse=False)  # torch's AdamW takes no sparse gradient.
    expected = plain_loop(dense, optimizer, parts.points()["train"], 16, 9, clip=0.3, class_weights=[0.2, 1, 3])
    assert_same_training(run, *expected)
