import gc
import weakref
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner import tree


def pair(left, right):
    """Neither associative nor commutative, so equal results mean an equal order of additions."""
    return left, right


def pair_neighbours(count):
    level = list(range(count))
    while len(level) > 1:
        level = [tuple(level[at : at + 2]) if at + 1 < len(level) else level[at] for at in range(0, len(level), 2)]
    return level[0]


@given(st.integers(1, 200), st.data())
def test_any_deal_of_slices_gives_the_same_order_of_additions(count, data):
    edges = [0, *sorted(data.draw(st.lists(st.integers(0, count), max_size=20))), count]
    spans = [span for held in pairwise(edges) for span in tree.subtrees(range(*held), count)]
    assert [index for span in spans for index in range(*span)] == list(range(count))
    assert tree.finish({span: tree.fold(span, int, pair) for span in spans}, count, pair) == pair_neighbours(count)


@given(st.integers(1, 5000), st.data())
def test_a_replica_holds_few_partial_sums(count, data):
    start = data.draw(st.integers(0, count - 1))
    held = range(start, data.draw(st.integers(start + 1, count)))
    assert 1 <= len(tree.subtrees(held, count)) <= 2 * len(held).bit_length()


def test_a_missing_slice_is_named():
    with pytest.raises(KeyError, match="slice 2"):
        tree.finish({(0, 2): 1, (3, 4): 1}, 4, pair)


def test_finishing_leaves_no_cycle_that_keeps_the_parts_alive():
    class Part:
        pass

    parts = {(index, index + 1): Part() for index in range(4)}
    alive = weakref.WeakSet(parts.values())
    gc.disable()
    try:
        total = tree.finish(parts, 4, lambda left, right: left)
        del parts
        assert list(alive) == [total]
    finally:
        gc.enable()
