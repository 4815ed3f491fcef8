import math
from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from runner.contracts import Recipe
from runner.plan import MAX_LISTED_ROWS, EvaluationPlan, RowPlan
from runner.seeds import Purpose, derive
from runner.shares import busy_share, even_ranges


def recipe(size, slices):
    return Recipe(size, slices, lr=0.1, warmup_from=0.1)


@st.composite
def plans(draw):
    size = draw(st.integers(1, 70))
    cut = recipe(size, draw(st.integers(1, size)))
    rows, seed, orders = draw(st.integers(1, 200)), draw(st.integers(0, 2**32)), draw(st.integers(1, 4))
    return RowPlan(rows, cut, seed, draw(st.booleans()), orders)


def epoch(plan, number=0):
    return [plan.slices(number * plan.steps_per_epoch + step) for step in range(plan.steps_per_epoch)]


def order(plan, number=0):
    return [int(row) for step in epoch(plan, number) for rows in step for row in rows]


@given(plans(), st.integers(0, 3))
def test_no_row_is_padded_or_dropped(plan, number):
    assert Counter(order(plan, number)) == dict.fromkeys(range(plan.rows), plan.orders)


@given(plans())
def test_batches_are_cut_evenly_with_larger_slices_first(plan):
    steps = [[len(rows) for rows in step] for step in epoch(plan)]
    assert all(sum(sizes) == plan.recipe.size for sizes in steps[:-1])
    for sizes in steps:
        assert len(sizes) == max(1, plan.recipe.slices * sum(sizes) // plan.recipe.size)
        assert sizes == sorted(sizes, reverse=True)
        assert sizes[0] - sizes[-1] <= 1
    assert plan.smallest_slice == min(map(min, steps)) > 0


@given(plans(), st.integers(0, 40))
def test_a_step_depends_neither_on_earlier_ones_nor_on_the_slices(plan, number):
    fresh = RowPlan(plan.rows, recipe(plan.recipe.size, 1), plan.seed, plan.shuffle, plan.orders)
    for earlier in range(number):
        plan.slices(earlier)
    assert np.concatenate(plan.slices(number)).tolist() == fresh.slices(number)[0].tolist()


def test_each_seed_and_epoch_has_its_own_order():
    shuffled = [RowPlan(50, recipe(8, 4), seed, True) for seed in range(4)]
    assert len({tuple(order(plan, number)) for plan in shuffled for number in range(4)}) == 16
    assert order(RowPlan(50, recipe(8, 4), 3, False), 2) == list(range(50))


@given(st.integers(1, 100), st.integers(1, 100))
def test_replicas_hold_each_slice_once(slices, replicas):
    shares = even_ranges(slices, replicas)
    assert len(shares) == replicas
    assert [index for share in shares for index in share] == list(range(slices))
    assert max(map(len, shares)) == math.ceil(slices / replicas)
    assert busy_share(slices, replicas) == slices / (replicas * len(shares[0]))


@given(st.integers(1, 300), st.integers(1, 70), st.none() | st.integers(1, 5))
def test_evaluation_reads_each_row_once(rows, slice_rows, limit):
    plan = EvaluationPlan(rows, slice_rows, limit)
    read = [row for index in range(plan.count) for row in plan.rows(index)]
    assert read == list(range(rows))[: limit and limit * slice_rows]


def test_seeds_are_splitmix64_and_differ_between_places():
    assert derive(0) == 0xE220A8397B1DCDAF  # The reference generator's first output for the seed 0.
    places = [
        (seed, why, step, part) for seed in range(4) for why in Purpose for step in range(30) for part in range(8)
    ]
    assert len({derive(*place) for place in places}) == len(places)


def test_a_numpy_integer_names_the_same_place():
    assert derive(np.int64(1), Purpose.FETCH, np.int32(5)) == derive(1, Purpose.FETCH, 5)


def test_long_orders_hold_each_row_once_and_are_well_mixed():
    rows = MAX_LISTED_ROWS + 1001
    plan = RowPlan(rows, recipe(1000, 4), 0, True)
    first, second = order(plan, 0), order(plan, 1)
    assert sorted(first) == sorted(second) == order(RowPlan(rows, recipe(1000, 4), 0, False), 0) == list(range(rows))
    for one, other in ((first, range(rows)), (first, second), (first[1:], first[:-1])):
        # Five standard deviations of the correlation of two independent orders.
        assert abs(np.corrcoef(one, other)[0, 1]) < 5 / rows**0.5
    assert (np.bincount(order(RowPlan(rows, recipe(999, 3), 0, True, orders=3), 0)) == 3).all()
