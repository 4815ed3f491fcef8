"""One interface for a pretrained model's tokenizer, and for bytes where a model has none."""

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cache
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment

from runner.errors import InputError
from runner.internals.transformers import compiled_chat_template

from .reading import Message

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
    span: Callable[[int], tuple[int, int]]
    """Where a token begins and ends in the text, in characters."""

    def ended_by(self, place: int) -> int:
        """How many tokens lie before that character."""
        return bisect_right(range(len(self.numbers)), place, key=lambda token: self.span(token)[1])

    def begins_before(self, token: int, place: int) -> bool:
        """Whether a token starts before that character, by the previous token's end, as starts may be trimmed."""
        return 0 < token < len(self.numbers) and self.span(token - 1)[1] < place


class ModelVocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self.name, self.size, self.limit = tokenizer.name_or_path, len(tokenizer), tokenizer.model_max_length
        if not tokenizer.is_fast:
            raise InputError(
                f"The tokenizer of {self.name} cannot say where its tokens lie in a text, so no answer can be found.\n"
                "Choose a model that has a tokenizer.json."
            )
        self._tokenizer, self.has_template = tokenizer, bool(tokenizer.chat_template)
        self.end: int | None = tokenizer.eos_token_id
        self.end_text: str = tokenizer.eos_token or ""
        self.start: int = next(token for token in (tokenizer.bos_token_id, self.end, 0) if token is not None)
        probe = tokenizer("a", return_special_tokens_mask=True)
        self.opening: list[int] = probe["input_ids"][: [*probe["special_tokens_mask"], 0].index(0)]
        """What the tokenizer puts before a text."""
        # Some add runs of spaces, which end no turn.
        added = [number for number, token in tokenizer.added_tokens_decoder.items() if token.content.strip()]
        self.controls = np.array(sorted({*added, *tokenizer.all_special_ids}))
        self._backend = tokenizer.backend_tokenizer  # The probe has turned its padding and truncation off.
        self._variables = {"tools": None, "documents": None, **tokenizer.special_tokens_map}

    def described(self) -> list[Any]:
        """Everything that decides a chat's tokens, as a cache key."""
        settings = [self._tokenizer.chat_template, self._tokenizer.special_tokens_map, self.opening]
        return [self._backend.to_str(), self._backend.encode_special_tokens, *settings, version("transformers")]

    def encode(self, text: str) -> Tokens:
        _check_text(text)
        found = self._backend.encode(text, add_special_tokens=False)
        return Tokens(np.array(found.ids, dtype=np.int32), found.token_to_chars)

    def after_control(self, text: str) -> int:
        """Where its first special token ends, or 0."""
        found = self.encode(text)
        controls = np.flatnonzero(np.isin(found.numbers, self.controls))
        return found.span(int(controls[0]))[1] if len(controls) else 0

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens)

    def source(self, template: str | None, variables: dict[str, Any]) -> str:
        return self._tokenizer.get_chat_template(template, variables.get("tools"))

    def render(self, messages: list[Message], template: str | None, variables: dict[str, Any]) -> str:
        compiled, names = _with_globals(self.source(template, variables))
        # Template.render would merge the globals again on each call, which is slower than a short chat's rendering.
        context = compiled.new_context({**names, **self._variables, **variables, "messages": messages}, shared=True)
        return "".join(compiled.root_render_func(context))

    def marked(self, messages: list[Message], template: str | None, variables: dict[str, Any]) -> np.ndarray | None:
        """For each token, whether the template has it in a `generation` block. None if it has no such blocks."""
        if not MARKS_ANSWERS.search(source := _with_fixed_clock(self.source(template, variables))):
            return None
        settings = {"return_assistant_tokens_mask": True, "tokenizer_kwargs": {"verbose": False}}
        found = self._tokenizer.apply_chat_template(messages, chat_template=source, **variables, **settings)
        return np.array(found["assistant_masks"], dtype=bool)


class ByteVocabulary:
    """A token for each byte of UTF-8. The control character for "end of text" ends an answer."""

    name, size, limit, has_template = "bytes", 256, 1024, False
    start = end = 3
    end_text = chr(end)
    opening: Sequence[int] = ()
    controls = np.array([end])

    def described(self) -> str:
        return self.name

    def after_control(self, text: str) -> int:
        return text.find(self.end_text) + 1

    def encode(self, text: str) -> Tokens:
        _check_text(text)
        numbers = np.frombuffer(text.encode(), dtype=np.uint8).astype(np.int32)
        stops = np.cumsum(numbers & 0xC0 != 0x80)  # All bytes but a character's first begin with the bits 10.
        return Tokens(numbers, lambda token: (stops[token] - 1, stops[token]))

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="replace")

    def source(self, template: str | None, variables: dict[str, Any]) -> str:
        return template or ""

    def render(self, messages: list[Message], template: str | None, variables: dict[str, Any]) -> str:
        return _compiled(template).render({"tools": None, **variables}, messages=messages, eos_token=self.end_text)

    def marked(self, *_: Any) -> None:
        return None


Vocabulary = ModelVocabulary | ByteVocabulary


@cache
def _with_fixed_clock(template: str) -> str:
    return FIXED_CLOCK + template if "strftime_now" in template else template


@cache
def _with_globals(template: str) -> tuple[Template, dict[str, Any]]:
    compiled = compiled_chat_template(_with_fixed_clock(template))
    return compiled, dict(compiled.globals)


def _check_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeError as error:
        raise InputError("It holds half of a surrogate pair, as a cut emoji does. Fix or remove it.") from error


@cache
def _compiled(template: str) -> Template:
    return ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(template)
