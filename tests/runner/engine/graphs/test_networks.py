"""Under batch.slicing=networks, each call of a network is replayed from graphs, which change no bit."""

import json

import pytest

from tests.support.oracle import history, outcome
from tests.support.runs import ddp
from tests.support.user_code.graph_parts import Fails, Fragile, KeepsACall, Waits, Whole
from tests.support.user_code.parts import choice

pytestmark = pytest.mark.gpu

EAGER = "trainer.graphs=false"


@pytest.fixture
def whole(graphed):
    def whole(model, *overrides, **arguments):
        return graphed(model, "batch.slicing=networks", "batch.size=30", "batch.slices=4", *overrides, **arguments)

    return whole


@pytest.mark.check_gpu
def test_a_step_that_reads_the_host_keeps_its_graphs_on_any_layout(whole, simulated_device, tmp_path):
    expected, log = whole(Whole, EAGER), tmp_path / "counts.jsonl"
    run = whole(Whole, f"+hydra.job.env_set.SIMULATED_CUDA_LOG={log}")
    assert (outcome(run), run.summary["graphs"]) == (outcome(expected), {"streams": 4, "reason": None})
    assert history(run, "value") == history(expected, "value") != []
    if simulated_device:  # Three calls, two of them with a backward pass, in four slices each.
        assert json.loads(log.read_text().splitlines()[-1])["replays"] == 20
    spread = whole(Whole, *ddp(1, 2), "trainer.concurrent_slices=1")
    assert (outcome(spread), spread.summary["graphs"]) == (outcome(expected), {"streams": 1, "reason": None})


@pytest.mark.slow
@pytest.mark.check_gpu
@pytest.mark.parametrize(
    ("model", "arguments", "precision"),
    [
        (Whole, {"trick": "changes"}, "16-mixed"),
        (Whole, {"trick": "backwards"}, "bf16-mixed"),
        (KeepsACall, {}, "32"),
    ],
    ids=["changes", "backwards", "kept"],
)
def test_what_a_graph_would_freeze_or_overwrite_changes_no_bit(whole, model, arguments, precision):
    run, eager = (whole(model, f"trainer.precision={precision}", *more, **arguments) for more in ([], [EAGER]))
    assert (outcome(run), run.summary["graphs"]["reason"]) == (outcome(eager), None)
    assert "Restarting" not in run.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "arguments", "reason"),
    [
        (Whole, {"trick": "restless"}, "net.scale keeps changing between steps"),
        (Waits, {"how": "device"}, "model waits for the GPU"),
    ],
    ids=["restless", "waits"],
)
def test_a_network_that_graphs_cannot_serve_runs_eagerly_and_says_why(whole, model, arguments, reason):
    run = whole(model, **arguments)
    assert run.summary["graphs"] == {"streams": 0, "reason": reason}
    assert "Restarting" not in run.stderr
    assert run.fingerprint == whole(model, EAGER, **arguments).fingerprint


@pytest.mark.slow
def test_the_audit_before_a_checkpoint_finds_a_frozen_value(whole):
    experiment = [Whole, "trainer.checkpoint_every_n_steps=4"]
    run = whole(*experiment, trick="unseen")
    assert "At step 8 a graph of net gave different bits than the eager slice" in run.stderr
    assert "Going on from step 4." in run.stdout
    assert outcome(run) == outcome(whole(*experiment, EAGER, trick="unseen"))


@pytest.mark.slow
def test_a_failed_capture_or_a_lack_of_memory_leads_on_without_graphs(whole):
    lack = choice("callbacks", {"fails": {"_target_": f"{Fails.__module__}.Fails", "how": "memory"}})
    expected = whole(Fragile, EAGER)
    for run in (whole(Fragile, how="error", when="capture"), whole(Fragile, lack)):
        assert "trainer.graphs=false" in run.stderr
        assert (outcome(run), run.summary["exact"], run.summary.get("restarts", 0)) == (outcome(expected), True, 0)
