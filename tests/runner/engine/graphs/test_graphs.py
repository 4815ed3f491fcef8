"""Graphs change no bit. Each case runs on a CPU with recorded operations, and on a GPU with CUDA graphs."""

from pathlib import Path

import pytest

from runner.engine.graphs.policy import Memory, Recaptures, Shapes, concurrency, is_audited
from tests.support.layouts import parameter_server
from tests.support.oracle import history, outcome
from tests.support.runs import ddp
from tests.support.user_code import graph_parts
from tests.support.user_code.parts import choice, own

GIB = 2**30
# 150 rows end an epoch with 22, in 2 slices.
STEPS = ["batch.size=64", "trainer.max_steps=14", "trainer.log_every_n_steps=1", "optimizer=adam", "optimizer.lr=0.01"]
EAGER = "trainer.graphs=false"
ON_BOTH = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]


@pytest.fixture(params=ON_BOTH)
def device(request):
    return request.param


@pytest.fixture
def graphed(train, device):
    def graphed(model, *overrides, code=0, data=None, **arguments):
        rows = own("data", graph_parts.rows, recorded=device == "cpu", **(data or {}))
        layout = [f"trainer.accelerator={device}", "trainer.graphs=auto", *STEPS]
        return train(own("model", model, **arguments), rows, *layout, *overrides, code=code)

    return graphed


def change(what, at=None):
    return choice(
        "callbacks", {"change": {"_target_": "tests.support.user_code.graph_parts.Change", "what": what, "at": at}}
    )


def most_at_once():
    return max(map(int, Path("replays.log").read_text().split()))


def setting(name, value):
    return f"+hydra.job.env_set.{name}='{value}'"


@pytest.mark.slow
def test_one_fingerprint_on_any_streams_and_replicas_and_across_a_resume(graphed, command, device):
    expected = graphed(graph_parts.Net, EAGER)
    assert "graphs" not in expected.summary
    for streams in (1, 2, 3, 8):
        run = graphed(graph_parts.Net, f"trainer.concurrent_slices={streams}")
        assert outcome(run) == outcome(expected)
        assert f"replayed from CUDA graphs, {streams} at a time" in run.stdout
        assert run.summary["graphs"] == {"streams": streams, "reason": None}
        assert device == "gpu" or most_at_once() == streams
    for layout in (ddp(3), parameter_server(2)):
        run = graphed(graph_parts.Net, *layout)
        assert outcome(run) == outcome(expected)
        assert "eagerly" not in run.stdout
    short = graphed(graph_parts.Net, "trainer.max_steps=7", EAGER)
    resumed = command(f"resume={short.folder}", "trainer.max_steps=14", "trainer.graphs=auto", folder=short.folder)
    assert (resumed.fingerprint, resumed.summary["graphs"]["streams"]) == (expected.fingerprint, 8)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.slow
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
    assert run.fingerprint == graphed(model, EAGER, **arguments).fingerprint


@pytest.mark.parametrize("what", ["attribute", "global", "thaw", "mode", "dropout"])
@pytest.mark.slow
def test_what_a_callback_changes_is_captured_anew(graphed, what):
    arguments = {"weight": what if what in ("attribute", "global") else "one", "frozen": what == "thaw"}
    run = graphed(graph_parts.Module, change(what, at=7), **arguments)
    assert run.fingerprint == graphed(graph_parts.Module, change(what, at=7), EAGER, **arguments).fingerprint
    assert run.summary["graphs"]["reason"] is None
    assert "Restarting" not in run.output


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
    assert "At step 8 a graph gave other bits than the eager slice" in run.stderr
    assert "Going on from step 4." in run.stdout
    eager = graphed(graph_parts.Module, *experiment, EAGER, weight="unseen")
    assert outcome(run) == outcome(eager)
    assert run.config["trainer"]["graphs"] is False


@pytest.mark.parametrize("device", ["cpu"])
class TestFaults:
    def test_running_out_of_memory_lowers_the_concurrency(self, graphed):
        run = graphed(graph_parts.Net, setting("FITTING_STREAMS", 2))
        assert run.summary["graphs"]["streams"] == 2
        assert outcome(run) == outcome(graphed(graph_parts.Net, EAGER))

    def test_a_slice_that_leaves_no_room_for_a_graph_runs_eagerly(self, graphed):
        assert "are free" in graphed(graph_parts.Net, setting("FREE_BYTES", 2**21)).summary["graphs"]["reason"]

    def test_a_failed_capture_goes_on_in_a_new_process(self, graphed):
        run = graphed(graph_parts.Net, setting("FAULT", "capture"))
        assert "could not be captured: RuntimeError: operation not permitted" in run.stderr
        assert outcome(run) == outcome(graphed(graph_parts.Net, EAGER))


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
    assert [count for count in range(1, 100) if is_audited(count)] == [1, 2, 4, 8, 16, 32, 64]
