import shutil

import pytest
import torch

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
