import pytest

from runner.engine.graphs.policy import Memory, Recaptures, Shapes, concurrency
from runner.schedule import is_audited

GIB = 2**30


@pytest.mark.parametrize(
    ("held", "slice_gib", "free_gib", "streams"),
    [(8, 0.1, 70, 8), (3, 0.1, 70, 3), (64, 0.1, 70, 8), (8, 5, 70, 4), (8, 14, 70, 3), (8, 25, 70, 1), (8, 30, 70, 0)],
)
def test_concurrency_follows_the_memory(held, slice_gib, free_gib, streams):
    assert concurrency(held, Memory(int(slice_gib * GIB), free_gib * GIB, 80 * GIB)) == streams


def test_a_shape_is_captured_in_its_second_step_until_there_are_many():
    shapes = Shapes()
    assert [shapes.is_due("a", step, captured=0) for step in (0, 0, 5)] == [False, False, True]
    assert not shapes.is_due("a", 6, captured=32)


def test_graphs_are_given_up_after_three_short_lives_in_a_row():
    recaptures = Recaptures()
    assert [recaptures.is_worthwhile(steps) for steps in (1, 1, 50, 1, 1, 1)] == [True] * 5 + [False]


def test_audits_grow_apart():
    assert [count for count in range(1, 5000) if is_audited(count)] == [1, 2, 16, 256, 4096]
