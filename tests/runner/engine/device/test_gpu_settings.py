"""The settings and the messages for GPUs. Those tests that need one are marked."""

import json
import shutil
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Subset, TensorDataset

from runner.config.batching import Batching
from runner.config.build import build
from runner.config.composition.compose import Composer
from runner.config.identity import experiment_hash
from runner.engine import Data
from runner.engine.device import machine
from runner.engine.device.transfer import on_host
from runner.errors import InputError
from runner.records.checks.facts import differences_in_arithmetic
from runner.records.folder import StoredRun
from runner.records.terminal.report import idle_hardware
from runner.resume.stored import resumed_job
from tests.support.devices import GPU
from tests.support.oracle import outcome
from tests.support.runs import REPOSITORY, ddp
from tests.support.user_code import parts
from tests.support.user_code.parts import own
from tests.support.user_code.plugin_parts import choices

CNN = ["model=cnn", "model.channels=[4,8]", "model.batch_norm=true", "trainer.max_steps=5", "debug.eval_slices=1"]


def job(*overrides):
    composer = Composer()
    return composer.job(composer.compose(overrides))


def test_channels_last_has_equal_bits_on_any_layout_and_trains_as_without(train):
    experiment = [*CNN, "trainer.precision=64", "trainer.gradient_clip_val=0.1"]
    one, two = (train(*experiment, "trainer.channels_last=true", *layout) for layout in ([], ddp(2)))
    plain = train(*experiment)
    assert outcome(one) == outcome(two)
    assert one.summary["experiment_hash"] != plain.summary["experiment_hash"]
    # Only the order of float64 sums differs.
    torch.testing.assert_close(one.weights, plain.weights, rtol=0, atol=1e-10)


def test_a_fused_optimizer_has_equal_bits_on_any_layout(train):
    experiment = ["optimizer=adamw", "optimizer.fused=true", "trainer.max_steps=3", "debug.eval_slices=1"]
    assert train(*experiment).fingerprint == train(*experiment, *ddp(2)).fingerprint


def test_new_settings_leave_a_stored_run_its_identity(tmp_path):
    folder = shutil.copytree(REPOSITORY / "tests/fixtures/format-1", tmp_path / "stored")
    stored = StoredRun(folder, "stored")
    _, resumed = resumed_job(Composer(), str(folder), ["trainer.graphs=auto", "trainer.concurrent_slices=2"])
    assert experiment_hash(resumed.config, stored.summary) == experiment_hash(stored.config, stored.summary)
    with pytest.raises(InputError, match="matmul_precision was highest, and would be high"):
        resumed_job(Composer(), str(folder), ["trainer.matmul_precision=high"])


def test_a_copy_of_an_earlier_primary_config_still_composes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf").mkdir()
    lines = (REPOSITORY / "conf/lockstep.yaml").read_text().splitlines()
    (tmp_path / "conf/lockstep.yaml").write_text("\n".join(line for line in lines if "graphs:" not in line))
    assert job().config["trainer"]["graphs"] == "auto"


def test_another_release_moves_bits_on_a_gpu_alone():
    def recorded(release, device):
        return {"versions": {"lockstep": release}, "hardware": {"device": device, "processor": "the same"}}

    assert differences_in_arithmetic(recorded("0.1.0", "cpu"), recorded("0.2.0", "cpu")) == []
    on_gpus = differences_in_arithmetic(recorded("0.1.0", "cuda"), recorded("0.2.0", "cuda"))
    assert on_gpus == [("lockstep", "0.2.0", "0.1.0")]


@pytest.mark.parametrize(("visible", "more", "devices"), [("0,1,2", [], 3), ("", [], 1), ("0,1", ["cpu"], 1)])
def test_devices_auto_takes_every_gpu(monkeypatch, visible, more, devices):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = job("strategy=ddp", "trainer.devices=auto", "scaling=linear", *(f"trainer.accelerator={x}" for x in more))
    assert (found.config["trainer"]["devices"], found.config["scaling"]["factor"]) == (devices, devices)


def test_devices_auto_fills_each_task_of_a_cluster(monkeypatch):
    description = {"cluster": {"worker": ["a:1", "b:1"]}, "task": {"type": "worker", "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(description))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert job("strategy=ddp", "trainer.devices=auto").placement.replicas == [2, 2]


@pytest.mark.parametrize(
    ("overrides", "hardware", "advice"),
    [
        ([], {"device": "cuda", "gpus": 4}, "1 of 4 GPUs. To use all, set strategy=ddp trainer.devices=auto."),
        (ddp(1, 4), {"device": "cuda", "gpus": 4}, None),
        ([], {"cores": 32}, "1 of 32 cores. A large model trains faster with strategy=ddp trainer.devices=8,"),
        (ddp(1, 8), {"cores": 32}, "trainer.threads=4, which changes the fingerprint"),
        ([], {"cores": 4}, None),
    ],
)
def test_idle_hardware_is_named_with_the_way_to_use_it(overrides, hardware, advice):
    found = job(*overrides)
    hardware = {"device": "cpu", "gpus": 0, "cores": 8, "threads": 1, **hardware}
    hint = idle_hardware(found, Batching.of(found.config), hardware)
    assert advice in hint if advice else hint is None


def test_a_gpu_that_torch_cannot_use_is_not_passed_over_in_silence(monkeypatch):
    def is_available():
        warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    notes = []
    assert machine.choose_device("auto", SimpleNamespace(note=notes.append)).type == "cpu"
    assert "driver on your system is too old" in notes[0]
    with pytest.raises(InputError, match="too old"):
        machine.choose_device("gpu", None)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.real_gpu)])
def test_rows_that_are_kept_on_the_device_are_the_rows(device):
    inputs, targets, rows = torch.randn(3000, 2), torch.arange(3000), np.array([2500, 1, 1030])
    split = Data({"train": Subset(TensorDataset(inputs, targets), range(2999, -1, -1))}).train
    split.keep_on(torch.device(device), most_bytes=2**20)
    inputs.neg_()  # The split no longer reads these.
    fetched = split.fetch(rows, seed=0)
    assert torch.equal(fetched[0].cpu(), -inputs[2999 - rows])
    assert torch.equal(on_host(fetched[1]), targets[2999 - rows])


def test_a_language_model_is_scored_on_a_gpu_from_one_value_a_token():
    tokens = torch.randint(7, (5, 6), generator=torch.Generator().manual_seed(0))
    task = build("task", choices("task")["language_model"], data=Data({"train": TensorDataset(tokens, tokens)}))
    logits, target = torch.randn(30, 7, dtype=torch.float64), tokens.flatten()
    metrics = task.metrics(7)
    task.feed_by_token(list(metrics.values()), logits, target)
    assert metrics["perplexity"].compute().item() == pytest.approx(
        F.cross_entropy(logits, target).exp().item(), rel=1e-12
    )
    assert metrics["accuracy"].compute().item() == pytest.approx(
        (logits.argmax(1) == target).sum().item() / 30, rel=1e-6
    )


class Attends(nn.Module):
    """Large enough for flash attention, whose backward pass adds in a varying order unless told not to."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 3 * 1024 * 64), nn.Linear(64, 3)

    def forward(self, inputs):
        query, key, value = self.up(inputs).view(-1, 3, 1, 1024, 64).unbind(1)
        return self.down(F.scaled_dot_product_attention(query, key, value, is_causal=True).mean((1, 2)))


@pytest.mark.gpu
class TestOnAGpu:
    @pytest.mark.real_gpu
    @pytest.mark.check_gpu
    def test_attention_is_deterministic(self, train):
        experiment = [own("model", Attends), own("data", parts.points), GPU, "trainer.precision=bf16-mixed"]
        one, three = train(*experiment, "trainer.graphs=false"), train(*experiment, *ddp(3))
        assert (outcome(one), one.summary["exact"]) == (outcome(three), True)

    @pytest.mark.real_gpu
    def test_a_visible_gpu_leaves_a_cpu_run_its_bits(self, train):
        experiment = [own("model", Attends), own("data", parts.points), "trainer.max_steps=2"]
        hidden = train(*experiment, "+hydra.job.env_set.CUDA_VISIBLE_DEVICES=''")
        assert train(*experiment).fingerprint == hidden.fingerprint

    def test_metrics_are_those_of_the_cpu(self, train):
        experiment = ["trainer.precision=64", "trainer.max_steps=5"]
        on_gpu, on_cpu = train(*experiment, GPU).metrics, train(*experiment).metrics
        for name, value in on_cpu.items():
            np.testing.assert_allclose(on_gpu[name], value, rtol=1e-9)  # The devices round float64 differently.

    @pytest.mark.real_gpu
    @pytest.mark.check_gpu
    def test_compiled_bits_follow_neither_the_process_nor_its_cache(self, train, tmp_path):
        def compiled(cache, *layout):
            folder = f"+hydra.job.env_set.TORCHINDUCTOR_CACHE_DIR={tmp_path / cache}"
            return train(*CNN, GPU, "trainer.compile=true", "trainer.precision=bf16-mixed", folder, *layout)

        runs = [compiled("a"), compiled("a"), compiled("b", "trainer.graphs=false"), compiled("c", *ddp(2))]
        assert {(run.fingerprint, run.summary["exact"]) for run in runs} == {(runs[0].fingerprint, True)}
