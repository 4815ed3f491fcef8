"""A user's code finds on a GPU what it finds under Lightning, and computes what it computes on a CPU."""

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.devices import GPU
from tests.support.layouts import fsdp, parameter_server
from tests.support.oracle import history, outcome
from tests.support.runs import ddp
from tests.support.user_code import gpu_parts, parts, zoo
from tests.support.user_code.parts import own

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

STEPS = ["batch.size=16", "batch.slices=4", "trainer.max_steps=6", "trainer.log_every_n_steps=1"]


@pytest.fixture
def fit(train):
    def fit(model, *overrides, **arguments):
        return train(own("model", model, **arguments), own("data", zoo.rows), *STEPS, *overrides)

    return fit


def test_hooks_find_outputs_and_metric_states_on_the_device_also_after_a_resume(fit, command):
    on_cpu = fit(gpu_parts.Hooked, "trainer.precision=64")
    half = fit(gpu_parts.Hooked, "trainer.precision=64", GPU, "trainer.max_steps=4", *ddp(1, 2))
    run = command(f"resume={half.folder}", "trainer.max_steps=6", "strategy=single", folder=half.folder)
    for name in ("hits", "weighted", "mean"):
        # Lightning logs in float32.
        assert history(run, name) == pytest.approx(history(on_cpu, name), rel=1e-6) != []


def test_a_gradient_hook_logs_what_it_logs_on_a_cpu(fit):
    def logged(*overrides):
        run = fit(gpu_parts.LogsGradients, "trainer.precision=64", "logger=tensorboard", *overrides)
        events = EventAccumulator(str(run.folder / "tensorboard" / "custom")).Reload()
        return [event.value for event in events.Scalars("g")]

    assert logged(GPU) == pytest.approx(logged(), rel=1e-6) != []


@pytest.mark.parametrize("first_step", [0, 3])
@pytest.mark.parametrize("how", ["in place", "data", "assign"])
def test_a_large_buffer_that_a_step_writes_to_gets_the_values_of_the_cpu(fit, how, first_step):
    experiment = [gpu_parts.WritesATable, "trainer.precision=64", "batch.slicing=step"]
    on_cpu, one, two = (
        fit(*experiment, *layout, how=how, first_step=first_step) for layout in ([], [GPU], [GPU, *ddp(1, 2)])
    )
    assert (one.fingerprint, one.summary["exact"]) == (two.fingerprint, True)
    assert ("Restarting" in one.stderr) == (first_step > 0 and how != "assign")
    # In float64 the two kinds of processor differ only in the order of sums.
    torch.testing.assert_close(one.weights, on_cpu.weights, rtol=0, atol=1e-9)


@pytest.mark.check_gpu
def test_shared_casts_of_the_weights_change_no_bit(fit):
    """Under fsdp, autocast makes its own casts."""
    experiment = [gpu_parts.SharesAWeight, GPU, "trainer.precision=bf16-mixed"]
    expected = outcome(fit(*experiment, *fsdp(2)))
    for layout in ([], ["trainer.graphs=false"], ddp(3)):
        assert outcome(fit(*experiment, *layout)) == expected, layout


@pytest.mark.check_gpu
def test_clipping_has_equal_bits_wherever_a_gradient_lies(fit):
    experiment = [gpu_parts.JoinsItsBiases, GPU, "trainer.gradient_clip_val=0.01"]
    expected = outcome(fit(*experiment, "trainer.graphs=false"))
    for layout in ([], ddp(1, 2), fsdp(2), parameter_server(2, servers=2)):
        assert outcome(fit(*experiment, *layout)) == expected, layout


@pytest.mark.parametrize("more", [[], ["callbacks=early_stopping"], ["trainer.accumulate_grad_batches=3"]])
def test_clipping_on_the_device_gives_the_weights_of_the_cpu(fit, more):
    experiment = [parts.Plain, "trainer.precision=64", "trainer.gradient_clip_val=0.1", *more]
    torch.testing.assert_close(fit(*experiment, GPU).weights, fit(*experiment).weights, rtol=0, atol=1e-12)


class InfiniteGradient(parts.Plain):
    def forward(self, inputs):
        return super().forward(inputs) + (self[2].bias - self[2].bias.detach()).sqrt()


@pytest.mark.parametrize("layout", [[], ddp(1, 2)])
def test_a_gradient_that_is_not_finite_is_named_before_any_update(train, layout):
    run = train(own("model", InfiniteGradient), own("data", zoo.rows), GPU, *layout, code=1)
    assert "gradient of 2.bias is not finite at step 1" in run.stderr


@pytest.mark.real_gpu
@pytest.mark.check_gpu
def test_an_lstm_has_equal_bits_with_graphs_and_without(fit):
    runs = [fit(zoo.Recurrent, GPU, *layout) for layout in ([], ["trainer.graphs=false"], ddp(2))]
    assert {(run.fingerprint, run.summary["exact"]) for run in runs} == {(runs[0].fingerprint, True)}
