"""Graphs change no bit."""

import pytest

from tests.support.layouts import parameter_server
from tests.support.oracle import history, outcome
from tests.support.runs import ddp
from tests.support.user_code import graph_parts
from tests.support.user_code.parts import choice

pytestmark = pytest.mark.gpu

EAGER = "trainer.graphs=false"


def change(what, at=None):
    return choice(
        "callbacks", {"change": {"_target_": "tests.support.user_code.graph_parts.Change", "what": what, "at": at}}
    )


@pytest.mark.check_gpu
def test_one_fingerprint_on_any_streams_and_replicas_and_across_a_resume(graphed, command):
    expected = graphed(graph_parts.Net, EAGER)
    assert "graphs" not in expected.summary
    for streams in (1, 2, 3, 8):
        run = graphed(graph_parts.Net, f"trainer.concurrent_slices={streams}")
        assert outcome(run) == outcome(expected)
        assert f"replayed from CUDA graphs, {streams} at a time" in run.stdout
        assert run.summary["graphs"] == {"streams": streams, "reason": None}
    for layout in (ddp(3), parameter_server(2)):
        run = graphed(graph_parts.Net, *layout)
        assert outcome(run) == outcome(expected)
        assert "eagerly" not in run.stdout
    short = graphed(graph_parts.Net, "trainer.max_steps=7", EAGER)
    resumed = command(f"resume={short.folder}", "trainer.max_steps=14", "trainer.graphs=auto", folder=short.folder)
    assert (resumed.fingerprint, resumed.summary["graphs"]["streams"]) == (expected.fingerprint, 8)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.slow
@pytest.mark.check_gpu
def test_mixed_precision_and_its_changing_loss_scale(graphed, precision):
    run, eager = (graphed(graph_parts.Net, f"trainer.precision={precision}", *more) for more in ([], [EAGER]))
    assert (outcome(run), run.summary["graphs"]["reason"]) == (outcome(eager), None)


@pytest.mark.slow
def test_a_lightning_step_keeps_its_logs_metrics_and_lists(graphed):
    run, eager = graphed(graph_parts.Module), graphed(graph_parts.Module, EAGER)
    assert (run.fingerprint, run.summary["graphs"]["reason"]) == (eager.fingerprint, None)
    for name in ("loss", "accuracy", "epoch_loss"):
        assert history(run, name) == history(eager, name) != []


@pytest.mark.slow
def test_a_graph_serves_only_the_targets_that_it_was_captured_for(graphed):
    run, eager = (graphed(graph_parts.Net, *more, data={"ignored": True}) for more in ([], [EAGER]))
    assert (outcome(run), run.summary["graphs"]["reason"]) == (outcome(eager), None)
    refused = graphed(graph_parts.Net, "batch.shuffle=false", "batch.size=32", data={"wrong_row": 110}, code=2)
    assert "replayed" in refused.stdout
    assert "The data has the class -1" in refused.stderr


@pytest.mark.parametrize(
    ("model", "arguments", "reason"),
    [
        (graph_parts.Mixup, {"source": "numpy"}, "the step draws from NumPy's generator"),
        (graph_parts.Mixup, {"source": "random"}, "the step draws from Python's random module"),
        (graph_parts.InPlace, {}, "the step changes model.offset"),
        (graph_parts.Waits, {}, "the step waits for the GPU"),
        (graph_parts.Waits, {"how": "device"}, "the step waits for the GPU"),
        (graph_parts.Waits, {"how": "event"}, "the step waits for the GPU"),
        (graph_parts.Waits, {"how": "copy"}, "the step copies between the host and the GPU"),
        (graph_parts.Module, {"weight": "global_step"}, "the step reads global_step"),
        (graph_parts.Module, {"weight": "logger"}, "the step calls the logger"),
        (graph_parts.Module, {"weight": "current_epoch"}, "the step reads current_epoch"),
        (graph_parts.Module, {"weight": "batch_idx"}, "the step reads batch_idx"),
    ],
)
@pytest.mark.slow
def test_a_step_that_a_graph_would_freeze_runs_eagerly_and_says_why(graphed, model, arguments, reason):
    run = graphed(model, **arguments)
    assert f"run eagerly, without CUDA graphs, because {reason}." in run.stdout
    assert "replayed" not in run.stdout and "Restarting" not in run.stderr
    assert run.fingerprint == graphed(model, EAGER, **arguments).fingerprint


@pytest.mark.parametrize("what", ["attribute", "global", "thaw", "mode", "dropout", "workspaces"])
@pytest.mark.slow
def test_what_a_callback_changes_is_captured_anew(graphed, what):
    arguments = {"weight": what if what in ("attribute", "global") else "one", "frozen": what == "thaw"}
    run = graphed(graph_parts.Module, change(what, at=7), **arguments)
    assert run.fingerprint == graphed(graph_parts.Module, change(what, at=7), EAGER, **arguments).fingerprint
    assert run.summary["graphs"]["reason"] is None
    assert "Restarting" not in run.output


@pytest.mark.slow
def test_a_hook_that_keeps_a_weight_in_autograd_prevents_graphs_from_the_start(graphed):
    run = graphed(graph_parts.Module, change("clone", at=1))
    assert "net.0.weight is kept without detach()" in run.summary["graphs"]["reason"]
    assert "replayed" not in run.stdout and "Restarting" not in run.stderr
    assert run.fingerprint == graphed(graph_parts.Module, EAGER).fingerprint


@pytest.mark.slow
def test_an_attribute_that_changes_at_every_step_ends_the_captures(graphed):
    run, eager = (graphed(graph_parts.Module, change("attribute"), *more, weight="attribute") for more in ([], [EAGER]))
    assert run.fingerprint == eager.fingerprint
    assert run.summary["graphs"]["reason"] == "self.factor keeps changing between steps"


@pytest.mark.parametrize("layout", [[], pytest.param(ddp(2), marks=pytest.mark.slow)], ids=["single", "ddp"])
def test_a_change_that_only_an_audit_sees_goes_back_to_the_last_checkpoint(graphed, layout):
    # With 10 steps an epoch, step 8 is the sixth to be replayed, and only its checkpoint has it audited.
    experiment = [change("unseen", at=7), "batch.size=16", "batch.slices=2", "trainer.checkpoint_every_n_steps=4"]
    run = graphed(graph_parts.Module, *experiment, *layout, weight="unseen")
    assert "At step 8 a graph gave different bits than the eager slice" in run.stderr
    assert "Going on from step 4." in run.stdout
    eager = graphed(graph_parts.Module, *experiment, EAGER, weight="unseen")
    assert outcome(run) == outcome(eager)
    assert run.config["trainer"]["graphs"] is False


@pytest.mark.slow
def test_replicas_divide_the_memory_of_a_gpu_only_if_they_share_it(graphed, simulated_device):
    if not simulated_device:
        pytest.skip("only the simulated device has a memory of any size")

    def free_gib(replicas):
        run = graphed(graph_parts.Hungry, *ddp(1, replicas), "trainer.max_steps=2")
        return run.summary["graphs"]["reason"].partition("only ")[2]

    assert (free_gib(2), free_gib(4)) == ("80.0 GiB are free", "40.0 GiB are free")
