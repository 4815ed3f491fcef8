import codecs
import json
import math

import pytest
import torch
import torch.nn.functional as F

from runner.errors import InputError
from runner.plugins.data.text import MAX_BYTES, text
from runner.plugins.models.gpt import GPT
from tests.support.layouts import parameter_server
from tests.support.runs import ddp, shared_data

VERSE = "".join(f"Café {number}: “déjà vu”, {number * number} times.\n" for number in range(12))
VOCABULARY = sorted(set(VERSE))
TINY = ["data=text", "model=gpt", "data.context=16", "model.width=16", "model.layers=1"]


@pytest.fixture
def verse(tmp_path):
    return saved(tmp_path / "verse.txt", VERSE.encode())


def saved(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    return path


def read(path, **settings):
    return text(str(path), **{"context": 16, "val_size": 0.1, "test_size": 0.2, "charset": None, **settings})


def spelled(splits, part=1):
    """The inputs (0) or targets (1) of all counted positions, in order."""
    rows = [row for split in splits.values() for row in split]
    return "".join(splits.encoding["characters"][token] for row in rows for token in row[part][row[1] != -100])


def plain_scores(model, passage, before):
    """The logits and targets of a passage, from windows that need no padding."""
    tokens = torch.tensor([VOCABULARY.index(character) for character in before + passage])
    return torch.cat([model(window[None])[0] for window in tokens[:-1].split(16)]), tokens[1:]


@pytest.mark.parametrize("context", [1, 7, 16, len(VERSE), 1000])
def test_every_character_is_a_target_once_and_follows_its_input(verse, context):
    splits = read(verse, context=context)

    assert list(splits) == ["train", "val", "test"]
    assert spelled(splits) == VERSE
    assert spelled(splits, part=0) == "\n" + VERSE[:-1]
    assert int((splits["test"].targets != -100).sum()) == round(0.2 * len(VERSE))


@pytest.mark.parametrize(
    ("content", "charset"),
    [
        pytest.param(VERSE.encode("utf-8-sig"), None, id="mark"),
        pytest.param(VERSE.encode("utf-8-sig"), "cp1252", id="the mark wins"),
        pytest.param(VERSE.replace("\n", "\r\n").encode(), None, id="crlf"),
        pytest.param(VERSE.replace("\n", "\r").encode(), None, id="cr"),
        pytest.param(VERSE[:-1].encode(), None, id="no last line break"),
        pytest.param(VERSE.replace("é", "e\u0301").encode(), None, id="decomposed"),
        pytest.param(VERSE.encode("utf-16"), None, id="utf-16"),
        pytest.param(codecs.BOM_UTF16_BE + VERSE.encode("utf-16-be"), None, id="utf-16-be"),
        pytest.param(VERSE.encode("utf-32"), None, id="utf-32"),
        pytest.param(VERSE.encode("utf-16-le"), "utf-16-le", id="named utf-16"),
        pytest.param(VERSE.encode("cp1252"), "cp1252", id="named cp1252"),
        pytest.param(VERSE.encode("cp1252"), None, id="cp1252"),
    ],
)
def test_a_file_saved_another_way_gives_the_clean_rows(tmp_path, content, charset):
    splits = read(saved(tmp_path / "other.txt", content), charset=charset)

    assert spelled(splits) == VERSE
    assert splits.encoding == {"characters": "".join(VOCABULARY)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (codecs.BOM_UTF8 + VERSE.encode("cp1252"), "other.txt.*Line 1 is not utf-8 text.*data.charset"),
        ("plain words".encode("utf-16-le"), "data.charset=utf-16-le"),
        (VERSE.encode("utf-16-be"), "data.charset=utf-16-be"),
        (b"", "holds no text"),
        (codecs.BOM_UTF16_LE, "holds no text"),
        (b"a", "leaves none for training"),
    ],
)
def test_an_unreadable_file_is_refused_with_the_remedy(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(saved(tmp_path / "other.txt", content))


def test_a_guessed_charset_is_told_with_its_files(tmp_path):
    saved(tmp_path / "plays/a.txt", VERSE.encode())
    saved(tmp_path / "plays/b.txt", VERSE.encode("cp1252"))
    splits = read(tmp_path / "plays")

    assert spelled(splits) == 2 * VERSE
    assert splits.notes[1].startswith("plays: not UTF-8, so read as cp1252") and splits.notes[1].endswith("('b.txt')")


def test_too_much_text_is_refused(verse):
    with verse.open("ab") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(InputError, match="at most 256 MiB"):
        read(verse)


def test_a_folder_is_read_in_order_without_its_hidden_files(tmp_path):
    for name, content in {"b.txt": b"three\n", "a/z.txt": b"one two", ".DS_Store": b"\0\xff", "c.txt": b""}.items():
        saved(tmp_path / name, content)

    assert spelled(read(tmp_path)) == "one two\nthree\n"


def test_linked_folders_are_read_and_no_file_twice(tmp_path):
    corpus = saved(tmp_path / "corpus/a.txt", b"one\n").parent
    (corpus / "b").symlink_to(saved(tmp_path / "elsewhere/z.txt", b"two\n").parent)
    (corpus / "latest").symlink_to("b")
    (corpus / "here").symlink_to(".")
    (corpus / "up").symlink_to(saved(tmp_path / "beside.txt", b"three\n").parent)

    assert spelled(read(corpus)) == "one\ntwo\n"
    assert spelled(read(corpus, read_as_release="0.2")) == "one\n"

    (corpus / "unmounted").symlink_to(tmp_path / "absent")
    with pytest.raises(InputError, match=r"unmounted.*broken link.*remove"):
        read(corpus)


def test_a_token_changes_no_earlier_output():
    torch.manual_seed(0)
    model, tokens = GPT((12,), 10, layers=2, heads=2, width=8, dropout=0.0), torch.randint(10, (3, 12))
    changed = tokens.clone()
    changed[:, 7] = (tokens[:, 7] + 1) % 10

    assert (model(tokens) != model(changed)).any(dim=2).tolist() == [[False] * 7 + [True] * 5] * 3


@pytest.mark.slow
def test_training_and_scores_are_those_of_plain_pytorch(train, verse):
    # One batch holds every window, and the last is short, so the slices differ in their counts of tokens.
    settings = ["trainer.precision=64", "trainer.max_steps=3", "data.val_size=0", "data.test_size=0.3"]
    run = train(*TINY, f"data.path={verse}", *settings, "batch.eval_rows=3")

    torch.manual_seed(0)
    model = GPT((16,), len(VOCABULARY), layers=1, heads=4, width=16, dropout=0.0).double()
    initial, cut = model.tokens.weight.clone(), len(VERSE) - round(0.3 * len(VERSE))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(*plain_scores(model, VERSE[:cut], "\n")).backward()
        optimizer.step()
    logits, targets = plain_scores(model, VERSE[cut:], VERSE[cut - 1])
    loss = F.cross_entropy(logits, targets).item()

    assert cut % 16 and not torch.equal(run.weights["tokens.weight"], initial)
    # In float64 the two differ only in the order of sums.
    torch.testing.assert_close(dict(run.weights), dict(model.state_dict()), rtol=0, atol=1e-12)
    assert run.metrics["test/loss"] == pytest.approx(loss, rel=1e-12)
    assert run.metrics["test/perplexity"] == pytest.approx(math.exp(loss), rel=1e-12)
    assert run.metrics["test/accuracy"] == pytest.approx((logits.argmax(1) == targets).double().mean().item())


@pytest.mark.slow
def test_shakespeare_has_one_fingerprint_on_every_layout(train):
    settings = [*TINY, f"data.path={shared_data('text/tinyshakespeare.txt')}", "model.dropout=0.1"]
    settings += ["trainer.max_steps=20", "data.val_size=0.002", "data.test_size=0.002"]
    single, *others = (train(*settings, *layout) for layout in ([], ddp(3), parameter_server(2)))

    assert single.metrics["test/perplexity"] < 65  # That of a uniform guess.
    for other in others:
        assert other.fingerprint == single.fingerprint
        assert other.metrics["test/perplexity"] == single.metrics["test/perplexity"]


def test_evaluate_reads_a_new_file_with_the_saved_vocabulary(train, command, verse, tmp_path):
    run = train(*TINY, f"data.path={verse}", "trainer.max_steps=1")
    new = saved(tmp_path / "new.txt", "Café 7: 49 times, déjà vu!\n".encode())
    result = command("evaluate", run.folder, f"data.path={new}", "--predictions", tmp_path / "rows.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]

    assert "".join(row["target"] for row in rows) == "Café 7: 49 times, déjà vu\n"
    assert [len(row["prediction"]) for row in rows] == [row["tokens"] for row in rows] == [16, 10]
    assert "not scored: '!'" in result.output


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model=mlp"], "set model=gpt"),
        (["model=gpt", "model.width=30"], "model.width=32"),
        (["model=gpt", "data.charset=klingon"], "data.charset=klingon"),
        (["model=gpt", "data.val_size=0.95"], "leave no text"),
    ],
)
def test_wrong_settings_are_refused(train, verse, overrides, message):
    assert message in train("data=text", f"data.path={verse}", *overrides, code=2).output


@pytest.mark.parametrize("choice", ["model=gpt", "task=language_model"])
def test_data_without_tokens_is_refused(train, choice):
    assert "data=text" in train(choice, code=2).output
