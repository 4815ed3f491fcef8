"""One set of chats in each published form, and what real chat templates make of them."""

import json
import os
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from runner.errors import InputError
from runner.plugins.data.conversations.dataset import conversations
from tests.support import chats
from tests.support.chats import json_lines, turns
from tests.support.pretrained import fetched

pytestmark = pytest.mark.skipif(not find_spec("transformers"), reason="needs the extra huggingface")

WITH_TOOLS = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SYSTEM, ASKED, CITY = "Be brief.", "Is it cold?", {"city": "Tromsø"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
NAMED = {"name": "weather", "description": "Today's weather"}
FUNCTION = NAMED | {"parameters": SCHEMA}


def said(role, content=None, **more):
    return {"role": role, "content": content, **more}


def shared(*pairs):
    return [{"from": role, "value": value} for role, value in pairs]


def parts(role, *found):
    return {"role": role, "parts": list(found)}


def talks(number):
    """The first is the plain form."""
    first, answer = f"Count to {number}.", " ".join(map(str, range(number + 1)))
    texts = first, answer, "Add these.\n2 and 3", "5"
    plain, by_role = turns(*texts)["messages"], list(zip(("human", "gpt") * 2, texts, strict=True))
    return {
        "plain": turns(*texts, system=SYSTEM),
        "anthropic": {"system": SYSTEM, "messages": plain, "id": number},
        "sharegpt": {"conversations": shared(("system", SYSTEM), *by_role)},
        "llamafactory": {"system": SYSTEM, "conversations": shared(*by_role), "tools": ""},
        "alpaca": {"system": SYSTEM, "history": [texts[:2]], "instruction": "Add these.", "input": "2 and 3"}
        | {"output": "5"},
        "bedrock": {
            "schemaVersion": "bedrock-conversation-2024",
            "system": [{"text": SYSTEM}],
            "messages": [said(one["role"], [{"text": one["content"]}]) for one in plain],
        },
        "vertex": {
            "systemInstruction": parts("system", {"text": SYSTEM}),
            "contents": [parts(role, {"text": text}) for role, text in zip(("user", "model") * 2, texts, strict=True)],
        },
    }


def openai_call(arguments):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    result = said("tool", '{"degrees": 2}', tool_call_id="abcdefghi")
    messages = [said("user", ASKED), said("assistant", "", tool_calls=[call]), result, said("assistant", "Yes.")]
    return {"tools": [{"type": "function", "function": FUNCTION}], "messages": messages}


CALLS = {
    "openai": openai_call(json.dumps(CITY)),
    "function_call": {
        "functions": [FUNCTION],
        "messages": [
            said("user", ASKED),
            said("assistant", function_call={"name": "weather", "arguments": json.dumps(CITY)}),
            said("function", '{"degrees": 2}', name="weather"),
            said("assistant", "Yes."),
        ],
    },
    "sharegpt": {
        "tools": json.dumps([FUNCTION]),
        "conversations": shared(
            ("human", ASKED),
            ("function_call", json.dumps({"name": "weather", "arguments": CITY})),
            ("observation", '{"degrees": 2}'),
            ("gpt", "Yes."),
        ),
    },
    "anthropic": {
        "tools": [NAMED | {"input_schema": SCHEMA}],
        "messages": [
            said("user", [{"type": "text", "text": ASKED}]),
            said("assistant", [{"type": "tool_use", "id": "1", "name": "weather", "input": CITY}]),
            said("user", [{"type": "tool_result", "tool_use_id": "1", "content": '{"degrees": 2}'}]),
            said("assistant", [{"type": "text", "text": "Yes."}]),
        ],
    },
    "bedrock": {
        "toolConfig": {"tools": [{"toolSpec": NAMED | {"inputSchema": {"json": SCHEMA}}}]},
        "messages": [
            said("user", [{"text": ASKED}]),
            said("assistant", [{"toolUse": {"toolUseId": "1", "name": "weather", "input": CITY}}]),
            said("user", [{"toolResult": {"toolUseId": "1", "content": [{"json": {"degrees": 2}}]}}]),
            said("assistant", [{"text": "Yes."}]),
        ],
    },
    "vertex": {
        "tools": [{"functionDeclarations": [FUNCTION]}],
        "contents": [
            parts("user", {"text": ASKED}),
            parts("model", {"functionCall": {"name": "weather", "args": CITY}}),
            parts("user", {"functionResponse": {"name": "weather", "response": {"degrees": 2}}}),
            parts("model", {"text": "Yes."}),
        ],
    },
}
REASONED = {"messages": [said("user", ASKED), said("assistant", "Yes.", reasoning_content="It snows.")]}


@pytest.fixture(scope="module")
def words():
    return chats.tokenizer(WITH_TOOLS)


def saved(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pa.Table.from_struct_array(pa.array(rows)), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    else:
        json_lines(path, rows)
    return str(path)


@pytest.fixture
def read(tmp_path, words):
    def read(rows, suffix="jsonl", tokenizer=words, template=None, **settings):
        path = saved(tmp_path / f"rows.{suffix}", rows)
        return conversations(path, None, None, 0, 0, 0, None, template, tokenizer, **settings)

    return read


def answers(splits):
    """For each run of counted tokens, all that precedes it in its row, and the run."""
    found = []
    for inputs, targets in splits["train"]:
        edges = np.flatnonzero(np.diff(np.r_[False, targets != -100, False])).reshape(-1, 2)
        found += [(inputs[: start + 1].tolist(), targets[start:stop].tolist()) for start, stop in edges]
    return found


def generated(tokenizer, row, stop):
    """The same from the tokenizer alone: each generation prompt, and what follows it up to the `stop` token."""
    found, messages, tools = [], row["messages"], row.get("tools")
    for number in (number for number, one in enumerate(messages) if one["role"] == "assistant"):
        prompt = tokenizer.apply_chat_template(messages[:number], tools, add_generation_prompt=True)["input_ids"]
        whole = tokenizer.apply_chat_template(messages[: number + 1], tools)["input_ids"]
        assert whole[: len(prompt)] == prompt
        found.append((prompt, whole[len(prompt) : whole.index(tokenizer.convert_tokens_to_ids(stop), len(prompt)) + 1]))
    return found


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet"])
def test_every_form_gives_the_tokens_of_the_plain_one(read, words, suffix):
    expected = [one for number in (1, 2) for one in generated(words, talks(number)["plain"], "<|end|>")]
    for form in talks(0):
        assert answers(read([talks(1)[form], talks(2)[form]], suffix)) == expected, form
    for form, row in CALLS.items():
        assert answers(read([row], suffix)) == generated(words, openai_call(CITY), "<|end|>"), form


@pytest.mark.slow
def test_every_form_gives_one_fingerprint(train, tmp_path):
    """One file mixes them all, so that two runs will do."""
    forms = list(talks(0))
    plain = [talks(number)["plain"] for number in range(len(forms))] + [openai_call(CITY)] * len(CALLS)
    mixed = [talks(number)[form] for number, form in enumerate(forms)] + list(CALLS.values())
    (template := tmp_path / "chat.jinja").write_text(WITH_TOOLS)
    settings = ["model=gpt", "data=conversations", f"data.chat_template={template}", "data.context=448"]
    settings += ["data.val_size=0", "data.test_size=0", "batch.size=13", "batch.slices=1", "trainer.max_steps=1"]
    files = saved(tmp_path / "plain.jsonl", plain), saved(tmp_path / "mixed.json", mixed)
    one, other = (train(*settings, f"data.path={file}") for file in files)

    assert one.fingerprint == other.fingerprint and "0 rows cut" in other.output


@pytest.mark.parametrize("flag", [{"loss": False}, {"train": False}, {"loss_weight": 0}, {"weight": 0}])
def test_a_turn_that_is_marked_is_read_and_not_learnt(read, words, flag):
    row = turns("a", "b", "c", "d")
    expected = generated(words, row, "<|end|>")[1:]
    row["messages"][1] |= flag

    assert answers(read([row])) == expected


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_is_learnt(read, words, key):
    [(_, answer)] = answers(read([{"messages": [said("user", ASKED), said("assistant", "Yes.", **{key: "Snow. "})]}]))

    assert words.decode(answer) == "Snow. Yes.<|end|>"


def test_arguments_are_json_text_for_a_template_that_takes_them_so(read):
    joining = chats.tokenizer(
        WITH_TOOLS.replace("call.function | tojson", "call.function.name + call.function.arguments")
    )

    assert joining.decode(answers(read([openai_call(CITY)], tokenizer=joining))[0][1]) == (
        'weather{"city": "Tromsø"}<|end|>'
    )


@pytest.mark.parametrize(
    ("row", "key"),
    [
        (turns("a", "b") | {"images": ["a.png"]}, "images"),
        (turns("a", "b") | {"weight": 2}, "weight"),
        ({"instruction": "a", "output": "b", "rejected": "c"}, "rejected"),
        ({"messages": [said("user", "a"), said("assistant", "b", masked=True)]}, "masked"),
    ],
)
def test_a_key_that_could_matter_is_refused_until_it_is_ignored(read, words, row, key):
    with pytest.raises(InputError, match=rf"line 1: .*'{key}'.*\n.*data.ignore_keys=\[{key}\]"):
        read([row])

    assert answers(read([row], ignore_keys=[key])) == generated(words, turns("a", "b"), "<|end|>")


def test_other_keys_of_a_row_are_named(read):
    assert read([turns("a", "b") | {"source": "web"}]).notes[0].endswith("not read: 'source'")


@pytest.mark.parametrize(
    ("row", "template", "lost"),
    [
        (CALLS["openai"], "plain", "its tools"),
        ({"messages": CALLS["openai"]["messages"]}, "plain", "the tool calls of message 2"),
        (REASONED, "plain", "the reasoning of message 2"),
        (turns("a", "b", system="c"), ("in messages", "in messages if m.role != 'system'"), "the content of message 1"),
        (turns("a", "Hm.</think>b"), ("m.content", "m.content.split('</think>')[-1]"), "part of the content"),
    ],
)
def test_what_a_template_would_drop_is_refused(read, row, template, lost):
    settings = (
        {"template": template} if template == "plain" else {"tokenizer": chats.tokenizer(WITH_TOOLS.replace(*template))}
    )
    with pytest.raises(InputError, match=f"line 1: The chat template does not write {lost}"):
        read([row], **settings)


def test_a_template_that_opens_the_reasoning_needs_some(read):
    thinking = chats.tokenizer(WITH_TOOLS.replace("assistant\n{% endif", "assistant\n<think>{% endif"))
    with pytest.raises(InputError, match="writes no reasoning for message 2"):
        read([turns("a", "b")], tokenizer=thinking)

    assert thinking.decode(answers(read([turns("a", "<think>c</think>b")], tokenizer=thinking))[0][1]) == (
        "c</think>b<|end|>"
    )


def test_a_token_without_an_embedding_is_refused(read):
    larger = chats.tokenizer()
    larger.embedding_rows = len(larger)
    larger.add_tokens(["<new>"])

    assert answers(read([turns("a", "b")], tokenizer=larger))
    with pytest.raises(InputError, match=r"'<new>'.*\n.*resize_token_embeddings"):
        read([turns("a", "<new>")], tokenizer=larger)


@pytest.mark.parametrize(
    ("name", "stop", "more"),
    [
        ("smollm2", "<|im_end|>", []),
        ("qwen2_5", "<|im_end|>", [openai_call(CITY)]),
        ("qwen3", "<|im_end|>", [openai_call(CITY), REASONED]),
        ("llama3", "<|eot_id|>", []),
        ("llama3_1", "<|eot_id|>", [openai_call(CITY)]),
    ],
)
def test_under_a_real_template_the_counted_tokens_are_those_to_generate(read, name, stop, more):
    """All with SmolLM2's vocabulary. The other templates are TRL's copies, if it is installed or they are named."""
    from transformers import AutoTokenizer

    trl = find_spec("trl")
    folder = os.environ.get("LOCKSTEP_TEST_TEMPLATES") or (trl and Path(trl.origin).with_name("chat_templates"))
    if name != "smollm2" and not (folder and Path(folder, f"{name}.jinja").exists()):
        pytest.skip("needs trl, or its folder chat_templates in LOCKSTEP_TEST_TEMPLATES")
    tokenizer = AutoTokenizer.from_pretrained(fetched("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False))
    if name != "smollm2":
        tokenizer.chat_template = Path(folder, f"{name}.jinja").read_text(encoding="utf-8")
        # In their own vocabularies these are tokens, and so is a blank line.
        tokenizer.add_tokens([*re.findall(r"<\|\w+\|>|</?think>|</?tool_call>", tokenizer.chat_template), "\n\n"])
    rows = [talks(3)["plain"], turns("Café?", "Oui 😀", " And  now ", "- a\n- b"), *more]
    published = [CALLS["openai"] if "tools" in row else row for row in rows]
    expected = [one for row in rows for one in generated(tokenizer, row, stop)]

    assert answers(read(published, tokenizer=tokenizer)) == expected
