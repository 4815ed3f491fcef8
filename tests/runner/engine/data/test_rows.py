"""Rows without a label, rows that are mappings, and models that return more than a prediction."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from tests.support import pretrained
from tests.support.oracle import ROUNDING
from tests.support.runs import ddp
from tests.support.user_code import generative
from tests.support.user_code.generative import LABELS, PIXELS, POINTS, Coder, Named, code_loss, coder_loss

PARTS = generative.__name__
WHOLE = ["trainer.precision=64", "batch.size=32", "batch.shuffle=false", "trainer.max_steps=3"]


def coder(form, returns, loss=None):
    parts = [f"data._target_={PARTS}.rows", f"+data.form={form}", f"model._target_={PARTS}.Coder"]
    return [*parts, f"+model.returns={returns}", *WHOLE, *([f"task.loss._target_={PARTS}.{loss}"] if loss else [])]


def assert_plain_loop(run, make_model, loss_of, groups=lambda model: model.parameters()):
    torch.manual_seed(0)
    model = make_model().double()
    optimizer = torch.optim.SGD(groups(model), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    torch.testing.assert_close(dict(run.weights), dict(model.state_dict()), rtol=0, atol=ROUNDING)
    return model


def test_a_row_without_a_label_is_its_own_target(train):
    run = train(*coder("tensor", "tensor"))
    model = assert_plain_loop(run, Coder, lambda model: F.mse_loss(model(POINTS), POINTS))
    assert run.metrics["val/mae"] == pytest.approx(F.l1_loss(model(POINTS), POINTS).item())
    assert "compares the model's output with its input" in run.stderr


@pytest.mark.parametrize("form,returns,loss", [("single", "tuple", "coder_loss"), ("pair", "loss", None)])
def test_a_generative_model_trains_as_in_a_plain_loop(train, form, returns, loss):
    run = train(*coder(form, returns, loss))
    model = assert_plain_loop(run, lambda: Coder("tuple"), lambda model: coder_loss(model(POINTS), POINTS))
    assert run.metrics["val/loss"] == pytest.approx(coder_loss(model(POINTS), POINTS).item())
    assert set(run.metrics) == {"val/loss", "val/samples", *(() if loss else ["val/spread"])}
    assert run.summary["best"]["step"] == 3


def test_metrics_score_the_first_of_several_outputs(train):
    run = train(*coder("pair", "code", "code_loss"))
    model = assert_plain_loop(run, lambda: Coder("code"), lambda model: code_loss(model(POINTS), LABELS))
    assert run.metrics["val/accuracy"] == (model(POINTS)[0].argmax(1) == LABELS).double().mean().item()


def test_outputs_that_no_loss_takes_are_refused_before_training(train):
    run = train(*coder("tensor", "noise"), code=2)
    assert "task.loss._target_" in run.stderr and not run.folder.exists()
    assert "would have no effect" in train(*coder("pair", "loss"), "task.class_weights=[1,2]", code=2).stderr


def test_a_mapping_becomes_keyword_arguments(train):
    run = train(f"data._target_={PARTS}.rows", "+data.form=mapping", f"model._target_={PARTS}.Named", *WHOLE)
    assert_plain_loop(run, Named, lambda model: F.cross_entropy(model(POINTS, POINTS[:, 1:2]), LABELS))
    assert run.summary["slicing"] == "step" and "does not get the rows' id" in run.stderr


def token_rows():
    rows = [{"input_ids": row, "labels": row} for row, _ in pretrained.windows()["val"]]
    return {"train": rows, "val": rows}


@pytest.mark.slow
def test_a_transformers_model_gets_its_labels_and_shifts_them_itself(train, tmp_path):
    from transformers import GPT2LMHeadModel

    folder, tokens = pretrained.tiny_gpt2(tmp_path / "gpt2"), pretrained.windows()["val"].tensors[0]
    model = ["model._target_=transformers.GPT2LMHeadModel.from_pretrained", f"+model._args_=[{folder}]"]
    run = train(*model, "data._target_=tests.runner.engine.data.test_rows.token_rows", *WHOLE, "batch.size=8")
    # transformers computes its loss in float32.
    first = GPT2LMHeadModel.from_pretrained(folder)(tokens, labels=tokens).loss.item()
    assert run.records[0]["train/loss"] == pytest.approx(first, rel=1e-5)
    assert "val/accuracy" not in run.metrics


def test_a_diffusion_model_keeps_its_images_and_its_callbacks_metric(train, command, tmp_path):
    callbacks = ["callbacks=ema", f"callbacks.sampling._target_={PARTS}.Sampling"]
    one, two = (train(*coder("pair", "noise", "noise_loss"), *callbacks, *layout) for layout in ([], ddp(2)))
    assert one.fingerprint == two.fingerprint and one.summary["exact"] and "val/accuracy" not in one.metrics
    for run in (one, two):
        images = {file.name: np.asarray(Image.open(file)) for file in run.folder.glob("images/step-000000002-*")}
        assert images.pop("step-000000002-grey-0.png").tolist() == [[0, 255]]
        assert np.array_equal(list(images.values()), [PIXELS] * 2)

    command("evaluate", one.folder, "--json", "scores.json", "--predictions", "rows.jsonl")
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["fingerprint"] == one.fingerprint
    assert scores["metrics"]["val/size"] == pytest.approx(one.weights["decoder.weight"].norm().item())
    assert (tmp_path / "ends.txt").read_text() == "end\n" * 2
    assert list(json.loads((tmp_path / "rows.jsonl").read_text().splitlines()[0])) == ["row", "output_0", "output_1"]


GROUPS = "optimizer.groups=[{match:'*.bias',lr:0.5},{match:'encoder.*',lr:0.01,weight_decay:0.3}]"


def test_optimizer_groups_have_their_own_settings(train, command):
    def groups(model):
        encoder = {"params": [model.encoder.weight], "lr": 0.01, "weight_decay": 0.3}
        return [
            {"params": [model.encoder.bias, model.decoder.bias], "lr": 0.5},
            encoder,
            {"params": [model.decoder.weight]},
        ]

    run = train(*coder("tensor", "tensor"), GROUPS, "trainer.max_steps=2")
    run = command(f"resume={run.folder}", "trainer.max_steps=3", folder=run.folder)
    assert_plain_loop(run, Coder, lambda model: F.mse_loss(model(POINTS), POINTS), groups)
    assert {record["lr"] for record in run.records} == {0.1}


@pytest.mark.slow
def test_optimizer_groups_are_scaled_and_have_one_fingerprint(train):
    settings = [*coder("tensor", "tensor"), "batch.slices=4"]
    halved = [GROUPS.replace("0.5", "0.25").replace("0.01", "0.005"), "optimizer.lr=0.05", "batch.size=16"]
    scaled = [*halved, "batch.slices=2", "scaling=linear", "scaling.factor=2", "scaling.warmup_steps=0"]
    layouts = [scaled, [GROUPS, "strategy=fsdp", "trainer.nodes=2"]]
    layouts.append([GROUPS, "strategy=parameter_server", "strategy.servers=2", "trainer.nodes=2"])
    assert len({train(*settings, *layout).fingerprint for layout in layouts}) == 1


@pytest.mark.parametrize(
    "groups,message",
    [
        ("{match:'backbone.*',lr:1}", "matches no parameter.\nIt must match a whole name, as these do: encoder.*"),
        ("{match:'*',lr:1},{match:'*.bias',lr:2}", "Put it first"),
        ("{match:'*',weight_deca:1}", "weight_decay?"),
        ("{match:'*',lr:-1}", "optimizer.groups.0.lr=-1 is not valid"),
        ("{lr:1}", "a list of patterns"),
    ],
)
def test_a_wrong_optimizer_group_is_refused(train, groups, message):
    assert message in train(*coder("tensor", "tensor"), f"optimizer.groups=[{groups}]", code=2).stderr
