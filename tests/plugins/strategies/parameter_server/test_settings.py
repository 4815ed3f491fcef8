"""The recipes that use parameter servers, and the settings that are refused."""

import pytest

from tests.support.runs import shared_data


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_softmax_regression_finishes(train, mode):
    run = train("experiment=sync_parameter_server", f"data.root={shared_data('mnist')}", f"strategy.mode={mode}")
    assert (run.summary["status"], run.summary["steps"], run.summary["samples"]) == ("finished", 1000, 6000)
    # Six rows at a rate of 0.5 are noisy, so this asks only for far more than the 0.1 of chance.
    assert run.metrics["test/accuracy"] > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_the_line_is_found(train, mode):
    weights = train("experiment=late_worker", f"strategy.mode={mode}").weights
    # The error shrinks by 1.2% a step, to about 1e-5 after 1,000.
    assert [value.item() for value in weights.values()] == pytest.approx([-1, 1], abs=1e-4)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["parity=fast"], ["parity=fast", "Set parity=exact"]),
        (["strategy.mode=async", "strategy.aggregate=2"], ["strategy.aggregate=2", "Set strategy.mode=sync"]),
        (["strategy.aggregate=9"], ["strategy.aggregate=9", "Set strategy.aggregate=8"]),
        (["strategy.aggregate=0"], ["strategy.aggregate=0"]),
        (["strategy.servers=0"], ["strategy.servers=0"]),
        (["strategy.mode=eventual"], ["strategy.mode", "eventual", "async"]),
        (["strategy.mode=async", "strategy.max_staleness=-1"], ["strategy.max_staleness=-1"]),
    ],
)
def test_refusals(train, overrides, words):
    run = train("strategy=parameter_server", *overrides, code=2)
    assert all(word in run.output for word in words), run.output
    assert not run.folder.exists()
