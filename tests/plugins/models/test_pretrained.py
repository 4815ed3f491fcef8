"""The defaults for pretrained weights, and exports that behave in transformers as their runs did."""

import csv
import json
from importlib.util import find_spec

import pytest
import torch

from runner.config.composition.compose import Composer
from runner.contracts import Export
from runner.migrations.jobs import keep_earlier_recipe
from runner.plugins.models.huggingface import HuggingFace
from runner.plugins.tasks.language_model import LanguageModel
from tests.support import chats, pretrained
from tests.support.chats import json_lines, turns
from tests.support.runs import ddp

pytestmark = pytest.mark.skipif(not find_spec("peft"), reason="needs the extra huggingface")

LORA = {"r": 2, "alpha": 8, "dropout": 0.0, "target_modules": None}


def job(*overrides):
    composer = Composer()
    return composer.job(composer.compose(["logger=none", "model=huggingface", "model.name=any", *overrides]))


@pytest.mark.parametrize(
    ("overrides", "name", "lr"),
    [
        ([], "AdamW", 5e-5),
        (["model.lora.r=8"], "AdamW", 2e-4),
        (["optimizer.lr=0.003"], "AdamW", 0.003),
        (["optimizer=adamw"], "AdamW", 0.001),
        (["optimizer=sgd"], "SGD", 0.1),
        (["optimizer.momentum=0.9"], "SGD", 0.1),
    ],
)
def test_the_optimizer_suits_pretrained_weights_unless_it_is_chosen(overrides, name, lr):
    optimizer = job(*overrides).config["optimizer"]

    assert (optimizer["_target_"], optimizer["lr"]) == (f"torch.optim.{name}", lr)


@pytest.mark.parametrize(
    ("overrides", "then"),
    [
        ([], ["optimizer=sgd"]),
        (["optimizer.lr=0.003"], ["optimizer=sgd", "optimizer.lr=0.003"]),
    ],
)
def test_the_command_of_a_stored_run_keeps_its_optimizer(overrides, then):
    earlier, again = job(*then).config, job(*overrides)
    del earlier["model"]["balancing_loss"]
    keep_earlier_recipe(again, earlier)

    assert again.config["optimizer"] == earlier["optimizer"] and not again.config["model"]["balancing_loss"]


@pytest.mark.slow
def test_a_chat_model_is_tuned_alike_on_two_replicas_and_its_export_answers_and_stops(train, command, tmp_path):
    """The base ends a text with </s>, and its template ends a turn with <|end|>."""
    from transformers import pipeline

    rows = [turns("a", "yes"), turns("b", "no")]
    settings = ["model=huggingface", f"model.name={chats.chat_model(tmp_path / 'base')}", "data=conversations"]
    settings += [f"data.path={json_lines(tmp_path / 'chats.jsonl', rows)}", "data.val_size=0", "data.test_size=0"]
    settings += ["optimizer.lr=0.02", "batch.size=2", "batch.slices=2", "trainer.max_steps=40"]
    one, two = train(*settings), train(*settings, *ddp(2))
    command("export", two.folder, "tuned")
    answer = pipeline("text-generation", "tuned", device="cpu")

    assert one.fingerprint == two.fingerprint and "optimizer=adamw" in one.output
    for row in rows:
        assert answer(row["messages"][:1], do_sample=False, max_new_tokens=20)[0]["generated_text"] == row["messages"]


@pytest.mark.parametrize("merge", [False, True])
def test_an_adapter_carries_the_token_that_ends_a_turn(tmp_path, merge):
    from transformers import AutoTokenizer, GenerationConfig

    base, task = str(chats.chat_model(tmp_path / "base")), LanguageModel.__new__(LanguageModel)
    model = HuggingFace((8,), 10, task, base, None, [], lora=LORA)
    told = model.save_for_export(Export(tmp_path / "out", merge, None, {"stop_tokens": [3]}))

    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [3, 1]
    assert AutoTokenizer.from_pretrained(tmp_path / "out").eos_token == "<|end|>"
    assert ("eos_token_id=[3, 1]" in told) != merge


def test_the_adapter_of_a_regression_holds_the_targets_units(tmp_path):
    from peft import PeftModel
    from transformers import AutoConfig, AutoModelForSequenceClassification

    base, out, units = pretrained.tiny_bert(tmp_path / "base"), tmp_path / "out", {"mean": 1000.0, "scale": 50.0}
    model = HuggingFace(None, 1, None, str(base), None, [], lora=LORA).eval()
    expected = model(["late"]) * 50 + 1000
    model.save_for_export(Export(out, False, None, {}, "regression", units))
    config = AutoConfig.from_pretrained(out / "base_config")
    loaded = PeftModel.from_pretrained(AutoModelForSequenceClassification.from_pretrained(base, config=config), out)

    torch.testing.assert_close(loaded(**model.tokenizer(["late"], return_tensors="pt")).logits, expected)
    assert not units and config.problem_type == "regression"


@pytest.mark.slow
def test_a_mixture_of_experts_has_the_losses_of_transformers(train, tmp_path):
    from transformers import AutoModelForCausalLM, MixtralConfig

    words, rows = chats.tokenizer(), chats.PAIRS[:4]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_local_experts": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3}
    config = MixtralConfig(vocab_size=len(words), output_router_logits=True, router_aux_loss_coef=0.5, **sizes, **heads)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(tmp_path / "base")
    words.save_pretrained(tmp_path / "base")
    settings = ["model=huggingface", f"model.name={tmp_path / 'base'}", "data=conversations", "data.test_size=0"]
    settings += [f"data.path={json_lines(tmp_path / 'rows.jsonl', chats.PAIRS[:4])}", "batch.size=4", "batch.slices=2"]
    settings += [f"data.val_path={json_lines(tmp_path / 'val.jsonl', chats.PAIRS[4:6])}", "trainer.max_steps=2"]
    run = train(*settings, "optimizer=sgd", "trainer.log_every_n_steps=1", "trainer.generation.tokens=2")

    tokens = [words(row["prompt"] + row["completion"])["input_ids"] for row in rows]
    longest, asked = max(map(len, tokens)), [len(words(row["prompt"])["input_ids"]) for row in rows]
    inputs = torch.tensor([row + [1] * (longest + 1 - len(row)) for row in tokens])
    places, lengths = torch.arange(longest + 1), torch.tensor(list(map(len, tokens)))[:, None]
    labels = inputs.masked_fill((places < torch.tensor(asked)[:, None]) | (places > lengths), -100)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(2):  # The last token is only a target, so it is routed nowhere.
        optimizer.zero_grad()
        (loss := model(input_ids=inputs, attention_mask=places < lengths, labels=labels).loss).backward()
        optimizer.step()
        losses.append(loss.item())

    # float32, summed in another order.
    assert [record["train/loss"] for record in run.records] == pytest.approx(losses, rel=1e-4)


@pytest.mark.slow
def test_an_exported_regression_predicts_in_the_targets_units(train, command, tmp_path):
    from transformers import pipeline

    words = pretrained.WORDS[5:]
    rows = [(f"my {a} is {b} {c} card", 1000 + 50 * len(a + b)) for a in words for b in words for c in words[:2]]
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "price"), *rows])
    settings = ["model=huggingface", f"model.name={pretrained.tiny_bert(tmp_path / 'base')}", "task=regression"]
    run = train(
        *settings, "data=table", "data.path=rows.csv", "data.target=price", "batch.size=8", "trainer.max_steps=1"
    )
    command("evaluate", run.folder, "data.path=rows.csv", "--predictions", "rows.jsonl")
    told = command("export", run.folder, "out").output
    expected = [json.loads(line)["prediction"] for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    found = pipeline("text-classification", "out", device="cpu")([text for text, _ in rows])

    assert [one["score"] for one in found] == pytest.approx(expected, rel=1e-5) and "standardised" not in told
