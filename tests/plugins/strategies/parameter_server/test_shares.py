from itertools import pairwise, product

from hypothesis import given
from hypothesis import strategies as st

from plugins.strategies.parameter_server.shares import SIMILAR_SPEED, by_size, by_speed, runs
from runner.shares import even_ranges

paces = st.lists(st.floats(1e-6, 1e3), min_size=1, max_size=4)


@given(st.integers(0, 64), paces)
def test_every_slice_has_one_worker(count, seconds):
    shares = by_speed(count, seconds)
    assert len(shares) == len(seconds)
    assert [index for share in shares for index in share] == list(range(count))


@given(st.integers(1, 6), paces)
def test_no_other_division_ends_much_sooner(count, seconds):
    def duration(sizes):
        return max(size * pace for size, pace in zip(sizes, seconds, strict=True))

    best = min(duration(sizes) for sizes in product(range(count + 1), repeat=len(seconds)) if sum(sizes) == count)
    # Workers within SIMILAR_SPEED count as equal, and the quotients of paces are rounded.
    assert duration(map(len, by_speed(count, seconds))) <= SIMILAR_SPEED * best * (1 + 1e-12)


@given(st.integers(1, 64), st.lists(st.floats(1, SIMILAR_SPEED), min_size=1, max_size=8))
def test_similar_workers_get_the_slices_that_their_loaders_prefetch(count, seconds):
    assert by_speed(count, seconds) == list(even_ranges(count, len(seconds)))


def test_a_slow_worker_gets_a_slice_only_if_nobody_would_wait_for_it():
    assert list(map(len, by_speed(12, [1, 1, 10]))) == [6, 6, 0]
    assert list(map(len, by_speed(21, [1, 1, 10]))) == [10, 10, 1]


@given(st.sets(st.integers(0, 40)))
def test_runs_are_the_longest_stretches(numbers):
    found = runs(numbers)
    assert [number for stretch in found for number in stretch] == sorted(numbers)
    assert all(left.stop < right.start for left, right in pairwise(found))


@given(st.dictionaries(st.text(max_size=3), st.integers(0, 10**6)), st.integers(1, 6))
def test_moving_one_tensor_to_the_lightest_server_gains_nothing(sizes, servers):
    owners = by_size(sizes, servers)
    assert owners.keys() == sizes.keys()
    assert set(owners.values()) <= set(range(servers))
    loads = [sum(size for name, size in sizes.items() if owners[name] == server) for server in range(servers)]
    assert all(loads[owners[name]] <= min(loads) + size for name, size in sizes.items() if size)
