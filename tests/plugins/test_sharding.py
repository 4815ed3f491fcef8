from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.config.build import build
from runner.contracts import Recipe
from runner.plan import FilePlan
from tests.support.user_code.plugin_parts import choices, pointing

POLICIES = {name: node | {"orders": 3} if "orders" in node else node for name, node in choices("sharding").items()}
BUILT = {name: build("sharding", node) for name, node in POLICIES.items()}


@pytest.mark.parametrize("name", sorted(POLICIES.keys() - {"file"}))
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
    run = train(*pointing("data", "blobs"), "sharding=off", "scaling.factor=3", "trainer.max_epochs=1")
    assert (run.summary["samples"], run.summary["steps"], run.metrics["test/samples"]) == (300, 5, 101)
    assert "each row 3 times" in run.output


def file_plan(files, block, recipe, shuffle=True, policy="file"):
    data = SimpleNamespace(file_rows=files, block_rows=block, read_in_streams=lambda count: None)
    return BUILT[policy].plan(data, recipe, 0, shuffle)


@given(
    files=st.lists(st.integers(0, 25), min_size=1, max_size=10).filter(any),
    block=st.integers(1, 9),
    size=st.integers(1, 20),
    slices=st.integers(1, 8),
    shuffle=st.booleans(),
)
def test_file_reads_each_row_once_and_each_file_in_one_stream(files, block, size, slices, shuffle):
    recipe = Recipe(size, min(size, slices), 1, 1)
    plan = file_plan(files, block, recipe, shuffle)
    places = [(file, row // block) for file, rows in enumerate(files) for row in range(rows)]
    steps, owners = plan.steps_per_epoch, {}
    for epoch in (1, 0):
        batches = [plan.slices(epoch * steps + step) for step in range(steps)]
        parts = [part for batch in batches for part in batch]
        assert sorted(np.concatenate(parts)) == list(range(sum(files)))
        assert all(0 < sum(map(len, batch)) <= size and len(batch) == recipe.slices for batch in batches)
        assert plan.smallest_slice == min(len(part) for part in parts if len(part))
        for stream, held in enumerate(zip(*batches, strict=True)):
            assert list(map(len, held)) == sorted(map(len, held), reverse=True)
            read = [places[row] for row in np.concatenate(held)]
            order = list(dict.fromkeys(file for file, _ in read))
            assert read == sorted(read, key=lambda place: (order.index(place[0]), place[1]))
            assert all(owners.setdefault(file, stream) == stream for file in order)
    fresh = file_plan(files, block, recipe, shuffle, "auto")
    assert [part.tolist() for part in fresh.slices(steps - 1)] == [part.tolist() for part in batches[-1]]


def test_file_shuffles_files_and_rows_anew_in_each_epoch():
    plan = file_plan([10] * 6, 10, Recipe(60, 1, 1, 1))
    first, second = (plan.slices(epoch)[0] for epoch in (0, 1))
    assert (first // 10).tolist() != (second // 10).tolist()
    assert first[first < 10].tolist() != second[second < 10].tolist()


def test_file_plans_a_late_step_of_a_trillion_rows():
    plan = file_plan([10**9] * 1000, 4096, Recipe(64, 8, 1, 1))
    assert len(set(np.concatenate(plan.slices(3 * plan.steps_per_epoch - 5)))) == 64


def test_file_is_refused_for_data_that_is_not_streamed(train):
    assert "Set sharding=auto" in train("sharding=file", code=2).output


@given(
    files=st.lists(st.integers(0, 40), min_size=1, max_size=6).filter(any),
    block=st.integers(1, 9),
    size=st.integers(1, 20),
    slices=st.integers(1, 8),
)
def test_cut_files_fill_every_batch_but_the_last(files, block, size, slices):
    plan = FilePlan(files, block, Recipe(size, min(size, slices), 1, 1), 0, True, cuts_files=True)
    batches = [np.concatenate(plan.slices(step)) for step in range(plan.steps_per_epoch)]
    assert sorted(np.concatenate(batches)) == list(range(sum(files)))
    assert {len(batch) for batch in batches[:-1]} <= {size}
