"""From a file of JSON, JSON Lines or Parquet to rows, and from a row in the plain form to a checked example."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from runner.errors import InputError, suggest

from ..file_names import quoted
from ..json_parsing import parse_json
from ..opening import PARQUET, check_lines, parquet_table

ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
FORMS = 'Give each row "prompt" and "completion", "instruction" and "output", or "messages".'

Message = dict[str, Any]


class Pair(NamedTuple):
    prompt: str
    completion: str


class Chat(NamedTuple):
    messages: list[Message]
    answers: list[int]
    """The numbers of the messages to learn."""
    variables: dict[str, Any]
    """What else the template is given, such as tools."""


def rows_of(content: bytes, is_legacy: bool) -> Iterator[tuple[str, Any]]:
    """Yield each row with its location, such as "line 3"."""
    if content.startswith(PARQUET):
        rows = enumerate(parquet_table(content).to_pylist(), 1)
        return ((f"row {number}", _without_nulls(row, ())) for number, row in rows)
    check_lines(content, may_be_array=True)
    kept = () if is_legacy else ("arguments", "args", "parameters", "input_schema", "inputSchema")
    return ((place, _without_nulls(row, kept)) for place, row in _json_rows(content))


def _json_rows(content: bytes) -> Iterator[tuple[str, Any]]:
    try:
        text = content.decode(json.detect_encoding(content)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} is not {error.encoding.upper()} text. Save the file as UTF-8.") from error
    if re.match(r"\s*\[", text):
        yield from ((f"item {number}", row) for number, row in enumerate(parse_json(text), 1))
        return
    # Not splitlines, which also splits at characters that a JSON string may hold.
    for number, written in enumerate(text.split("\n"), 1):
        if written.strip():
            # Concatenated files keep their byte-order marks.
            yield f"line {number}", parse_json(written.lstrip("\ufeff"), number)


def example_of(row: Any, is_legacy: bool) -> Pair | Chat:
    if not isinstance(row, dict):
        raise InputError(f"It is {_kind(row)}. Put one object on each line. {FORMS}")
    if "messages" in row:
        asked, answered = [], _messages(row, "messages")
    elif not {"prompt", "completion"} <= row.keys():
        raise InputError(f"It has {quoted(list(row)) or 'no value'}. {FORMS}")
    elif isinstance(row["prompt"], list):
        asked, answered = _messages(row, "prompt"), _messages(row, "completion")
    else:
        return Pair(_text(row["prompt"], '"prompt"'), _text(row["completion"], '"completion"'))
    answers = [number for number, message in enumerate(answered, len(asked)) if _is_answer(message)]
    if is_legacy:
        return Chat([*asked, *answered], answers, {"tools": row.get("tools") or None})
    # An opening greeting has no prompt.
    return Chat([*asked, *answered], [number for number in answers if number], row["variables"])


def _is_answer(message: Message) -> bool:
    says_something = message["content"].strip() or message.get("tool_calls")
    return message["role"] == "assistant" and bool(says_something) and message.get("weight") != 0


def _messages(row: dict[str, Any], key: str) -> list[Message]:
    if not isinstance(row[key], list):
        raise InputError(f'"{key}" is {_kind(row[key])}. Make it a list of objects with "role" and "content".')
    return [_message(message, f'Message {number} of "{key}"') for number, message in enumerate(row[key], 1)]


def _message(message: Any, name: str) -> Message:
    if not isinstance(message, dict):
        raise InputError(f'{name} is {_kind(message)}. Make it an object with "role" and "content".')
    if "role" not in message or not message.keys() & {"content", "tool_calls"}:
        raise InputError(f'{name} has {quoted(list(message)) or "no value"}. Give it "role" and "content".')
    if message["role"] not in ROLES:  # A misspelt assistant would not be learnt.
        raise InputError(f"{name} has the role {message['role']!r}. {suggest(str(message['role']), ROLES)}")
    if message.get("weight", 1) not in (0, 1):
        raise InputError(f"{name} has the weight {message['weight']!r}. Give 1 to learn it, or 0.")
    content = message.get("content", "")
    parts = content if isinstance(content, list) else [content]
    return {**message, "content": "".join(_part(part, f"{name} has content that") for part in parts)}


def _part(part: Any, name: str) -> str:
    if isinstance(part, dict) and "text" not in part:
        raise InputError(f"{name} is not text, but {part.get('type', 'an object')}. Keep only the parts with text.")
    return _text(part["text"] if isinstance(part, dict) else part, name)


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} is {_kind(value)}. Make it a string.")
    return value


def _kind(value: Any) -> str:
    names: dict[type, str] = {dict: "an object", list: "a list", str: "a string"}
    return names.get(type(value)) or json.dumps(value, default=repr)[:40]


def _without_nulls(value: Any, kept: tuple[str, ...]) -> Any:
    """Drop null keys. Parquet gives each object the keys of all others, and a template would take them as set."""
    if isinstance(value, dict):
        return {
            key: item if type(item) is str or key in kept else _without_nulls(item, kept)
            for key, item in value.items()
            if item is not None
        }
    return [_without_nulls(item, kept) for item in value] if isinstance(value, list) else value
