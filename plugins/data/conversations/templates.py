"""Finding what a chat template makes the model read and generate, by rendering it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import count
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

from runner.errors import InputError

from .forms import REASONING, unread_keys
from .reading import Chat, Message
from .vocabularies import ByteVocabulary, Vocabulary

# The prompt ends without a space, since most tokenizers join one to the word that follows.
PLAIN = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' and eos_token else '' }}{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
# Characters for private use, which no template trims or writes.
PLACEHOLDER, NEXT = "\U000f0001\U000f0002", "\U000f0003"
ASKED, ANSWERED = {"role": "user", "content": "?"}, {"role": "assistant", "content": PLACEHOLDER}
KNOWN_KEYS = {"role", "content", "weight", "tool_calls", "tool_call_id", "name", "id", *REASONING}


class Text(NamedTuple):
    """One row. It ends with its last answer."""

    text: str
    spans: list[tuple[int, int]]
    """Each answer's characters, from the end of its generation prompt to the end of its stop token."""


def read_template(setting: str | None) -> str | None:
    if setting is None or setting == "plain":
        return setting and PLAIN
    try:
        return Path(setting).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"data.chat_template={setting} cannot be read: {error}.\nName a file of Jinja in UTF-8, or give plain."
        ) from error


class Template:
    def __init__(self, vocabulary: Vocabulary, source: str | None) -> None:
        self._vocabulary, self._checked = vocabulary, set[Any]()
        self.source = PLAIN if source is None and isinstance(vocabulary, ByteVocabulary) else source

    def texts(self, chat: Chat) -> list[Text]:
        """Render a chat as rows. Answers share a row as long as the template leaves the earlier ones unchanged."""
        self._check(chat)
        texts: list[Text] = []
        for number, prompt, whole in self._turns(chat):
            content = chat.messages[number]["content"].strip()
            # Some cut reasoning out of the content. Others only space its tags anew.
            if whole.find(content, len(prompt)) < 0 and not set(_words(content)) <= set(_words(whole[len(prompt) :])):
                raise _dropped(f"part of the content of message {number + 1}")
            earlier = texts.pop().spans if texts and prompt.startswith(texts[-1].text) else []
            texts.append(Text(whole, [*earlier, (len(prompt), len(whole))]))
        return texts

    def render(self, messages: list[Message], variables: dict[str, Any], prompts: bool = False) -> str:
        if self.source is None and not self._vocabulary.has_template:
            raise InputError(
                f"It holds messages, and the tokenizer of {self._vocabulary.name} has no chat template.\n"
                'Set data.chat_template=plain for "User: …" and "Assistant: …", name a Jinja file there, or choose a '
                "model that was tuned for chat."
            )
        try:
            return self._vocabulary.render(messages, self.source, variables | {"add_generation_prompt": prompts})
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(
                f"The chat template refuses it: {error}\nFix the row, or set data.chat_template to another template."
            ) from error

    def content_span(self, messages: list[Message], variables: Any, number: int, text: str) -> tuple[int, int]:
        """The span of an answer in `text`, found by rendering again with a placeholder in its place."""
        before, *others = self.render([*messages[:number], ANSWERED, *messages[number + 1 :]], variables).split(
            PLACEHOLDER
        )
        if len(others) != 1:
            raise InputError(
                f"The chat template writes the content of message {number + 1} {len(others)} times.\n"
                "Set data.chat_template to one that writes each answer once."
            )
        start = shared_prefix(text, before)
        return start, len(text) - shared_prefix(text[start:][::-1], others[0][::-1])

    def _turns(self, chat: Chat) -> Iterator[tuple[int, str, str]]:
        """For each answer: its generation prompt, and that prompt followed by all that the model must generate."""
        messages = chat.messages
        if any("tool_calls" in one for one in messages) and self._needs_json_arguments:
            messages = list(map(_with_json_arguments, messages))
        for number in chat.answers:
            prompt = self.render(messages[:number], chat.variables, prompts=True)
            whole = self.render(messages[: number + 1], chat.variables)
            if not whole.startswith(prompt):  # As where the system prompt moves to the last message.
                start, _ = self.content_span(messages[: number + 1], chat.variables, number, whole)
                whole = prompt + whole[start:]
                if prompt.rstrip().endswith("<think>") and "</think>" not in whole[len(prompt) :]:
                    raise InputError(
                        f"The chat template opens an answer with <think>, and writes no reasoning for message "
                        f"{number + 1}.\nGive that message its reasoning_content, give the row "
                        '"chat_template_kwargs": {"enable_thinking": false}, or set data.chat_template to another.'
                    )
            surplus, missing = self._ending_of_call if "tool_calls" in messages[number] else self._ending
            yield number, prompt, whole.removesuffix(surplus) + missing

    @cached_property
    def _ending(self) -> tuple[str, str]:
        return self._ending_before("user")

    @cached_property
    def _ending_of_call(self) -> tuple[str, str]:
        with suppress(InputError):
            return self._ending_before("tool") if self._ending[1] else self._ending
        return self._ending

    def _ending_before(self, role: str) -> tuple[str, str]:
        """The text that the template puts after a final answer's stop token, and the text to add if it has none."""
        last = self.render([ASKED, ANSWERED], {}).rpartition(PLACEHOLDER)[2]
        followed = self.render([ASKED, ANSWERED, {"role": role, "content": NEXT}], {})
        between, end = followed.rpartition(PLACEHOLDER)[2].partition(NEXT)[0], self._vocabulary.end_text
        if end and end in last[: shared_prefix(last, between)]:
            return last.partition(end)[2], ""
        if stop := self._vocabulary.after_control(last):
            return last[stop:], ""
        # GLM stops at the token that opens the next turn.
        return last, between[: self._vocabulary.after_control(between)] or end or last

    @cached_property
    def _needs_json_arguments(self) -> bool:
        """Whether a call's arguments must be text. Given a mapping, such a template fails, or writes Python."""
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"key": "value"}}}
        with suppress(InputError):
            return "{'key'" in self.render([ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}], {})
        return True

    def _check(self, chat: Chat) -> None:
        """Refuse a template that drops data, by marking each part of the chat and looking for the marks in its rows."""
        keys = [(one["role"], bool(one["content"]), len(one.get("tool_calls", ())), *one) for one in chat.messages]
        if (shape := (*keys, *chat.answers, *chat.variables)) in self._checked:
            return
        first = chat.messages[: chat.answers[0]]
        prompt = self.render(first, chat.variables, prompts=True)
        for name in sorted(chat.variables.keys() & {"tools", "documents"}):
            if prompt == self.render(first, {key: one for key, one in chat.variables.items() if key != name}, True):
                raise _dropped(f"its {name}", name)
        source, numbers = self._vocabulary.source(self.source, chat.variables), count()
        marks: dict[str, tuple[str, str]] = {}

        def mark(part: str, key: str = "") -> str:
            marks[word := f"mark{next(numbers)}x"] = (f"the {part} of message {number + 1}", key)
            return word

        marked = []
        for number, message in enumerate(chat.messages):
            if unknown := [key for key in message if key not in KNOWN_KEYS and not _names(source, key)]:
                raise unread_keys(f"Message {number + 1}", unknown)
            marked.append(one := {**message, "content": message["content"] and message["content"] + mark("content")})
            if "reasoning_content" in one and number in chat.answers:
                one["reasoning_content"] = one["thinking"] = mark("reasoning", ",".join(REASONING))
            if calls := one.get("tool_calls"):
                one["tool_calls"] = [
                    {**call, "function": {"name": mark("tool calls"), "arguments": {"key": mark("tool calls")}}}
                    for call in calls
                ]
        written = "".join(whole for *_, whole in self._turns(chat._replace(messages=marked)))
        if lost := [part for word, part in marks.items() if word not in written]:
            raise _dropped(*lost[0])
        self._checked.add(shape)


def _dropped(part: str, keys: str = "") -> InputError:
    return InputError(
        f"The chat template does not write {part}, so the model would not learn from the row as it is.\n"
        f"Set data.chat_template to one that does, or {f'set data.ignore_keys=[{keys}]' if keys else 'fix the row'}."
    )


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", re.sub(r"</?\w+>", " ", text))


def _names(source: str, key: str) -> bool:
    return bool(re.search(rf"""[.'"]{re.escape(key)}\b""", source))


def shared_prefix(one: str, other: str) -> int:
    """How many of their first characters are equal."""
    return len(commonprefix([one, other]))  # noqa: RUF071


def _with_json_arguments(message: Message) -> Message:
    def written(function: Message) -> Message:
        return {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [{**call, "function": written(call["function"])} for call in message.get("tool_calls", ())]
    return {**message, "tool_calls": calls} if calls else message
