import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.config.build import build
from runner.contracts import Recipe
from tests.support.plugin_parts import choices, own

POLICIES = {name: node | {"orders": 3} if "orders" in node else node for name, node in choices("sharding").items()}
BUILT = {name: build("sharding", node) for name, node in POLICIES.items()}


@pytest.mark.parametrize("name", POLICIES)
@given(rows=st.integers(1, 60), size=st.integers(1, 20), slices=st.integers(1, 8), shuffle=st.booleans())
def test_each_epoch_reads_every_row_equally_often(name, rows, size, slices, shuffle):
    plan = BUILT[name].plan(range(rows), Recipe(size, min(size, slices), 1, 1), 0, shuffle)
    steps, times = plan.steps_per_epoch, POLICIES[name].get("orders", 1)
    for epoch in (1, 0):
        parts = [part for step in range(steps) for part in plan.slices(epoch * steps + step)]
        assert np.bincount(np.concatenate(parts)).tolist() == [times] * rows
        assert plan.smallest_slice == min(map(len, parts))
    assert plan.rows_per_epoch == rows * times


def test_off_gives_each_slice_its_own_order_of_all_rows():
    plan = BUILT["off"].plan(range(22), Recipe(12, 3, 1, 1), 0, True)
    batches = [plan.slices(step) for step in range(plan.steps_per_epoch - 1)]
    orders = [tuple(np.concatenate(parts)) for parts in zip(*batches, strict=True)]
    assert len(set(orders)) == 3
    assert [len(set(order)) for order in orders] == [20] * 3


def test_off_multiplies_an_epoch_and_says_so(train):
    run = train(*own("data", "blobs"), "sharding=off", "scaling.factor=3", "trainer.max_epochs=1")
    assert (run.summary["samples"], run.summary["steps"], run.metrics["test/samples"]) == (300, 5, 101)
    assert "each row 3 times" in run.output
