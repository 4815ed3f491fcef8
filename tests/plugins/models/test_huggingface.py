import csv
import math
import sys
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F

from runner.errors import InputError
from runner.plugins.models.huggingface import HuggingFace
from tests.support import pretrained
from tests.support.devices import GPU
from tests.support.pretrained import fetched
from tests.support.runs import ddp, shared_data
from tests.support.user_code import graph_parts
from tests.support.user_code.parts import own

pytestmark = pytest.mark.skipif(not find_spec("transformers"), reason="needs the extra huggingface")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "my", "card", "is", "lost", "late"]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """A folder with a tiny BERT that has no head, saved in half precision."""
    from transformers import BertConfig, BertModel, BertTokenizer

    folder = tmp_path_factory.mktemp("encoder")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = BertConfig(vocab_size=len(WORDS), max_position_embeddings=16, initializer_range=0.5, **sizes)
    BertModel(config).half().save_pretrained(folder)
    BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)}).save_pretrained(folder)
    return folder


def classifier(name, seed=0, **settings):
    torch.manual_seed(seed)
    return HuggingFace(None, 3, None, str(name), **{"max_tokens": None, "freeze": [], **settings})


def test_a_classifier_starts_in_train_mode_with_a_seeded_head(encoder):
    model = classifier(encoder)
    first, again, other = (classifier(encoder, seed).network.classifier.weight for seed in (0, 0, 1))

    assert all(part.training for part in model.modules())
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_padding_and_cutting_leave_a_row_its_own_logits(encoder):
    model = classifier(encoder, max_tokens=6).double().eval()
    expected = [model.network(torch.tensor([row])).logits[0] for row in ([2, 9, 3], [2, 5, 6, 7, 8, 3])]

    # Masked positions add zeros, which changes only the order of sums.
    torch.testing.assert_close(model(["late", "my card is lost my card"]), torch.stack(expected), rtol=0, atol=1e-12)


def test_only_the_named_parts_are_frozen(encoder):
    parameters = classifier(encoder, freeze=["bert"]).network.named_parameters()

    assert [name for name, parameter in parameters if parameter.requires_grad] == [
        "classifier.weight",
        "classifier.bias",
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"freeze": ["bert.embedings"]}, "Did you mean bert.embeddings"),
        ({"freeze": ["bert", "classifier"]}, "nothing to train"),
        ({"max_tokens": 17}, "model.max_tokens=16"),
    ],
)
def test_wrong_settings_are_refused(encoder, settings, message):
    with pytest.raises(InputError, match=message):
        classifier(encoder, **settings)


@pytest.mark.parametrize("name", ["./absent", "not a/valid/name", "empty"])
def test_a_wrong_name_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match=f"model.name={name}"):
        classifier(name)


def test_without_transformers_the_install_command_is_given(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)

    assert "pip install '.[huggingface]'" in train("model=huggingface", "model.name=any", code=2).output


@pytest.mark.slow
def test_an_encoder_is_refused_as_a_language_model(train, encoder, tmp_path):
    (tmp_path / "cards.txt").write_text("my card is lost\n" * 20)
    run = train("model=huggingface", f"model.name={encoder}", "data=text", "data.path=cards.txt", code=2)

    assert "sees later tokens" in run.output


@pytest.mark.slow
def test_distilbert_fine_tunes_alike_on_one_and_two_replicas(train, tmp_path):
    with shared_data("text/banking77/train.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    with (tmp_path / "queries.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows[:400:8]])
    name = fetched("distilbert/distilbert-base-uncased")
    settings = ["model=huggingface", f"model.name={name}", "model.freeze=[distilbert.embeddings]"]
    settings += ["data=table", "data.path=queries.csv", "data.target=category", "optimizer=adamw", "optimizer.lr=5e-5"]
    settings += ["batch.size=4", "batch.slices=2", "trainer.max_steps=2"]
    one, two = train(*settings), train(*settings, *ddp(2))

    from transformers import AutoModel

    weights, pretrained = one.weights, AutoModel.from_pretrained(name).state_dict()
    frozen, trained = "embeddings.word_embeddings.weight", "transformer.layer.0.ffn.lin1.weight"
    assert one.fingerprint == two.fingerprint
    assert torch.equal(weights[f"network.distilbert.{frozen}"], pretrained[frozen])
    # A step of Adam moves a weight by about the rate.
    assert 0 < (weights[f"network.distilbert.{trained}"] - pretrained[trained]).abs().max() < 3 * 5e-5


@pytest.mark.slow
def test_distilgpt2_fine_tunes_on_text(train, tmp_path):
    passage = shared_data("text/tinyshakespeare.txt").read_text()[:600] + "\n"
    (tmp_path / "play.txt").write_text(passage)
    name = fetched("distilbert/distilgpt2")
    settings = ["model=huggingface", f"model.name={name}", "data=text", "data.path=play.txt", "data.context=16"]
    run = train(*settings, "batch.size=2", "batch.slices=1", "trainer.max_steps=2")

    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor([*tokenizer(passage)["input_ids"], tokenizer.eos_token_id])
    tokens = tokens[-round(0.05 * len(tokens)) - 1 :]
    before = F.cross_entropy(model(tokens[None, :-1]).logits[0], tokens[1:]).item()
    model.load_state_dict({key.removeprefix("network."): value for key, value in run.weights.items()})
    after = F.cross_entropy(model(tokens[None, :-1]).logits[0], tokens[1:]).item()

    # With the default optimizer, under which SGD's rate once raised the loss into the thousands.
    assert after != pytest.approx(before, rel=1e-4) and after < before + 0.1
    # float32, with padding on one side only.
    assert run.metrics["test/perplexity"] == pytest.approx(math.exp(after), rel=1e-4)


def test_texts_that_are_encoded_ahead_keep_their_logits_and_take_few_lengths(encoder):
    model, texts = classifier(encoder).double().eval(), ["late", "my card is lost"]
    tokens = model.input_encoder()(texts)

    assert tokens["input_ids"].shape == (2, 16)
    torch.testing.assert_close(model(tokens), model(texts), rtol=0, atol=1e-12)


def assert_replayed_with_the_weights_of_the_cpu(train, *experiment):
    experiment = ["model=huggingface", *experiment, "batch.size=16", "batch.slices=2", "trainer.max_steps=4"]
    run, eager = (
        train(*experiment, GPU, "trainer.precision=bf16-mixed", *more) for more in ([], ["trainer.graphs=false"])
    )
    assert (run.fingerprint, run.summary["graphs"]) == (eager.fingerprint, {"streams": 2, "reason": None})
    on_gpu, on_cpu = (train(*experiment, "trainer.precision=64", *device) for device in ([GPU], []))
    # Some of these models compute their norms and rotations in float32.
    torch.testing.assert_close(on_gpu.weights, on_cpu.weights, rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("kind", [pytest.param("bert", marks=pytest.mark.check_gpu), "gpt2", "mistral"])
def test_a_classifier_of_padded_text_is_replayed_from_graphs(train, tmp_path, kind):
    folder = pretrained.tiny(tmp_path / kind, kind)
    assert_replayed_with_the_weights_of_the_cpu(train, f"model.name={folder}", own("data", graph_parts.sentences))


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "rank"), [pytest.param("gpt2", 0, marks=pytest.mark.check_gpu), ("llama", 2), ("qwen3", 0), ("gemma2", 0)]
)
def test_a_language_model_is_replayed_from_graphs(train, tmp_path, kind, rank):
    model = [f"model.name={pretrained.tiny(tmp_path / kind, kind)}", f"model.lora.r={rank}", "task=language_model"]
    assert_replayed_with_the_weights_of_the_cpu(train, *model, own("data", pretrained.windows, rows=64))
