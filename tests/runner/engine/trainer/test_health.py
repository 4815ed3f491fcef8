"""The gradient's norm, the tokens and the memory in metrics.jsonl."""

import json
import re
from itertools import pairwise

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from tests.support.devices import GPU
from tests.support.layouts import fsdp, parameter_server
from tests.support.oracle import ROUNDING, batches, history
from tests.support.runs import ddp
from tests.support.user_code import parts
from tests.support.user_code.parts import own

NORM = "train/gradient_norm"
CLIP, STEPS, BALLAST = 0.05, 4, 2**29
EXPERIMENT = ["batch.shuffle=false", "batch.size=16", f"trainer.max_steps={STEPS}", "trainer.log_every_n_steps=1"]
CLIPPED = [*EXPERIMENT, "trainer.precision=64", f"trainer.gradient_clip_val={CLIP}"]
WHOLE = "batch.slicing=networks"


def plain_norms(accumulated=1, clip=CLIP):
    torch.manual_seed(0)
    model, norms = parts.Plain().double(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number, (inputs, targets) in enumerate(batches(parts.points(64)["train"], 16, STEPS * accumulated), 1):
        (F.cross_entropy(model(inputs.double()), targets) / accumulated).backward()
        if number % accumulated == 0:
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), clip).item())
            optimizer.step()
            optimizer.zero_grad()
    assert min(norms) > CLIP
    return norms


def plain():
    return own("model", parts.Plain), own("data", parts.points, rows=64)


def test_the_norm_is_that_before_clipping_and_has_the_same_bits_on_each_layout(train):
    layouts = [], ddp(2), fsdp(2), parameter_server(1, servers=2)
    first, *others = (train(*plain(), *CLIPPED, *layout) for layout in layouts)
    assert history(first, NORM) == pytest.approx(plain_norms(), abs=ROUNDING)
    assert [history(run, NORM) for run in others] == [history(first, NORM)] * 3
    assert not history(first, "tokens_per_second")
    assert re.search(r"step 2/4 .* \d:\d\d:\d\d left\n", first.stdout)


@pytest.mark.parametrize("slicing", ["batch.slicing=step", WHOLE])
def test_the_norm_is_that_of_all_accumulated_batches(train, slicing):
    run = train(*plain(), *CLIPPED, slicing, "trainer.accumulate_grad_batches=2", "trainer.log_every_n_steps=2")
    assert history(run, NORM) == pytest.approx(plain_norms(2)[1::2], abs=ROUNDING)


@pytest.mark.parametrize("fused", ["false", "true"])
def test_the_norm_is_free_of_the_loss_scale(train, fused):
    run = train(*plain(), *EXPERIMENT, WHOLE, "trainer.precision=16-mixed", f"+optimizer.fused={fused}")
    assert history(run, NORM) == pytest.approx(plain_norms(clip=1e9), rel=0.01)  # float16 has three digits.


class TwoOptimizers(pl.LightningModule):
    """The gradients are 3, which is sparse, and 4."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.table, self.weight = nn.Embedding(2, 1, sparse=True), nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        self.log("peak_memory", 1.0)
        losses = self.table(torch.zeros(3, dtype=torch.int64)).sum(), 4 * self.weight
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(weights, lr=0.1) for weights in (self.table.parameters(), [self.weight])]


def test_each_optimizer_counts_and_a_users_value_keeps_its_name(train):
    run = train(own("model", TwoOptimizers), own("data", parts.points), *EXPERIMENT)
    assert (set(history(run, NORM)), set(history(run, "peak_memory"))) == ({5}, {1})


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("layout", [ddp(2), [WHOLE]], ids=" ".join)
def test_a_gpu_is_not_waited_for_and_each_line_has_its_own_norm(train, simulated_device, tmp_path, layout):
    log = tmp_path / "counts.jsonl"
    settings = ["trainer.max_steps=8", "trainer.validate_every_n_steps=8", "trainer.checkpoint_every_n_steps=3"]
    run = train(GPU, *plain(), *CLIPPED, *settings, *layout, f"+hydra.job.env_set.SIMULATED_CUDA_LOG={log}")
    assert [line["step"] for line in run.records if NORM in line] == list(range(1, 9))
    assert history(run, NORM)[:STEPS] == pytest.approx(plain_norms(), abs=ROUNDING)
    if simulated_device:
        counts = list(map(json.loads, log.read_text().splitlines()))
        sixth = [one for one in counts if one["pid"] == counts[0]["pid"]][5]
        assert sixth["syncs"] == 1, sixth
        assert 0 < run.records[-1]["peak_memory"] < 2**26  # The process itself has hundreds of megabytes.


class Hoards(nn.Linear):
    """For a moment, in the last slice of step 5."""

    def __init__(self):
        super().__init__(1, 2)

    def forward(self, inputs):
        if (inputs == 49).any() and torch.is_grad_enabled():
            torch.ones(BALLAST, dtype=torch.uint8)
        return super().forward(inputs)


def numbered():
    return {"train": TensorDataset(torch.arange(64.0)[:, None], torch.arange(64) % 2)}


@pytest.mark.parametrize("slicing", ["batch.slicing=step", WHOLE])
def test_the_memory_is_that_of_the_largest_replica(train, slicing):
    rows = own("model", Hoards), own("data", numbered), *EXPERIMENT, "batch.size=10", "trainer.max_steps=5"
    *_, before, after = history(train(*rows, slicing, *ddp(2)), "peak_memory")
    assert after - before == pytest.approx(BALLAST, rel=0.1)  # Some of the earlier peak has been freed.


def padded():
    """Each row has 8 positions, and 5 that count."""
    tokens = torch.randint(0, 7, (64, 9), generator=torch.Generator().manual_seed(0))
    return {"train": TensorDataset(tokens[:, :-1], tokens[:, 1:].index_fill(1, torch.arange(3), -100))}


def bigrams():
    return nn.Embedding(7, 7)


@pytest.mark.parametrize("settings", [ddp(2), [WHOLE]], ids=" ".join)
def test_the_tokens_are_those_that_the_loss_counts(train, settings):
    model = own("model", bigrams), own("data", padded), "task=language_model"
    run = train(*model, *EXPERIMENT, "trainer.log_every_n_steps=2", *settings)
    for before, line in pairwise([{"seconds": 0}, *run.records]):
        assert line["tokens_per_second"] * (line["seconds"] - before["seconds"]) == pytest.approx(2 * 16 * 5, rel=1e-4)
    assert len(run.records) == 2
