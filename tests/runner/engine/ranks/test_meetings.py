"""Slices that meet. tests/runner/engine/lightning/test_projects.py compares them with the stock Trainer."""

import pytest
import torch
import torch.distributed as dist

from tests.support.layouts import parameter_server
from tests.support.runs import ddp
from tests.support.user_code import projects

HERE = "tests.runner.engine.ranks.test_meetings"
DATA = ["data._target_=tests.support.user_code.projects.Data", "batch.size=16", "trainer.max_epochs=1"]


def model(name):
    return f"model._target_={HERE if name in globals() else 'tests.support.user_code.projects'}.{name}"


class Parting(projects.Contrastive):
    def training_step(self, batch, batch_idx):
        if (batch_idx, self.global_rank) == (2, 5):
            return self(batch[0]).mean()
        return super().training_step(batch, batch_idx)


class Raising(projects.Contrastive):
    def everyones(self, keys):
        if (self.global_step, self.global_rank) == (2, 5):
            raise ValueError("slice 5 fails")
        return super().everyones(keys)


class Late(projects.Classifier):
    def training_step(self, batch, batch_idx):
        if batch_idx == 2:
            dist.all_reduce(torch.ones(1))
        return super().training_step(batch, batch_idx)


class Scattering(projects.Classifier):
    def training_step(self, batch, batch_idx):
        dist.all_to_all_single(torch.ones(8), torch.ones(8))


class HiddenOptimizer(projects.Manual):
    def on_fit_start(self):
        self.hidden = torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, batch, batch_idx):
        self.manual_backward(self(batch[0]).mean())
        self.hidden.step()


class OwnGradients(projects.Manual):
    def training_step(self, batch, batch_idx):
        weights = list(self.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(self(batch[0]).mean(), weights), strict=True):
            weight.grad = gradient
        self.optimizers().step()


class LooseTensor(projects.Manual):
    def configure_optimizers(self):
        return torch.optim.SGD([*self.parameters(), torch.zeros(1, requires_grad=True)], 0.1)


class OwnTurns(projects.Classifier):
    """Every other slice meets inside no_grad and autocast, and all draw on both sides of the meeting."""

    def training_step(self, batch, batch_idx):
        is_odd, state = bool(self.global_rank % 2), torch.get_rng_state()
        with torch.set_grad_enabled(is_odd), torch.autocast("cpu", enabled=is_odd):
            ranks = self.all_gather(torch.tensor(self.global_rank))
            assert (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) == (is_odd, is_odd)
        assert torch.equal(torch.get_rng_state(), state)
        self.log("ranks", ranks.sum().float())
        return super().training_step((batch[0] + torch.randn_like(batch[0]), batch[1]), batch_idx)


@pytest.mark.parametrize(
    ("name", "layout", "code", "said"),
    [
        ("Parting", ddp(2), 1, "slice 5 is at the end of the step"),
        pytest.param("Raising", ddp(2), 1, "slice 5 fails", marks=pytest.mark.slow),
        pytest.param("Late", [], 2, "trainer.virtual_ranks=true", marks=pytest.mark.slow),
        pytest.param("Scattering", [], 2, "all_to_all_single", marks=pytest.mark.slow),
        pytest.param("HiddenOptimizer", [], 2, "did not return", marks=pytest.mark.slow),
        pytest.param("OwnGradients", [], 2, "to another value in each slice", marks=pytest.mark.slow),
        pytest.param("LooseTensor", [], 2, "Make it an nn.Parameter", marks=pytest.mark.slow),
        pytest.param("GAN", parameter_server(1), 2, "uses manual optimization", marks=pytest.mark.slow),
    ],
)
def test_a_step_that_cannot_be_served_ends_with_the_cause(train, name, layout, code, said):
    assert said in train(model(name), *DATA, *layout, code=code).stderr


@pytest.mark.slow
def test_each_slice_keeps_its_modes_and_its_generator_across_a_meeting(train):
    run = train(model("OwnTurns"), *DATA, "trainer.log_every_n_steps=1")

    assert [record["ranks"] for record in run.records] == [28, 28, 28, 15]  # The last batch has 6 slices of 2 rows.
    assert run.summary["exact"]


@pytest.mark.slow
def test_a_step_that_never_meets_has_the_same_bits_among_ranks(train):
    experiment = ["model=cnn", "trainer.max_steps=4", "optimizer=adam"]

    assert train(*experiment, "trainer.virtual_ranks=true", *ddp(3)).fingerprint == train(*experiment).fingerprint


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_a_gan_in_mixed_precision_passes_verify(command, precision):
    experiment = [model("GAN"), "+model.random=true", *DATA, "batch.slices=4", f"trainer.precision={precision}"]

    assert "agree" in command("verify", *experiment, "logger=none", *ddp(2)).stdout


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", ["Contrastive", "ThroughALibrary", "GAN"])
def test_slices_meet_inside_a_backward_pass_on_a_gpu(train, name):
    on_gpu = [model(name), *DATA, "trainer.accelerator=gpu", "trainer.precision=64", "trainer.timeout=60"]
    one, two, on_cpu = train(*on_gpu), train(*on_gpu, *ddp(2)), train(model(name), *DATA, "trainer.precision=64")

    assert one.fingerprint == two.fingerprint
    # In float64 the two kinds of processor differ only in the order of sums.
    torch.testing.assert_close(one.weights, on_cpu.weights, rtol=0, atol=1e-9)
