"""One experiment has one fingerprint, and the same metrics, on every layout."""

import os
import signal

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.devices import GPU, gpu_count
from tests.support.oracle import outcome
from tests.support.runs import ddp, processes
from tests.support.user_code import parts

# The digits' 1,257 rows end an epoch with 107, in 3 slices, and step 7 is in the second epoch.
STEPS = ["batch.size=230", "trainer.max_steps=7", "trainer.log_every_n_steps=1", "batch.eval_rows=50"]
MODELS = {
    "mlp": STEPS,
    "cnn": [
        *STEPS,
        *["model=cnn", "model.channels=[4,8]", "model.batch_norm=true", "model.dropout=0.2", "optimizer=adam"],
        *["trainer.gradient_clip_val=0.1", "scheduler=cosine", "scheduler.warmup_steps=2"],
    ],
}
WIDE = [*STEPS, "model.hidden=[512,512]"]  # 1.2 MB of float32.


class Reentrant(nn.Sequential):
    """Its middle layer fills a bucket, and gets a gradient from each of two backward passes."""

    def __init__(self):
        super().__init__(nn.Linear(4, 768), nn.Linear(768, 768), nn.Linear(768, 3))

    def forward(self, rows):
        hidden = self[0](rows)
        for _ in range(2):
            hidden = checkpoint(self[1], hidden, use_reentrant=True) if hidden.requires_grad else self[1](hidden)
        return self[2](hidden)


@pytest.mark.parametrize("model", MODELS)
def test_one_fingerprint_on_every_layout(train, model):
    expected = outcome(train(*MODELS[model]))
    for nodes, devices in [(1, 1), (2, 1), (3, 1), (5, 1), (2, 2)]:
        run = train(*MODELS[model], *ddp(nodes, devices))
        assert outcome(run) == expected, (nodes, devices)
        assert run.summary["exact"]
        assert len(run.summary["replica_rows"]) == nodes * devices


def test_buffers_too_large_for_a_sockets_own_keep_parity(train):
    wide = ["model.hidden=[2048]", "model.batch_norm=true", "trainer.max_steps=2"]

    assert train(*wide, *ddp(3)).fingerprint == train(*wide).fingerprint


@pytest.mark.parametrize("precision", [32, pytest.param("16-mixed", marks=pytest.mark.slow)])
def test_buckets_that_leave_during_the_backward_pass_keep_parity(train, precision):
    model = ["model.hidden=[8,768,768]", f"trainer.precision={precision}"]  # Two buckets on the mesh.
    experiment = [*model, parts.own("data", parts.points), "batch.size=16", "trainer.max_steps=5"]
    assert outcome(train(*experiment, *ddp(3))) == outcome(train(*experiment))


@pytest.mark.slow
def test_a_bucket_that_left_too_early_keeps_parity(train):
    experiment = [parts.own("model", Reentrant), parts.own("data", parts.points), "trainer.max_steps=4"]
    assert train(*experiment, *ddp(3)).fingerprint == train(*experiment).fingerprint


def test_a_gradient_too_large_for_the_mesh_is_summed_under_fast(train):
    experiment = [*WIDE, "trainer.precision=64", "parity=fast"]
    # Only the order of float64 sums differs.
    torch.testing.assert_close(train(*experiment, *ddp(2)).weights, train(*experiment).weights, rtol=0, atol=1e-12)


def test_the_seed_decides_the_fingerprint(train):
    first, again, other = (train(*STEPS, f"seed={seed}").fingerprint for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_keeps_parity(train, precision):
    experiment = [*STEPS, f"trainer.precision={precision}"]
    assert outcome(train(*experiment)) == outcome(train(*experiment, *ddp(3)))


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("precision", [32, "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("model", MODELS)
def test_replicas_that_share_gpus_keep_parity(train, model, precision):
    experiment = [*MODELS[model], GPU, f"trainer.precision={precision}", "batch.slices=16"]
    shared = train(*experiment, *ddp(1, gpu_count() + 1))
    assert "over Gloo" in shared.output
    assert outcome(shared) == outcome(train(*experiment))


@pytest.mark.gpu
@pytest.mark.slow
def test_an_elastic_run_on_gpus_keeps_parity(train):
    experiment = [*MODELS["cnn"], GPU]
    assert outcome(train(*experiment, *ddp(2), "strategy.min_replicas=1")) == outcome(train(*experiment))


@pytest.mark.gpu
@pytest.mark.slow
class TestNCCL:
    """On a host with one GPU the replicas share it, which tries NCCL's network path."""

    NCCL = (GPU, *ddp(1, 2), "strategy.backend=nccl")

    @pytest.mark.check_gpu
    @pytest.mark.parametrize("model", MODELS)
    def test_exact(self, train, model):
        run = train(*MODELS[model], *self.NCCL)
        assert "over Gloo" not in run.output
        assert outcome(run) == outcome(train(*MODELS[model], GPU))

    @pytest.mark.parametrize("graphs", ["auto", "false"])
    def test_buckets_that_leave_during_the_backward_pass(self, train, graphs):
        experiment = [*STEPS, GPU, "model.hidden=[2560,2560,2560,2560]", "batch.slices=6"]  # Several buckets over NCCL.
        run = train(*experiment, *self.NCCL, f"trainer.graphs={graphs}")
        assert outcome(run) == outcome(train(*experiment))

    def test_fast(self, train):
        experiment = [*STEPS, GPU, "trainer.precision=64", "parity=fast"]
        # Only the order of float64 sums differs.
        torch.testing.assert_close(
            train(*experiment, *self.NCCL).weights, train(*experiment).weights, rtol=0, atol=1e-10
        )

    def test_a_killed_replica(self, train, launch):
        experiment = [GPU, "trainer.max_steps=120", "trainer.checkpoint_every_n_steps=10", "trainer.max_restarts=1"]
        run = launch(*experiment, *self.NCCL)
        run.wait_for_step(20)
        os.kill(processes(run.folder)[1]["pid"], signal.SIGKILL)
        ended = run.wait()
        assert "replica 1" in ended.stderr
        assert (ended.fingerprint, ended.summary["restarts"]) == (train(*experiment).fingerprint, 1)


def test_nccl_is_refused_on_cpus(train):
    assert "strategy.backend=auto" in train(*ddp(2), "strategy.backend=nccl", code=2).stderr


@pytest.mark.slow
def test_an_embedding_that_rewrites_its_weights_has_one_fingerprint(train):
    experiment = [parts.own("model", parts.Renormed), parts.own("data", parts.points), "trainer.max_steps=3"]
    one, two = train(*experiment), train(*experiment, *ddp(2))
    assert (one.summary["exact"], two.summary["exact"], one.fingerprint) == (True, True, two.fingerprint)
