import html
import json
import re
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import TensorDataset

from runner.config.build import build
from runner.engine import Data
from runner.plugins.loggers.common import as_html
from runner.plugins.models.gpt import GPT
from runner.plugins.models.huggingface import HuggingFace
from tests.support.layouts import parameter_server
from tests.support.pretrained import tiny_gpt2
from tests.support.user_code import text_parts
from tests.support.user_code.parts import own
from tests.support.user_code.plugin_parts import choices

VERSE = "".join(f"<b\x1b>{number}\x1b& é\x1b[J\n" for number in range(40))
VOCABULARY = sorted(set(VERSE))
TEXT = ["data=text", "data.path=verse.txt", "data.context=16", "data.val_size=0.2"]
TEXT += ["batch.size=8", "batch.slices=2", "trainer.max_steps=4", "trainer.validate_every_n_steps=2"]
SMALL = ["model=gpt", "model.width=16", "model.layers=1", "model.dropout=0.1"]
NONE = "trainer.generation.samples=0"


@pytest.fixture(autouse=True)
def verse(tmp_path):
    (tmp_path / "verse.txt").write_text(VERSE, encoding="utf-8")


def samples_of(run):
    return [json.loads(line) for line in (run.folder / "samples.jsonl").read_text().splitlines()]


def cells(page):
    return [html.unescape(cell) for cell in re.findall("<pre>([^<]*)</pre>", page)]


def texts(samples):
    return [sample[key] for sample in samples for key in ("prompt", "generated", "expected")]


def test_a_loggers_page_keeps_text_as_text():
    sample = {"prompt": "</pre><script>a</script>", "generated": "\n\n# é &amp;", "expected": ""}
    page = as_html([sample])

    assert cells(page) == list(sample.values()) and page.isascii() and "\n" not in page


@torch.no_grad()
def test_a_pretrained_model_reads_each_token_once(tmp_path):
    pytest.importorskip("transformers")
    tokens = torch.tensor([[5, 6, 7, 8, 9]])
    task = build("task", choices("task")["language_model"], data=Data({"train": TensorDataset(tokens, tokens)}))
    model = HuggingFace((5,), 10, task, str(tiny_gpt2(tmp_path / "model")), None, []).double().eval()
    expected, cache, read = model(tokens)[:, 2:], SimpleNamespace(), []
    model.network.get_input_embeddings().register_forward_pre_hook(lambda _, given: read.extend(given[0][0].tolist()))
    found = torch.cat([model(tokens[:, :length], generation_cache=cache) for length in (3, 4, 5)], dim=1)

    assert read == [5, 6, 7, 8, 9]
    # In float64 the two differ only in the order of sums.
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


@pytest.mark.slow
def test_samples_continue_the_validation_text_and_reach_the_console_and_tensorboard(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train(*TEXT, *SMALL, "trainer.generation.temperature=0", "logger=tensorboard", "logger.log_samples=true")
    samples, model = samples_of(run), GPT((16,), len(VOCABULARY), layers=1, heads=4, width=16, dropout=0.1).eval()
    model.load_state_dict(run.weights)

    assert [sample["step"] for sample in samples] == [2, 2, 2, 4, 4, 4]
    for sample in samples[3:]:
        written = sample["prompt"]
        while len(written) <= 16:
            written += VOCABULARY[model(torch.tensor([list(map(VOCABULARY.index, written))]))[0, -1].argmax()]
        assert sample["prompt"] + sample["generated"] == written
        assert sample["prompt"] + sample["expected"] in VERSE and repr(sample["generated"]) in run.stdout
    assert "\x1b" in "".join(sample["prompt"] for sample in samples) and "\x1b" not in run.output
    events = EventAccumulator(str(run.folder / "tensorboard/by_step")).Reload().Tensors("generated_samples")
    shown = {event.step: cells(event.tensor_proto.string_val[0].decode()) for event in events}
    assert shown == {2: texts(samples[:3]), 4: texts(samples[3:])}


@pytest.mark.slow
def test_samples_are_those_of_any_layout_and_stand_once_after_a_resume(train):
    whole = train(
        *TEXT, *SMALL, *parameter_server(1, servers=2), "logger=wandb", "logger.mode=offline", "logger.log_samples=true"
    )
    first = train(*TEXT, *SMALL, "trainer.max_steps=2")
    with (first.folder / "samples.jsonl").open("a") as file:  # As a crash after the checkpoint leaves it.
        file.write('{"step": 4, "prompt": "a", "generated": "b", "expected": "c"}\n{"step": 4, "pro')
    train(
        f"resume={first.folder}",
        "trainer.max_steps=4",
        "trainer.generation.tokens=40",
        "strategy=fsdp",
        "trainer.nodes=2",
    )

    assert (samples_of(first), first.fingerprint) == (samples_of(whole), whole.fingerprint)
    pages = [cells(page.read_text()) for page in whole.folder.glob("wandb/offline-run-*/files/media/html/*.html")]
    assert sorted(pages) == sorted([texts(samples_of(whole)[:3]), texts(samples_of(whole)[3:])])


@pytest.mark.slow
@pytest.mark.parametrize("fails", [False, True])
def test_generating_changes_no_bit_whatever_the_model_does(train, fails):
    settings = [*TEXT, own("model", text_parts.Restless, fails=fails)]
    run, without = train(*settings), train(*settings, NONE)

    assert (run.fingerprint, run.metrics) == (without.fingerprint, without.metrics)
    assert run.summary["experiment_hash"] == without.summary["experiment_hash"]
    assert run.output.count("No samples are generated") == fails
    assert [(one.folder / "samples.jsonl").exists() for one in (run, without)] == [not fails, False]
