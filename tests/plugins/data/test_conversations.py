import gzip
import json
import math
from importlib.util import find_spec
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

from runner.errors import InputError
from runner.plugins.data import text
from runner.plugins.data.conversations import dataset, preparing
from tests.support import chats
from tests.support.chats import PAIRS, json_lines, turns
from tests.support.runs import ddp

pytestmark = pytest.mark.skipif(not find_spec("transformers"), reason="needs the extra huggingface")

DEFAULTS = {"val_path": None, "test_path": None, "val_size": 0, "test_size": 0, "split_seed": 0}
DEFAULTS |= {"context": None, "chat_template": None}
TALK = turns("yes", "yes", "Sure?", " Café 😀\n", "Thanks", system="Be brief.")


@pytest.fixture(scope="module")
def words():
    return chats.tokenizer()


@pytest.fixture
def warnings(monkeypatch):
    found = []
    for module in (dataset, text):
        monkeypatch.setattr(module, "warn", found.append)
    return found


@pytest.fixture
def read(tmp_path, words):
    def read(rows, **settings):
        path = tmp_path / "rows.jsonl"
        path.write_bytes(rows) if isinstance(rows, bytes) else json_lines(path, rows)
        return dataset.conversations(str(path), **{**DEFAULTS, "tokenizer": words, **settings})

    return read


def spelled(splits, split="train"):
    """Each row's text, with brackets around the tokens that count."""
    found = []
    for inputs, targets in splits[split]:
        length = int((targets != -100).nonzero().max()) + 1
        tokens = [*inputs[:length].tolist(), int(targets[length - 1])]
        assert all(target in (-100, token) for target, token in zip(targets.tolist(), tokens[1:], strict=False))
        runs = groupby(zip([False, *(targets != -100).tolist()], tokens, strict=False), lambda pair: pair[0])
        texts = [(counts, splits[split].decode([token for _, token in run])) for counts, run in runs]
        found.append("".join(f"«{part}»" if counts else part for counts, part in texts))
    return found


@pytest.mark.parametrize(
    ("prompt", "completion", "expected"),
    [
        ("Answer:", " yes", "<s>Answer:« yes</s>»"),
        pytest.param("Answer: ", "yes", "<s>Answer:« yes</s>»", id="a token across the boundary"),
        pytest.param("<s>Answer:", " yes</s>", "<s>Answer:« yes</s>»", id="special tokens spelt out"),
        ("", "yes", "<s>«yes</s>»"),
        ("é😀", "😀\u2028é\n", "<s>é😀«😀\u2028é\n</s>»"),
    ],
)
def test_a_completion_counts_with_its_end(read, prompt, completion, expected):
    assert spelled(read([{"prompt": prompt, "completion": completion, "id": 7}])) == [expected]


@pytest.mark.parametrize(
    ("adds", "expected"),
    [((), ["a« yes</s>»", "<s>«yes</s>»"]), (["<s> $A </s>"], ["<s>a« yes</s>»", "<s>«yes</s>»"])],
)
def test_what_a_tokenizer_adds_stands_once(read, adds, expected):
    rows = [{"prompt": "a", "completion": " yes"}, {"prompt": "", "completion": "yes"}]

    assert spelled(read(rows, tokenizer=chats.tokenizer(adds=adds))) == expected


def test_every_answer_counts_with_the_end_of_its_turn(read, words):
    splits = read([TALK])
    whole = words.apply_chat_template(TALK["messages"])["input_ids"]
    inputs, targets = splits["train"][0]
    length = int((targets != -100).nonzero().max()) + 1

    assert spelled(splits) == [
        "<s><|turn|>system\nBe brief.<|end|>\n<|turn|>user\nyes<|end|>\n<|turn|>assistant\n«yes<|end|>»\n"
        "<|turn|>user\nSure?<|end|>\n<|turn|>assistant\n« Café 😀\n<|end|>»"
    ]
    assert inputs[:length].tolist() == whole[:length]


EACH = (
    "{% for m in messages %}{% if m.role == 'user' %}[{{ m.content }}]{% else %}:BODY{% endif %}{% endfor %}"
    "{{ ':' if add_generation_prompt }}"
)
# Each with the rows that it gives, and the one row that release 0.2 made of them.
TEMPLATES = {
    "trims, with a space before the end": (
        " {{ m.content | trim }} </s>",
        ["[a]:« yes </s>»[b]:« no </s>»"],
        "[a]:« yes </s>»[b]: «no </s>»",
    ),
    "writes the last turn otherwise": (
        "{{ '<think></think>' if loop.last }}{{ m.content }}<|end|>",
        ["[a]:«<think></think>yes<|end|>»", "[a]:yes<|end|>[b]:«<think></think>no <|end|>»"],
        "[a]:«yes<|end|>»[b]:<think></think>«no <|end|>»",
    ),
    "ends the last turn otherwise": (
        "{{ m.content }}{{ '<|end|>' if loop.last else '<|turn|>' }}",
        ["[a]:«yes<|end|>»", "[a]:yes<|turn|>[b]:«no <|end|>»"],
        "[a]:«yes<|turn|>»[b]:«no <|end|>»",
    ),
    "ends a turn only once another follows": (
        "{{ m.content }}{{ '<|turn|>' if not loop.last }}",
        ["[a]:«yes<|turn|>»[b]:«no <|turn|>»"],
        "[a]:«yes»<|turn|>[b]:«no »",
    ),
    "ends the text as well": (
        "{{ m.content }}<|end|>{{ '</s>' if loop.last }}",
        ["[a]:«yes<|end|>»[b]:«no <|end|>»"],
        "[a]:«yes<|end|>»[b]:«no <|end|>»",
    ),
    "has no special end": (
        "{{ m.content | trim }}{{ '\n' }}",
        ["[a]:«yes</s>»", "[a]:yes\n[b]:«no</s>»"],
        "[a]:«yes\n»[b]:«no\n»",
    ),
    "tells the date": (
        "{{ strftime_now('%d %b %Y') }}:{{ m.content }}</s>",
        ["[a]:«26 Jul 2024:yes</s>»[b]:«26 Jul 2024:no </s>»"],
        "[a]:26 Jul 2024:«yes</s>»[b]:26 Jul 2024:«no </s>»",
    ),
    "marks more": (
        "{% generation %}{{ m.content }}<|end|>!{% endgeneration %}",
        ["[a]:«yes<|end|>»![b]:«no <|end|>»"],
        "[a]:«yes<|end|>!»[b]:«no <|end|>!»",
    ),
}


@pytest.mark.parametrize(("body", "expected", "released"), TEMPLATES.values(), ids=TEMPLATES)
def test_answers_are_found_in_a_template_that(read, tmp_path, body, expected, released):
    (template := tmp_path / "chat.jinja").write_text(EACH.replace("BODY", body))
    rows = [turns("a", "yes", "b", "no ")]

    assert spelled(read(rows, chat_template=str(template))) == expected
    assert spelled(read(rows, chat_template=str(template), read_as_release="0.2")) == [released]


def test_the_rows_of_one_chat_stay_in_one_split(read):
    rewriting = chats.tokenizer(EACH.replace("BODY", TEMPLATES["writes the last turn otherwise"][0]))
    splits = read([turns(str(n), "yes", "b", "no") for n in range(8)], tokenizer=rewriting, val_size=3)
    train, val = ([row[:3] for row in spelled(splits, name)] for name in ("train", "val"))

    assert (len(train), len(val)) == (10, 6) and not set(train) & set(val)


def test_the_context_is_the_models_own(read):
    long, rows = chats.tokenizer(), [turns("a", "b" * 3000)]
    long.model_max_length = 4096

    assert spelled(read(rows, tokenizer=long))[0].endswith("«" + "b" * 3000 + "<|end|>»")
    assert read(rows, tokenizer=long, read_as_release="0.2").input_shape == (1024,)


def test_a_large_file_is_encoded_once_for_each_content_and_template(read, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(preparing, "MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(preparing, "MAX_CACHED_FILES", 2)
    expected, folder = spelled(read([TALK])), tmp_path / "cache/conversations"
    with monkeypatch.context() as patch:
        patch.delattr(preparing, "_prepare")
        assert spelled(read([TALK])) == expected
    [file] = folder.glob("*.npz")
    file.write_bytes(file.read_bytes()[:200])

    assert spelled(read([TALK])) == expected
    assert spelled(read([TALK], chat_template="plain"))[0].startswith("<s>System: Be brief.")
    assert spelled(read([PAIRS[0]]))[0].startswith("<s>Question")
    assert len(list(folder.glob("*.npz"))) == 2 and folder.stat().st_mode & 0o077 == 0


def test_spaces_count_where_a_tokenizer_trims_them_from_its_offsets(read):
    from tokenizers.processors import ByteLevel

    trimming = chats.tokenizer()
    trimming.backend_tokenizer.post_processor = ByteLevel(trim_offsets=True)

    assert spelled(read([turns("a ", "  yes  ")], tokenizer=trimming))[0].endswith("assistant\n«  yes  <|end|>»")


def test_other_forms_of_messages(read):
    user, answer, _, last = turns("a", "b", "c", "d")["messages"]
    parts = [{"type": "text", "text": "b"}, {"type": "text", "text": "c"}]
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
    rows = [
        {"messages": [user, {**answer, "content": parts}]},
        {"messages": [user, {**answer, "weight": 0}, user, last]},
        {"prompt": [user, answer, user], "completion": [last]},
        {"messages": [user, {**answer, "content": " "}, user, last]},
        {"messages": [user, call, {"role": "tool", "content": "1"}, last]},
    ]
    written = {"type": "function", "function": {"name": "f", "arguments": {}}}
    counted = [[part.partition("<|end|>»")[0] for part in row.split("«")[1:]] for row in spelled(read(rows))]

    assert counted == [["bc"], ["d"], ["d"], ["d"], [json.dumps([written]), "d"]]


def test_without_a_template_one_must_be_chosen(read):
    bare = chats.tokenizer(template=None)
    with pytest.raises(InputError, match=r"no chat template.\nSet data.chat_template=plain"):
        read([TALK], tokenizer=bare)

    assert spelled(read([turns("a", "yes")], tokenizer=bare, chat_template="plain")) == [
        "<s>User: a\nAssistant:« yes</s>»"
    ]


def test_a_model_without_a_tokenizer_reads_bytes(read):
    rows = [turns("é", "😀", "a", "b"), {"prompt": "é", "completion": "ü"}]

    assert spelled(read(rows, tokenizer=None)) == ["User: é\nAssistant:« 😀\3»\nUser: a\nAssistant:« b\3»", "é«ü\3»"]


def test_cut_and_unanswered_rows_are_counted_and_named(read, warnings):
    texts = [("ab", "cde"), ("ab", "cdef"), ("abcdef", "g"), ("ab", " "), ("abcde", "fg")]
    rows = [*({"prompt": prompt, "completion": completion} for prompt, completion in texts), turns("a")]
    splits = read(rows, tokenizer=None, context=6)

    assert spelled(splits) == ["ab«cde\3»", "ab«cdef»", "abcde«f»"]
    assert splits.notes == [
        "rows.jsonl: 6 rows, 18 tokens, 9 of them in answers; 3 rows cut at 6 tokens; 3 without an answer"
    ]
    for told in ("cuts 3 of 6 rows", "lost in 2 rows (line 2, line 5)", "in 1 row (line 3)", "data.context=8"):
        assert told in warnings[0]
    assert "2 rows (line 4, line 6)" in warnings[1]


def test_a_slice_is_padded_by_its_own_rows_to_one_of_few_lengths(read):
    rows = read([{"prompt": "a", "completion": "b" * size} for size in range(1, 1100, 7)], tokenizer=None)["train"]
    lengths = [rows.fetch_rows(np.array([0, row]))[0].shape[1] for row in range(len(rows))]

    assert sorted(set(lengths)) == [32, 64, 96, 128, 192, 256, 384, 512, 768, 1024]
    assert lengths[:6] == [32] * 5 + [64]


def test_each_row_is_in_one_split(read, tmp_path):
    everything = spelled(read(PAIRS))
    splits = read(PAIRS, val_size=0.25, test_size=2)
    own = read(PAIRS, val_size=0.25, test_size=2, val_path=str(json_lines(tmp_path / "val.jsonl", PAIRS[:1])))

    assert {name: len(rows) for name, rows in splits.items()} == {"train": 7, "val": 3, "test": 2}
    assert sorted(row for name in splits for row in spelled(splits, name)) == sorted(everything)
    assert (spelled(own, "val"), spelled(own, "test"), len(own["train"])) == (
        everything[:1],
        spelled(splits, "test"),
        9,  # The validation row is left out of training.
    )


def test_a_file_saved_another_way_gives_the_same_rows(read, tmp_path, words):
    call = {"role": "assistant", "content": "a", "tool_calls": [{"name": "f"}]}
    rows = [TALK, {"messages": [*TALK["messages"], call]}, PAIRS[0]]
    expected, lines = spelled(read(rows)), (tmp_path / "rows.jsonl").read_text(encoding="utf-8")
    pyarrow.parquet.write_table(pa.Table.from_struct_array(pa.array(rows)), tmp_path / "rows.parquet")
    (packed := tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    saved = [lines.encode("utf-8-sig"), lines.encode("utf-16"), lines.replace("\n", "\r\n\r\n").strip().encode()]

    for content in (*saved, (tmp_path / "rows.parquet").read_bytes()):
        assert spelled(read(content)) == expected
    assert spelled(dataset.conversations(str(packed), **DEFAULTS, tokenizer=words)) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a",', "is not valid JSON.*JSON Lines"),
        ('{"prompt": "é"}'.encode("cp1252"), "Save the file as UTF-8"),
        (b'{"prompt": "\\ud83d", "completion": "a"}', "surrogate"),
        ([PAIRS[0]], "It is a list"),
        ({"ask": "a", "reply": "b"}, "'ask', 'reply'. Give each row"),
        ({"prompt": "a", "completion": None}, "It has 'prompt'. Give"),
        ({"prompt": "a", "completion": 4}, '"completion" is 4. Make it a string'),
        ({"messages": "a"}, "in place of a list"),
        ({"messages": 1}, "Make it a list"),
        ({"messages": [{"who": "gpt", "says": "a"}]}, 'Message 1 .*Give it "role" and "content"'),
        ({"messages": [{"role": "asistant", "content": "a"}]}, "Did you mean assistant"),
        (turns([{"type": "image_url", "image_url": {}}], "a"), "not text, but image_url"),
    ],
)
def test_a_bad_row_is_named_with_the_remedy(read, line, message):
    line = line if isinstance(line, bytes) else json.dumps(line).encode()
    with pytest.raises(InputError, match=rf"(?s)data.path=.*rows.jsonl: line 3\b.*{message}"):
        read(json.dumps(PAIRS[0]).encode() + b"\n\n" + line)


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([], {}, "has no rows"),
        (json.dumps(PAIRS, indent=2).encode()[:-2], {}, "line 49 is not valid JSON"),
        (PAIRS, {"context": 4}, "no answer to learn.\n.*set data.context="),
        (PAIRS[:2], {"val_size": 0.05, "test_size": 0.05}, "none of 2 rows is left for training"),
        (PAIRS, {"test_path": "absent"}, "data.test_path=absent.*no such file"),
        (PAIRS, {"chat_template": "absent"}, "data.chat_template=absent cannot be read"),
    ],
)
def test_nothing_to_train_on_is_refused(read, rows, settings, message):
    with pytest.raises(InputError, match=message):
        read(rows, **settings)


def test_a_templates_own_refusal_is_passed_on(read):
    strict = chats.tokenizer("{{ raise_exception('System role not supported') }}")
    with pytest.raises(InputError, match="line 1: The chat template refuses it: System role not supported"):
        read([TALK], tokenizer=strict)


@pytest.mark.parametrize("row", [PAIRS[0], TALK, [TALK], {"conversations": []}, {"instruction": "a", "output": "b"}])
def test_data_text_refuses_conversations(tmp_path, row):
    with pytest.raises(InputError, match="Set data=conversations"):
        text.text(str(json_lines(tmp_path / "rows.jsonl", [row] * 3)), 16, 0, 0, None)
    assert text.text(str(json_lines(tmp_path / "rows.jsonl", [{"text": "a"}] * 3)), 16, 0, 0, None)


def plain_loss(model, words, rows):
    """As transformers' own examples do: one padded batch with a mask, and labels that the model shifts."""
    tokens = [[*words(row["prompt"] + row["completion"])["input_ids"], words.eos_token_id] for row in rows]
    longest = max(map(len, tokens))
    inputs = torch.tensor([row + [1] * (longest - len(row)) for row in tokens])
    mask = torch.arange(longest) < torch.tensor(list(map(len, tokens)))[:, None]
    asked = torch.arange(longest) < torch.tensor([len(words(row["prompt"])["input_ids"]) for row in rows])[:, None]
    return model(input_ids=inputs, attention_mask=mask, labels=inputs.masked_fill(asked | ~mask, -100)).loss


@pytest.mark.slow
def test_two_replicas_have_the_bits_of_one_and_the_losses_and_samples_of_transformers(train, command, tmp_path, words):
    from transformers import AutoModelForCausalLM

    folder, held_out = chats.chat_model(tmp_path / "model"), PAIRS[::2]
    settings = ["model=huggingface", f"model.name={folder}", "data=conversations", "data.test_size=0"]
    settings += [f"data.path={json_lines(tmp_path / 'train.jsonl', PAIRS)}", "optimizer=adamw", "optimizer.lr=0.01"]
    settings += [f"data.val_path={json_lines(tmp_path / 'val.jsonl', held_out)}", "batch.size=6", "batch.slices=4"]
    settings += ["batch.shuffle=false", "trainer.max_steps=4", "trainer.log_every_n_steps=1", "data.allow_leakage=true"]
    one, two = train(*settings, "trainer.generation.samples=0"), train(*settings, *ddp(2))

    model, losses = AutoModelForCausalLM.from_pretrained(folder), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=two.config["optimizer"]["weight_decay"])
    for rows in [PAIRS[:6], PAIRS[6:]] * 2:
        optimizer.zero_grad()
        (loss := plain_loss(model, words, rows)).backward()
        optimizer.step()
        losses.append(loss.item())
    assert (one.fingerprint, one.metrics) == (two.fingerprint, two.metrics)
    # transformers computes its loss in float32, and sums in another order.
    assert [record["train/loss"] for record in two.records] == pytest.approx(losses, rel=1e-4)
    assert two.metrics["val/loss"] == pytest.approx(plain_loss(model, words, held_out).item(), rel=1e-4)

    samples = [json.loads(line) for line in (two.folder / "samples.jsonl").read_text().splitlines()]
    assert [sample["step"] for sample in samples] == [2, 2, 2, 4, 4, 4]
    model.load_state_dict({key.removeprefix("network."): value for key, value in two.weights.items()})
    for sample, row in zip(samples[3:], held_out, strict=False):
        prompt = words(row["prompt"], return_tensors="pt")["input_ids"]
        written = model.generate(prompt, do_sample=False, max_new_tokens=min(48, 81 - prompt.shape[1]))
        assert sample["generated"] == words.decode(written[0, prompt.shape[1] :]).removesuffix("</s>")
        assert (sample["prompt"], sample["expected"]) == ("<s>" + row["prompt"], row["completion"])

    # A row without an answer keeps its place, here as a slice of its own.
    new = json_lines(tmp_path / "new.jsonl", [{"prompt": "a", "completion": ""}, *held_out])
    files = ["--predictions", tmp_path / "rows.jsonl", "--json", tmp_path / "scores.json"]
    command("evaluate", two.folder, f"data.path={new}", "batch.eval_rows=1", "strategy=single", *files)
    predicted = [json.loads(line)["target"] for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    loss = json.loads((tmp_path / "scores.json").read_text())["metrics"]["test/loss"]
    assert predicted == ["", *(row["completion"] + "</s>" for row in held_out)]
    assert math.isclose(loss, two.metrics["val/loss"], rel_tol=1e-5)
