"""Whatever goes wrong while graphs are in use, the run ends with the eager run's bits and uses up no restart."""

import pytest

from tests.support.layouts import parameter_server
from tests.support.oracle import outcome
from tests.support.runs import ddp
from tests.support.user_code.graph_parts import Fails, Fragile
from tests.support.user_code.parts import choice

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

SAVING = "trainer.checkpoint_every_n_steps=4"
LAYOUTS = {
    "single": [],
    "ddp": ddp(1, 2),
    "elastic": [*ddp(2), "strategy.min_replicas=1"],
    "server": parameter_server(2),
}
_expected = []


@pytest.fixture
def expected(graphed):
    if not _expected:
        _expected.append(outcome(graphed(Fragile, "trainer.graphs=false")))
    return _expected[0]


def fails(how, **more):
    return choice("callbacks", {"fails": {"_target_": f"{Fails.__module__}.Fails", "how": how, **more}})


def assert_went_on_without_graphs(run, expected):
    assert "trainer.graphs=false" in run.stderr
    assert (outcome(run), run.summary["exact"], run.summary.get("restarts", 0)) == (expected, True, 0)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("how", ["error", "abort"])
def test_a_failed_capture(graphed, expected, how, layout):
    run = graphed(Fragile, *LAYOUTS[layout], "trainer.max_restarts=1", how=how, when="capture")
    assert_went_on_without_graphs(run, expected)
    assert "replayed" not in run.stdout


@pytest.mark.parametrize(
    ("how", "layout"),
    [
        pytest.param("error", "single", marks=pytest.mark.check_gpu),
        *[("abort", "single"), ("kill", "single"), ("stall", "single")],
        *[("abort", "ddp"), ("stall", "ddp"), ("abort", "elastic"), ("stall", "elastic")],
    ],
)
def test_a_crash_or_a_stall_among_replays(graphed, expected, how, layout):
    run = graphed(Fragile, fails(how), SAVING, *LAYOUTS[layout], *["trainer.timeout=10"] * (how == "stall"))
    assert "Going on from step 4." in run.stdout
    assert_went_on_without_graphs(run, expected)


@pytest.mark.parametrize("how", ["memory", pytest.param("caught memory", marks=pytest.mark.check_gpu)])
def test_a_lack_of_memory_lowers_the_concurrency_and_then_ends_the_graphs(graphed, expected, how):
    run = graphed(Fragile, fails(how), SAVING, "trainer.concurrent_slices=2", "trainer.max_steps=14")
    assert "trainer.concurrent_slices=1" in run.stderr
    assert_went_on_without_graphs(run, expected)


def test_a_lack_of_memory_in_the_first_dry_run_needs_no_restart(graphed, expected):
    run = graphed(Fragile, how="memory", when="dry run")
    assert "memory ran out" in run.summary["graphs"]["reason"]
    assert (outcome(run), run.summary["exact"], "Restarting" in run.stderr) == (expected, True, False)


def test_a_lack_of_memory_that_is_caught_in_an_eager_run_makes_it_inexact(graphed):
    run = graphed(Fragile, fails("caught memory", always=True), "trainer.graphs=false")
    assert "memory ran out" in run.summary["inexact_because"][0]


def test_a_failure_that_graphs_did_not_cause_ends_the_run_the_second_time(graphed):
    run = graphed(Fragile, fails("error", always=True), SAVING, code=1)
    assert run.stderr.count("Restarting") == 1
    assert "illegal memory access" in run.summary["error"]
