"""Adapters against plain transformers and peft, on tiny models in folders."""

import json
import shutil
from contextlib import chdir
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import runner
from runner.config.identity import flattened
from runner.contracts import Export
from runner.errors import InputError
from runner.plugins.models.huggingface import HuggingFace
from runner.plugins.tasks.language_model import LanguageModel
from runner.records.checks.facts import pinned
from tests.conftest import with_test_defaults
from tests.support import pretrained
from tests.support.devices import GPU
from tests.support.resume_parts import resume
from tests.support.runs import ddp, in_this_process
from tests.support.user_code import graph_parts
from tests.support.user_code.parts import callbacks, choice, own

pytestmark = pytest.mark.skipif(not find_spec("peft"), reason="needs the extra huggingface")

LORA = {"r": 2, "alpha": 6, "dropout": 0.0, "target_modules": None}
TOKENS = pretrained.windows()["train"].tensors[0]
TEXTS = ["late", "my card is lost"]


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return pretrained.tiny_gpt2(tmp_path_factory.mktemp("gpt2"))


def language_model(name, freeze=(), **lora):
    torch.manual_seed(0)
    return HuggingFace((8,), 10, LanguageModel.__new__(LanguageModel), str(name), None, freeze, lora=LORA | lora)


def as_if_trained(model):
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.add_(torch.randn_like(weight) / 4)
    return model.eval()


def experiment(base, *overrides):
    lora = ["model=huggingface", f"model.name={base}", "model.lora.r=2", "model.lora.alpha=6"]
    steps = ["optimizer=adamw", "optimizer.lr=0.01", "batch.size=8", "batch.slices=2", "trainer.log_every_n_steps=1"]
    return [*lora, own("data", pretrained.windows), "task=language_model", *steps, *overrides]


@pytest.fixture(scope="module")
def trained(zygote, tmp_path_factory):
    """Four steps, with a base of its own in the folder beside it."""
    folder = tmp_path_factory.mktemp("lora") / "run"
    with chdir(folder.parent):
        settings = experiment(pretrained.tiny_gpt2(folder.parent / "base"), "trainer.max_steps=4")
        return in_this_process(with_test_defaults(settings, folder), folder).expect(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_the_state_is_the_adapter_and_the_hash(gpt2, dtype, tmp_path):
    model, fresh = as_if_trained(language_model(gpt2)).to(dtype), language_model(gpt2).to(dtype).eval()
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    state = torch.load(tmp_path / "weights.pt", weights_only=True)
    fresh.load_state_dict(state)

    assert [name for name in state if "lora_" not in name] == ["base_model_hash"] and len(state) == 1 + 2 * 2
    assert torch.equal(fresh(TOKENS), model(TOKENS))


def test_a_base_weight_that_changed_is_stored_and_needs_a_merge(gpt2, tmp_path):
    model, fresh = as_if_trained(language_model(gpt2)), language_model(gpt2).eval()
    model.network.transformer.ln_f.weight.data[0] += 1e-6
    fresh.load_state_dict(model.state_dict())

    assert torch.equal(fresh.network.transformer.ln_f.weight, model.network.transformer.ln_f.weight)
    with pytest.raises(InputError, match=r"ln_f\.weight.*--merge"):
        fresh.save_for_export(Export(tmp_path, False, None, {}))


@pytest.mark.parametrize("change", ["weights", "config", "vocabulary", "place"])
def test_an_adapter_fits_its_own_base_alone(gpt2, change, tmp_path):
    other = shutil.copytree(gpt2, tmp_path / "other")
    if change == "weights":
        pretrained.tiny_gpt2(other, seed=1)
    elif change == "config":
        config = json.loads((other / "config.json").read_text())
        (other / "config.json").write_text(json.dumps({**config, "activation_function": "relu"}))
    elif change == "vocabulary":
        (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace('"late"', '"early"'))
    state, model = language_model(gpt2).state_dict(), language_model(other)

    if change == "place":
        assert not model.load_state_dict(state).missing_keys
    else:
        with pytest.raises(InputError, match="The base model has changed"):
            model.load_state_dict(state)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target_modules": ["c_attn", "c_prj"]}, "Did you mean c_proj"),
        ({"target_modules": ["ln_f"]}, "cannot adapt this model(.|\n)*c_attn"),
        ({"target_modules": "(c_attn"}, "cannot adapt this model"),
        ({"freeze": ["transformer"]}, "nothing to train"),
    ],
)
def test_wrong_settings_are_refused(gpt2, settings, message):
    with pytest.raises(InputError, match=message):
        language_model(gpt2, **settings)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("targets", ["c_fc", "all-linear", ["lm_head"], ["wte", "c_attn"]])
def test_a_merged_export_keeps_the_logits_even_of_tied_layers(gpt2, targets, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = as_if_trained(language_model(gpt2, target_modules=targets))
    expected = model(TOKENS)
    model.save_for_export(Export(tmp_path, True, None, {"chat_template": "{{ messages }}"}))

    # float32, with the adapter's product taken in another order.
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded(TOKENS).logits, expected, rtol=0, atol=1e-4)
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == "{{ messages }}"


@pytest.mark.parametrize(
    ("rank", "merge", "freeze", "has_other_head"),
    [(0, False, [], False), (2, False, [], False), (2, True, ["classifier"], False), (2, False, [], True)],
)
def test_a_classifier_is_exported_with_its_labels_and_every_new_layer(rank, merge, freeze, has_other_head, tmp_path):
    from peft import PeftModel
    from transformers import AutoConfig, AutoTokenizer
    from transformers import AutoModelForSequenceClassification as Classifier

    base, out = pretrained.tiny_bert(tmp_path / "base"), tmp_path / "out"
    if has_other_head:
        Classifier.from_pretrained(base, num_labels=2).save_pretrained(base)
    model, fresh = (HuggingFace(None, 3, None, str(base), 5, freeze, lora=LORA | {"r": rank}) for _ in range(2))
    expected = as_if_trained(model)(TEXTS)
    fresh.eval().load_state_dict(model.state_dict())  # It drew another head and pooler.
    fresh.save_for_export(Export(out, merge, ["a", "b", "c"], {}))
    if rank and not merge:
        config = AutoConfig.from_pretrained(out / "base_config")
        loaded = PeftModel.from_pretrained(
            Classifier.from_pretrained(base, config=config, ignore_mismatched_sizes=True), out
        )
    else:
        loaded = Classifier.from_pretrained(out)
    tokens = AutoTokenizer.from_pretrained(out)(TEXTS, padding=True, truncation=True, return_tensors="pt")

    torch.testing.assert_close(loaded(**tokens).logits, expected, rtol=0, atol=1e-5 if merge else 0)
    assert loaded.config.id2label == {0: "a", 1: "b", 2: "c"}


def test_unused_lora_settings_count_as_absent_but_in_a_model_of_the_user():
    lora = {"lora": {"r": 0, "alpha": 8.0}}

    assert flattened({"model": {"_target_": "runner.a", **lora}}) == {"model._target_": "runner.a"}
    assert flattened({"model": {"_target_": "mine.a", **lora}})["model.lora.alpha"] == 8


@pytest.mark.parametrize(
    ("name", "revision", "expected"), [("a/b", None, "c0"), ("a/b", "v2", "v2"), ("c", None, None)]
)
def test_a_stored_run_goes_back_to_its_revision(name, revision, expected):
    summary = {"base_model": {"name": "a/b", "revision": "c0", "hash": "00"}}

    assert pinned({"name": name, "revision": revision}, summary)["revision"] == expected


@pytest.mark.slow
def test_the_losses_are_those_of_a_plain_peft_loop(trained):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(trained.folder.parent / "base")
    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=6, fan_in_fan_out=True)).train()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=trained.config["optimizer"]["weight_decay"])
    inputs, targets = pretrained.windows()["train"].tensors
    losses = []
    for _ in range(4):  # The one batch again and again, so that only the adapter can move the loss.
        loss = F.cross_entropy(model(input_ids=inputs).logits.flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    assert losses[-1] < losses[0] - 0.01
    # float32, and two slices against one batch.
    assert [record["train/loss"] for record in trained.records] == pytest.approx(losses, rel=1e-5)


@pytest.mark.slow
def test_the_export_loads_in_peft_with_the_same_logits(trained, command):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM, AutoTokenizer

    command("export", trained.folder, "adapter")
    command("export", trained.folder, "merged", "--merge")
    logits = AutoPeftModelForCausalLM.from_pretrained("adapter")(input_ids=TOKENS).logits
    loss = F.cross_entropy(logits.flatten(0, 1), pretrained.windows()["val"].tensors[1].flatten())

    assert torch.equal(logits, runner.load(trained.folder)(TOKENS))
    assert loss.item() == pytest.approx(trained.metrics["val/loss"], rel=1e-6)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("merged")(TOKENS).logits, logits, rtol=0, atol=1e-5)
    assert AutoTokenizer.from_pretrained("adapter").tokenize("my card") == ["my", "card"]
    assert not Path("adapter/model.safetensors").exists()


@pytest.mark.slow
def test_a_model_is_loaded_where_its_data_is_not(trained, monkeypatch):
    expected = runner.load(trained.folder)(TOKENS)
    monkeypatch.delattr(pretrained, "windows")

    assert torch.equal(runner.load(trained.folder)(TOKENS), expected)


@pytest.mark.slow
def test_every_command_says_that_the_base_has_changed(trained, command):
    base = trained.folder.parent / "base"
    pretrained.tiny_gpt2(base, seed=1)
    try:
        assert "The base model has changed" in resume(command, trained, "trainer.max_steps=5", code=2).stderr
        assert "The base model has changed" in command("evaluate", trained.folder, code=2).stderr
        assert "The base model has changed" in command("export", trained.folder, "out", code=2).stderr
        assert "Different base model" in command("rerun", trained.folder, "hydra.run.dir=again", code=1).stdout
        assert "model (hash)" in command("compare", trained.folder, "again").stdout
        with pytest.raises(InputError, match="The base model has changed"):
            runner.load(trained.folder)
    finally:
        pretrained.tiny_gpt2(base)
    assert not Path("out").exists() and trained.summary["status"] == "finished"


@pytest.mark.slow
def test_one_fingerprint_on_any_layout_and_after_a_resume(train, command, tmp_path):
    """With dropout in the base and in the adapter, and an average of the weights that must leave the base alone."""
    base = pretrained.tiny_gpt2(tmp_path / "base", dropout=0.1)
    settings = experiment(base, "model.lora.dropout=0.2", callbacks(EMAWeightAveraging={"decay": 0.9}))
    settings += ["trainer.checkpoint_every_n_steps=1"]
    single, run = train(*settings, "trainer.max_steps=4"), train(*settings, "trainer.max_steps=4", *ddp(2))
    assert run.fingerprint == single.fingerprint

    (run.folder / "checkpoints/step-000000004.ckpt").unlink()
    (run.folder / "summary.json").write_text(json.dumps({**run.summary, "status": "interrupted"}))
    resume(command, run, "strategy=parameter_server")
    saved = torch.load(run.folder / "checkpoints/step-000000004.ckpt", weights_only=True)

    assert (run.fingerprint, run.metrics) == (single.fingerprint, single.metrics)
    assert len(run.weights) == len(saved["state_dict"]) == len(saved["current_model_state"]) == 1 + 2 * 2
    assert run.summary["base_model"]["hash"] == bytes(run.weights["base_model_hash"].tolist()).hex()


@pytest.mark.slow
def test_a_layer_that_a_callback_unfreezes_is_saved_and_evaluated(gpt2, train, command):
    thaw = choice("callbacks", {"thaw": {"_target_": "tests.support.pretrained.Thaw"}})
    run = train(*experiment(gpt2, thaw, "trainer.max_steps=2"))
    command("evaluate", run.folder, "--json", "scores.json")

    assert not torch.equal(run.weights["network.base_model.model.transformer.ln_f.weight"], torch.ones(16))
    assert json.loads(Path("scores.json").read_text())["metrics"] == run.metrics


@pytest.mark.slow
@pytest.mark.gpu
def test_an_adapted_classifier_is_replayed_from_graphs(train, tmp_path):
    model = ["model=huggingface", f"model.name={pretrained.tiny_bert(tmp_path / 'base')}", "model.lora.r=2"]
    settings = [*model, own("data", graph_parts.sentences), GPU, "batch.size=16", "trainer.max_steps=4"]
    run, eager = (train(*settings, f"trainer.graphs={on}") for on in ("auto", "false"))

    assert (run.fingerprint, run.summary["graphs"]) == (eager.fingerprint, {"streams": 8, "reason": None})
