"""A sharded model ends with the bits of one device, or the run says why it cannot."""

import random
import re
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch

from tests.support import pretrained
from tests.support.devices import GPU
from tests.support.layouts import fsdp
from tests.support.runs import ddp
from tests.support.user_code import sharded_parts, zoo
from tests.support.user_code.parts import Buffered, Plain, callbacks, choice, own, points
from tests.support.user_code.sharded_parts import Tangled

pytestmark = pytest.mark.slow

STEPS = ["trainer.max_steps=3", "batch.size=16", "optimizer=adamw", "trainer.gradient_clip_val=0.1"]


def text():
    Path("words.txt").write_text(" ".join(random.Random(0).choices(pretrained.WORDS[5:], k=600)))
    return ["data=text", "data.path=words.txt", "data.context=8"]


def gpt():
    return [*text(), "model=gpt", "model.width=14", "model.heads=2", "model.dropout=0.1"]


def hugging_face():
    return [*text(), "model=huggingface", f"model.name={pretrained.tiny_gpt2('tiny', dropout=0.1)}"]


def lora():
    return [*hugging_face(), "model.lora.r=2", "model.lora.dropout=0.1"]


def cnn():
    return ["model=cnn", "model.batch_norm=true"]


def tangled(**arguments):
    """An epoch ends with 2 rows, and validation has 2 slices, so a third replica is idle in both."""
    model, data = own("model", Tangled, **arguments), own("data", points, rows=34)
    return [model, data, "batch.size=16", "batch.eval_rows=6", "batch.slicing=step", "trainer.max_epochs=2"]


def outcome(run):
    assert run.summary["exact"], run.summary["inexact_because"]
    return run.fingerprint, run.metrics


@pytest.mark.parametrize("model", [gpt, hugging_face, lora, cnn])
def test_one_fingerprint_on_every_size(train, model):
    experiment = [*model(), *STEPS]
    expected = outcome(train(*experiment))
    for layout in (ddp(3), fsdp(2), fsdp(3), [*fsdp(5), "trainer.activation_checkpointing=true"]):
        assert outcome(train(*experiment, *layout)) == expected, layout


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "backend"),
    [
        pytest.param(gpt, "nccl", marks=pytest.mark.check_gpu),
        *[(gpt, "gloo"), (hugging_face, "nccl"), (lora, "nccl"), (lora, "gloo"), (cnn, "nccl"), (cnn, "gloo")],
        (hugging_face, "gloo"),
    ],
)
def test_one_fingerprint_on_gpus(train, command, model, backend):
    experiment, sharded = [*model(), *STEPS, GPU], ["strategy=fsdp", f"strategy.backend={backend}"]
    half = train(*experiment, *sharded, "trainer.devices=3", "trainer.max_steps=2")
    whole = command(f"resume={half.folder}", "trainer.devices=2", "trainer.max_steps=3", folder=half.folder)
    assert outcome(whole) == outcome(train(*experiment))


@pytest.mark.parametrize("units", ["null", "[Linear,Block]"])
def test_a_tangled_model(train, units):
    experiment = [*tangled(), "trainer.gradient_clip_val=0.5", "trainer.accumulate_grad_batches=2"]
    if "Linear" in units:  # The step reads the head's weight, which is then a unit's.
        assert "strategy.units=[]" in train(*experiment, *fsdp(2), f"strategy.units={units}", code=2).stderr
    else:
        assert outcome(train(*experiment, *fsdp(3))) == outcome(train(*experiment))


def test_hooks_that_change_weights_and_a_resume(train, command):
    nodes = {
        "meddles": {"_target_": f"{sharded_parts.__name__}.Meddles"},
        "ema": {"_target_": "pytorch_lightning.callbacks.EMAWeightAveraging", "decay": 0.5},
        "saves": {"_target_": "pytorch_lightning.callbacks.ModelCheckpoint", "filename": "own"},
    }
    experiment = [*tangled(), choice("callbacks", nodes)]
    expected, half = train(*experiment), train(*experiment, *fsdp(3), "trainer.max_epochs=1")
    whole = command(f"resume={half.folder}", "trainer.nodes=2", "trainer.max_epochs=2", folder=half.folder)

    assert outcome(whole) == outcome(expected)
    logs = ["".join(path.read_text() for path in sorted(run.folder.glob("logs/*"))) for run in (whole, expected)]
    assert re.findall("sampled.*", logs[0])[-1] == re.findall("sampled.*", logs[1])[-1]
    saved = Tangled.load_from_checkpoint(next(whole.folder.rglob("own*.ckpt")))
    assert isinstance(saved, pl.LightningModule)
    torch.testing.assert_close(saved.state_dict(), expected.weights, rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", [sharded_parts.Lars, zoo.Langevin])
def test_an_optimizer_that_looks_at_whole_tensors(train, optimizer):
    experiment = [own("model", Plain), own("data", points), own("optimizer", optimizer, lr=0.1), *STEPS[:2]]
    assert outcome(train(*experiment, *fsdp(3))) == outcome(train(*experiment))


def test_a_weight_that_the_step_writes_to_is_kept_whole(train):
    experiment = [own("model", zoo.Teacher, how="data"), own("data", zoo.rows), *STEPS[:2], "batch.slicing=step"]
    assert outcome(train(*experiment, *fsdp(2), "strategy.units=[]")) == outcome(train(*experiment))


def test_an_optimizer_that_rounds_by_position_is_named(train):
    experiment = [own("model", Plain), own("data", points), *STEPS, "optimizer.fused=true"]
    run = train(*experiment, *fsdp(2))
    if run.summary["exact"]:  # On a processor whose scalar and vector kernels agree.
        assert run.fingerprint == train(*experiment).fingerprint
    else:
        assert "AdamW rounds a shard of float32 unlike a whole tensor; set optimizer.fused=false" in run.output


def test_an_optimizer_that_cannot_update_shards_is_refused(train):
    run = train(own("model", Plain), own("data", points), own("optimizer", torch.optim.LBFGS, lr=1), *fsdp(2), code=2)
    assert re.search(r"lbfgs.py, line \d+, cannot work on a sharded tensor", run.stderr)


def test_fast_differs_only_by_rounding(train):
    experiment = [own("model", Plain), own("data", points, rows=33), *STEPS, "trainer.precision=64", "parity=fast"]
    # Only the order of float64 sums differs.
    torch.testing.assert_close(train(*experiment, *fsdp(2)).weights, train(*experiment).weights, rtol=0, atol=1e-10)


def test_a_gradient_that_is_not_finite_is_blamed_on_its_slice(train):
    run = train(*tangled(fault="infinite gradient"), *fsdp(2), code=1)
    assert "The gradient of head.bias is not finite at step 2, in slice 0 on replica 0" in run.stderr


def test_a_hook_that_reads_a_weight_on_one_replica_is_named_at_once(train):
    reads = choice("callbacks", {"reads": {"_target_": f"{sharded_parts.__name__}.ReadsOnOneReplica"}})
    run = train(*tangled(), reads, *fsdp(2), code=1)
    assert "replica 0 waits to read part of a sharded tensor" in run.stderr


def test_a_write_that_would_be_lost_is_refused(train):
    writes = choice("callbacks", {"writes": {"_target_": f"{sharded_parts.__name__}.WritesToARow"}})
    assert "Assign to that part instead" in train(*tangled(), writes, *fsdp(2), code=2).stderr


def test_stochastic_weight_averaging(train):
    averaging = callbacks(StochasticWeightAveraging={"swa_lrs": 0.05, "swa_epoch_start": 1, "annealing_epochs": 1})
    experiment = [own("model", Buffered), own("data", points), averaging, "batch.slices=2", "trainer.max_epochs=3"]
    experiment += ["batch.slicing=step"]
    assert outcome(train(*experiment, *fsdp(2))) == outcome(train(*experiment))


def test_a_wrong_unit_is_refused_with_the_nearest(train):
    assert "Did you mean Block?" in train(*tangled(), *fsdp(1), "strategy.units=[Blok]", code=2).stderr


def test_verify_compares_each_slices_gradients(command):
    run = command("verify", *tangled(), *fsdp(2), "trainer.accelerator=cpu")
    assert re.search(r"fsdp, 2 replicas +agrees", run.stdout)
