import shutil

import pytest
import torch
from pytorch_lightning import Callback

from tests.support.runs import ddp

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler"),
]

# The last batch is short, so that the replicas meet the slices' shapes in different orders.
STEPS = ["model.hidden=[16]", "batch.size=500", "batch.slices=3", "trainer.max_steps=3", "debug.eval_slices=1"]


def test_a_compiled_model_has_equal_bits_on_any_layout_and_trains_as_the_plain_one(train):
    one, two = (train(*STEPS, "trainer.compile=true", *layout) for layout in ([], ddp(2)))

    assert (one.fingerprint, one.summary["exact"]) == (two.fingerprint, True)
    # Fused kernels round differently in float32, and three steps do not grow that.
    torch.testing.assert_close(one.weights, train(*STEPS).weights, rtol=0, atol=1e-5)


class CompilesOneShape(Callback):
    """Lowers the compiler's limit, since reaching the real one takes minutes."""

    def on_fit_start(self, trainer, module):
        torch._dynamo.config.cache_size_limit = 1


def test_a_run_that_meets_more_shapes_than_are_compiled_is_not_exact(train):
    limit = f"+callbacks.limit._target_={__name__}.CompilesOneShape"

    summary = train(*STEPS, "trainer.compile=true", limit).summary

    assert not summary["exact"]
    assert ["trainer.compile" in reason for reason in summary["inexact_because"]] == [True]
