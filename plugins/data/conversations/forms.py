"""Rows as OpenAI, ShareGPT, Alpaca, Anthropic, Bedrock and Vertex write them, turned into transformers' plain form."""

import json
from collections.abc import Collection, Iterator
from typing import Any

from runner.errors import InputError

from ..file_names import quoted
from ..json_parsing import check_nesting

Object = dict[str, Any]

TURNS = ("messages", "conversations", "conversation", "contents")
SYSTEM = ("system", "system_prompt", "systemInstruction", "system_instruction")
TOOLS = ("tools", "functions", "toolConfig")
QUESTION = ("instruction", "question", "query", "prompt", "input_text")
DETAILS = ("input", "context")
ANSWER = ("output", "response", "answer", "completion", "output_text")
WEIGHT = ("weight", "loss_weight", "loss", "train", "training")
REASONING = ("reasoning_content", "reasoning", "thinking")
ROLES = {"human": "user", "developer": "system"}
ROLES |= dict.fromkeys(("gpt", "chatgpt", "model", "bot", "chatbot", "function_call"), "assistant")
ROLES |= dict.fromkeys(("function", "function_response", "observation", "ipython"), "tool")
# A row's other keys are taken for notes about it, as are its id and source. Many chats repeat their prompt there.
MEANINGFUL = {*TURNS, *SYSTEM, *TOOLS, *QUESTION, *DETAILS, *ANSWER, *WEIGHT, *REASONING} - {"prompt"}
MEANINGFUL |= {"history", "chosen", "rejected", "label", "labels", "kto_tag", "mask", "loss_mask", "sample_weight"}
MEANINGFUL |= {"image", "images", "video", "videos", "audio", "audios"}


def plain(row: Object, ignored: Collection[str], unread: set[str]) -> Object:
    """Convert a row to the plain form. Its unused keys are added to `unread`."""
    row = _without(row, ignored)
    try:
        found = _row(row, ignored)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"Its messages or tools have an unknown form ({type(error).__name__}: {error}). Use OpenAI's format."
        ) from error
    if found is None:
        return row
    if left := [key for key, value in row.items() if key in MEANINGFUL and value not in ("", [])]:
        raise unread_keys("It", left)
    unread.update(row)
    return found


def unread_keys(owner: str, keys: list[str]) -> InputError:
    return InputError(
        f"{owner} has {quoted(keys)}, which could change what is learnt, and would not be read.\n"
        f"To train without that, set data.ignore_keys=[{','.join(keys)}]."
    )


def _row(row: Object, ignored: Collection[str]) -> Object | None:
    """Convert a row, removing the keys that are read. Returns None if its form is unknown."""
    if row.keys() & TURNS:
        turns = _parsed(_take(row, TURNS))
    elif not (row.keys() & ANSWER and row.keys() & {*QUESTION, *DETAILS}):
        return None
    elif isinstance(row.get("prompt"), list) and isinstance(row.get("completion"), list):
        asked = [one for turn in row.pop("prompt") for one in _messages(turn, ignored)]
        turns = [*({**one, "weight": 0} for one in asked), *row.pop("completion")]
    elif row.keys() >= {"prompt", "completion"} and not row.keys() & {*SYSTEM, *TOOLS, "history"}:
        return {"prompt": row.pop("prompt"), "completion": row.pop("completion")}
    else:
        question = "\n".join(filter(None, (_take(row, QUESTION), _take(row, DETAILS))))
        pairs = [*(row.pop("history", None) or ()), (question, _take(row, ANSWER))]
        turns = [
            {"role": role, "content": text}
            for pair in pairs
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    if not isinstance(turns, list):
        return {"messages": turns}
    messages = [one for turn in turns for one in _messages(turn, ignored)]
    if system := _take(row, SYSTEM):
        [first] = _messages({"role": "system", "content": system["parts"] if isinstance(system, dict) else system}, ())
        messages = messages if messages[:1] == [first] else [first, *messages]
    variables = {**_parsed(row.pop("chat_template_kwargs", {})), "documents": row.pop("documents", None)}
    variables["tools"] = list(_tools(_parsed(_take(row, TOOLS) or [])))
    return {"messages": messages, "variables": {key: one for key, one in variables.items() if one not in (None, [])}}


def _messages(turn: Any, ignored: Collection[str]) -> list[Any]:
    """Convert a turn to messages: several if it holds tool results. `example_of` checks anything else."""
    if not isinstance(turn, dict) or not isinstance(role := _take(rest := dict(turn), ("role", "from", "author")), str):
        return [turn]
    rest = _without(rest, ignored) if ignored else rest
    content, role = _take(rest, ("content", "value", "parts", "refusal")), role.lower()
    message: Object = {"role": ROLES.get(role, role), "content": content}
    if not rest and isinstance(content, str) and role != "function_call":
        return [message]
    if content is None and not rest.keys() & {"tool_calls", "function_call", *REASONING}:
        return [turn]
    calls, results, texts = _listed(_parsed(_take(rest, ("tool_calls", "function_call")) or [])), [], []
    reasoning = _take(rest, REASONING) or ""
    rest = {key: value for key, value in rest.items() if key not in REASONING or value != reasoning}
    if role == "function_call":
        calls, content = _listed(_parsed(content)), None
    elif message["role"] == "tool" and isinstance(content, dict):
        content = _result(content)
    for part in _listed(content):
        kind = part.get("type") or next(iter(part), None) if isinstance(part, dict) else None
        if kind in ("tool_use", "toolUse", "functionCall", "function_call"):
            calls.append(part.get(kind, part))
        elif kind in ("tool_result", "toolResult", "functionResponse", "function_response"):
            result = part.get(kind, part)
            names = {"name": result.get("name"), "tool_call_id": _take(result, ("tool_use_id", "toolUseId", "id"))}
            text = _result(result.get("content", result.get("response", "")))
            results.append({"role": "tool", "content": text} | {key: one for key, one in names.items() if one})
        elif kind == "reasoningContent":
            reasoning += part[kind]["reasoningText"]["text"]
        elif kind == "thinking" or (kind and part.get("thought")):
            reasoning += part.get("thinking") or part["text"]
        elif kind and (flags := [key for key in part if key in MEANINGFUL - {kind, *ignored}]):
            raise unread_keys("A part of a message", flags)
        else:
            texts.append(part["text"] if kind and "text" in part else part)
    message["content"] = "".join(texts) if all(isinstance(text, str) for text in texts) else texts
    if (weight := _take(rest, WEIGHT)) not in (None, 1):
        message["weight"] = weight
    if calls:
        message["tool_calls"] = list(map(_call, calls))
    if reasoning:  # Templates know it by either name.
        message["reasoning_content"] = message["thinking"] = reasoning
    rest = {key: value for key, value in rest.items() if value not in ("", [])}
    return [*results, message | rest] if texts or not results else results


def _call(call: Object) -> Object:
    function = dict(call.get("function", call))
    arguments = _parsed(_take(function, ("arguments", "args", "input", "parameters")) or {})
    number = {"id": found} if (found := call.get("id", call.get("toolUseId"))) else {}
    return {**number, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _result(content: Any) -> str:
    if isinstance(content, list):
        return "".join(_result(part["text"] if "text" in part else part["json"]) for part in content)
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def _tools(tools: Any) -> Iterator[Object]:
    for tool in map(_parsed, _listed(tools)):
        if group := _take(tool := dict(tool), ("tools", "functionDeclarations", "function_declarations")):
            yield from _tools(group)
            continue
        function = dict(_take(tool, ("function", "toolSpec")) or _without(tool, ["type"]))
        if schema := _take(function, ("parameters", "input_schema", "inputSchema")):
            function["parameters"] = _parsed(schema.get("json", schema) if isinstance(schema, dict) else schema)
        # In one order, since a template writes them as JSON.
        first = {"name": function["name"]} | {key: function[key] for key in ("description",) if key in function}
        yield {"type": "function", "function": first | function}


def _take(found: Object, keys: Collection[str]) -> Any:
    for key in keys:
        if key in found:
            return found.pop(key)
    return None


def _without(found: Object, keys: Collection[str]) -> Object:
    return {key: value for key, value in found.items() if key not in keys}


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else [] if value is None else [value]


def _parsed(value: Any) -> Any:
    """Parse a field that is stored as JSON text, as fields whose shape varies by row often are."""
    if not isinstance(value, str):
        return value
    check_nesting(value, "A string of JSON in it")
    try:
        return json.loads(value)
    except json.JSONDecodeError as error:
        raise InputError(f"It has {value[:40]!r} in place of a list, an object or their JSON. Fix that.") from error
