"""trainer.activation_checkpointing changes no bit. The oracle is the same model in plain PyTorch."""

import copy
import io
import itertools
import random
import weakref
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from runner.engine.assembly.recomputation import COMPILED, checkpoint_blocks
from runner.engine.device.randomness import seed_all
from runner.errors import InputError
from tests.support.layouts import parameter_server
from tests.support.oracle import outcome
from tests.support.runs import ddp
from tests.support.user_code import parts


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, rows):
        return self.layer(rows).tanh()


class Normalised(nn.Sequential):
    def __init__(self):
        super().__init__(spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4), nn.Dropout())


class Drawing(Block):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, rows):
        noise = torch.rand(4, generator=self.generator) + np.random.rand() + random.random()
        return super().forward(rows * noise)


class Counting(Block):
    def __init__(self):
        super().__init__()
        self.calls, self.seen, self.total = 0, [], torch.zeros(())

    def forward(self, rows):
        self.calls += 1
        self.seen.append(None)
        self.total += 1
        return super().forward(rows * self.calls / len(self.seen) ** 2 * self.total.item())


class Quantising(Block):
    """Updates its codebook after using it, unseen by autograd."""

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(4, 4))

    def forward(self, rows):
        outputs = self.layer(rows) @ self.codes
        self.codes.data.mul_(0.5)
        return outputs


class InPlace(Block):
    def forward(self, rows):
        return super().forward(F.dropout(rows, inplace=True)) * 2


class Stack(nn.Sequential):
    def __init__(self, block=Block):
        super().__init__(nn.Linear(4, 4), block(), block())


class Dense(nn.Module):
    """Each block is given a list that grows after it has run."""

    class Joining(Block):
        def forward(self, earlier):
            return super().forward(sum(earlier))

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(self.Joining() for _ in range(3))

    def forward(self, rows):
        features = [rows]
        for block in self.blocks:
            features.append(block(earlier=features))
        return features[-1]


class Toggled(Stack):
    """Runs once frozen and in evaluation mode, as a discriminator does."""

    def forward(self, rows):
        self[2].eval().requires_grad_(False)
        outputs = super().forward(rows)
        self[2].train().requires_grad_(True)
        return super().forward(outputs)


class Penalised(Stack):
    def forward(self, rows):
        outputs = super().forward(rows.requires_grad_())
        return outputs + torch.autograd.grad(outputs.sum(), rows, create_graph=True)[0]


class Transformer(nn.Module):
    def __init__(self, kind):
        import transformers

        super().__init__()
        sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 9}
        more = {"intermediate_size": 8, "attention_dropout": 0.1} if kind == "llama" else {}
        config = transformers.AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=0, **sizes, **more)
        self.network = transformers.AutoModelForCausalLM.from_config(config).train()

    def forward(self, rows):
        return self.network(rows.argsort(), use_cache=True).logits


def checkpointed(model, setting=True, rewritten=()):
    assert checkpoint_blocks(model, setting, lambda: rewritten, pytest.fail)
    return model


def two_steps(make, prepare, computing=nullcontext):
    seed_all(0)
    model, found = prepare(make()), []
    for _ in range(2):
        with computing():
            loss = model(torch.randn(6, 4)).square().sum()
        loss.backward()
        found.append([loss.detach(), torch.rand(()), torch.tensor(np.random.rand() + random.random())])
    return found, {name: weight.grad for name, weight in model.named_parameters()}, model.state_dict()


def assert_same_bits(make, **settings):
    torch.testing.assert_close(
        two_steps(make, checkpointed, **settings), two_steps(make, lambda model: model, **settings), rtol=0, atol=0
    )


@pytest.mark.parametrize("block", [Normalised, Drawing, Counting, Quantising, InPlace])
def test_a_block_with_state_keeps_its_bits(block):
    assert_same_bits(lambda: Stack(block))


@pytest.mark.parametrize("make", [Dense, lambda: Toggled(Normalised), Penalised])
def test_what_a_model_does_around_its_blocks_keeps_its_bits(make):
    assert_same_bits(make)


def test_autocast_keeps_its_bits():
    assert_same_bits(lambda: Stack(Normalised), computing=lambda: torch.autocast("cpu", torch.bfloat16))


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_transformer_with_a_cache_of_keys_and_values_keeps_its_bits(kind):
    pytest.importorskip("transformers")
    assert_same_bits(lambda: Transformer(kind))


def test_a_block_that_rewrites_its_weights_runs_once():
    class Shrinking(Block):
        def forward(self, rows):
            self.layer.weight.data.mul_(0.5)
            return super().forward(rows)

    actual = two_steps(
        lambda: Stack(Shrinking), lambda model: checkpointed(model, True, dict(model.named_parameters()))
    )
    torch.testing.assert_close(actual, two_steps(lambda: Stack(Shrinking), lambda model: model), rtol=0, atol=0)


@pytest.mark.parametrize(("prepare", "kept"), [(checkpointed, False), (lambda model: model, True)])
def test_the_activations_inside_a_block_are_freed(prepare, kept):
    storages = []

    class Deep(Block):
        def forward(self, rows):
            hidden = super().forward(rows)
            storages.append(weakref.ref(hidden.untyped_storage()))
            return self.layer(hidden)

    loss = prepare(Stack(Deep))(torch.randn(6, 4)).sum()

    assert [storage() is not None for storage in storages] == [kept, kept]
    loss.backward()


def test_a_copy_has_its_own_weights_and_a_pickle_needs_no_lockstep():
    model, rows, file = checkpointed(Stack()), torch.randn(6, 4), io.BytesIO()
    expected, copied = model(rows), copy.deepcopy(model)
    torch.save(model, file)
    nn.init.zeros_(model[1].layer.weight)

    assert b"runner.engine.assembly.recomputation" not in file.getvalue()
    for other in (copied, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(other(rows), expected)


def test_a_block_that_cannot_be_repeated_is_named():
    clock = itertools.count(1)

    class Timed(Block):
        def forward(self, rows):
            return super().forward(rows * next(clock))

    with pytest.raises(InputError, match=r"2 gives different values .*\n.* without Timed"):
        checkpointed(Stack(Timed))(torch.randn(6, 4)).sum().backward()

    model, rows = checkpointed(Stack()), torch.randn(6, 4)
    loss = model[1](rows).sum()
    rows += 1
    with pytest.raises(InputError, match="1 has an input that is changed in place"):
        loss.backward()


@pytest.mark.slow
def test_a_compiled_model_has_the_right_gradients_and_is_not_exact(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))  # It needs no C++ compiler.
    reasons = []

    def compiled(model):
        checkpoint_blocks(model, True, tuple, reasons.append)
        model.compile()
        return model

    # The compiler's own form of BatchNorm rounds in other places.
    torch.testing.assert_close(
        two_steps(lambda: Stack(Normalised), compiled), two_steps(lambda: Stack(Normalised), lambda model: model)
    )
    assert set(reasons) == {COMPILED}


class Synchronised(pl.LightningModule):
    """Its slices meet inside each block, and so again in the backward pass."""

    def __init__(self):
        super().__init__()
        self.stack = nn.SyncBatchNorm.convert_sync_batchnorm(Stack(Normalised))

    def training_step(self, batch):
        return F.cross_entropy(self.stack(batch[0]), batch[1])


ON = "trainer.activation_checkpointing=true"
RESNET = ["model=resnet", "model.channels=[2,4]", "model.blocks=1", "trainer.max_steps=3", "debug.eval_slices=1"]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_one_fingerprint_on_every_strategy(train, device):
    experiment = [
        *RESNET,
        "batch.size=16",
        "batch.slices=2",
        "trainer.precision=bf16-mixed",
        f"trainer.accelerator={device}",
    ]
    expected = outcome(train(*experiment))
    for layout in (ddp(2), parameter_server(1), ["strategy=fsdp", "trainer.nodes=2"]):
        run = train(*experiment, *layout, ON)
        assert (outcome(run), run.summary["exact"]) == (expected, True), layout


@pytest.mark.slow
def test_slices_that_meet_keep_their_bits_across_a_resume(train, command):
    experiment = [parts.own("model", Synchronised), parts.own("data", parts.points), "batch.size=8", "batch.slices=4"]
    experiment += ["trainer.precision=64"]
    begun = train(*experiment, "trainer.max_steps=2")
    resumed = command(f"resume={begun.folder}", "trainer.max_steps=4", ON, *ddp(2), folder=begun.folder)

    assert (resumed.fingerprint, resumed.summary["exact"]) == (
        train(*experiment, "trainer.max_steps=4").fingerprint,
        True,
    )


@pytest.mark.slow
def test_a_setting_that_finds_no_block_is_reported(train):
    assert "has no effect" in train("model=linear", "trainer.max_steps=1", ON).output
    assert "Did you mean Linear?" in train("model=linear", "trainer.activation_checkpointing=[Liner]", code=2).stderr
