import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runner.plugins.strategies.fsdp.sums import TreeSums


def pairwise(terms):
    """The tree, written as rounds of adding neighbours."""
    while len(terms) > 1:
        pairs = [[term for term in terms[at : at + 2] if term is not None] for at in range(0, len(terms), 2)]
        terms = [sum(pair[1:], pair[0]) if pair else None for pair in pairs]
    return terms[0]


@given(st.lists(st.booleans(), min_size=1, max_size=20), st.integers(1, 7), st.randoms(use_true_random=False))
def test_slices_that_arrive_in_any_order_or_never_give_the_trees_sum(present, replicas, random):
    generator, count = torch.Generator().manual_seed(0), len(present)
    terms = [torch.randn(50, generator=generator) if is_there else None for is_there in present]
    sums = TreeSums(count, pytest.fail)
    for first in range(0, count, replicas):
        arriving = [index for index in range(first, min(count, first + replicas)) if present[index]]
        for index in random.sample(arriving, len(arriving)):
            buffer = torch.stack([terms[index]] * 2)
            sums.add("weight", [(index, buffer[0])])
            buffer.fill_(torch.nan)
        sums.close(min(count, first + replicas))

    expected = pairwise(terms)
    assert sums.total() == {} if expected is None else torch.equal(sums.total()["weight"], expected)


def test_a_second_gradient_of_a_slice_is_added_and_named():
    named = []
    sums = TreeSums(2, named.append)
    for index in (0, 1, 0):
        sums.add("weight", [(index, torch.ones(1))])
    sums.close(2)
    assert (sums.total()["weight"].item(), named) == (3, ["weight"])
