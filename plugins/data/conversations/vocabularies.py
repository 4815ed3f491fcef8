"""A pretrained model's tokenizer, and bytes for a model that has none, in the one form that encoding needs."""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment

from runner.errors import InputError

from .reading import Chat

MARKS_ANSWERS = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
# Some templates write today's date, with which a run's rows would change overnight. This one is Llama 3's default.
DATE = datetime(2024, 7, 26)
FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('%{code}', '{DATE:%{code}}')" for code in [*"aAbBdeFHImMpSTyY", "-d"])
    + " }}{% endmacro %}{{ '' }}"
)


class Tokens(NamedTuple):
    numbers: np.ndarray
    starts: np.ndarray
    """Where each begins in the text, in characters."""
    stops: np.ndarray

    def touching(self, start: int, stop: int) -> np.ndarray:
        """For each token, whether it holds any of those characters."""
        return (self.stops > start) & (self.starts < stop)


class Pieces:
    def __init__(self, tokenizer: Any) -> None:
        self.name, self.size, self.limit = tokenizer.name_or_path, len(tokenizer), tokenizer.model_max_length
        if not tokenizer.is_fast:
            raise InputError(
                f"The tokenizer of {self.name} cannot say where its tokens lie in a text, so no answer can be found.\n"
                "Choose a model that has a tokenizer.json."
            )
        self._tokenizer, self.has_template = tokenizer, bool(tokenizer.chat_template)
        self.end: int | None = tokenizer.eos_token_id
        self.start: int = next(token for token in (tokenizer.bos_token_id, self.end, 0) if token is not None)
        probe = tokenizer("a", return_special_tokens_mask=True)
        self.opening: list[int] = probe["input_ids"][: [*probe["special_tokens_mask"], 0].index(0)]
        """What the tokenizer puts before a text."""
        # Some add runs of spaces, which end no turn.
        added = [number for number, token in tokenizer.added_tokens_decoder.items() if token.content.strip()]
        self.controls = np.array(sorted({*added, *tokenizer.all_special_ids}))

    def encode(self, text: str) -> Tokens:
        found = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, stops = np.array(found["offset_mapping"], dtype=np.int64).reshape(-1, 2).T
        # Some trim spaces from the offsets, which leaves a token of spaces with none of its characters.
        return Tokens(np.array(found["input_ids"], dtype=np.int32), np.minimum(starts, stops - 1), stops)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens)

    def render(self, chat: Chat, template: str | None) -> str:
        return self._applied(chat, template, tokenize=False)

    def marked(self, chat: Chat, template: str | None) -> np.ndarray | None:
        """For each token, whether the template has it in a `generation` block. None if it has no such blocks."""
        if not MARKS_ANSWERS.search(self._tokenizer.get_chat_template(template, chat.tools)):
            return None
        found = self._applied(chat, template, return_assistant_tokens_mask=True, tokenizer_kwargs={"verbose": False})
        return np.array(found["assistant_masks"], dtype=bool)

    def _applied(self, chat: Chat, template: str | None, **settings: Any) -> Any:
        template = self._tokenizer.get_chat_template(template, chat.tools)
        template = FIXED_CLOCK + template if "strftime_now" in template else template
        return self._tokenizer.apply_chat_template(chat.messages, chat.tools, chat_template=template, **settings)


class Bytes:
    """A token for each byte of UTF-8. The control character for "end of text" ends an answer."""

    name, size, limit, has_template = "bytes", 256, 2**31, False
    start = end = 3
    opening: Sequence[int] = ()
    controls = np.array([end])

    def encode(self, text: str) -> Tokens:
        numbers = np.frombuffer(text.encode(), dtype=np.uint8).astype(np.int32)
        stops = np.cumsum(numbers & 0xC0 != 0x80)  # All bytes but a character's first begin with the bits 10.
        return Tokens(numbers, stops - 1, stops)

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="replace")

    def render(self, chat: Chat, template: str | None) -> str:
        return _compiled(template).render(messages=chat.messages, tools=chat.tools, eos_token=chr(self.end))

    def marked(self, chat: Chat, template: str | None) -> None:
        return None


@cache
def _compiled(template: str) -> Template:
    return ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(template)
