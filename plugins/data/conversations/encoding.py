"""From an example to its tokens, and to which of them are the answers'."""

from os.path import commonprefix
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runner.errors import InputError

from .reading import Chat, Pair
from .vocabularies import Bytes, Pieces, Tokens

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
STAND_IN = "\U000f0001\U000f0002"


class Encoded(NamedTuple):
    tokens: np.ndarray
    counted: np.ndarray


NO_ANSWER = Encoded(np.zeros(0, dtype=np.int32), np.zeros(0, dtype=bool))


def read_template(setting: str | None) -> str | None:
    if setting is None or setting == "plain":
        return setting and PLAIN
    try:
        return Path(setting).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"data.chat_template={setting} cannot be read: {error}.\nName a file of Jinja in UTF-8, or give plain."
        ) from error


class Encoder:
    """A text is tokenized whole, as the model will meet it. A token that holds any of an answer is the answer's."""

    def __init__(self, vocabulary: Pieces | Bytes, template: str | None) -> None:
        self._vocabulary = vocabulary
        self._template = PLAIN if template is None and isinstance(vocabulary, Bytes) else template

    def encode(self, example: Pair | Chat) -> Encoded:
        """It ends with the last token that counts, and its first never counts."""
        tokens, counted = self._pair(example) if isinstance(example, Pair) else self._chat(example)
        if not counted.any():
            return NO_ANSWER
        if counted[0]:
            tokens, counted = np.r_[self._vocabulary.start, tokens], np.r_[False, counted]
        length = np.flatnonzero(counted)[-1] + 1
        return Encoded(tokens[:length].astype(np.int32), counted[:length])

    def _pair(self, pair: Pair) -> Encoded:
        if not pair.completion.strip():
            return NO_ANSWER
        text, opening, end = pair.prompt + pair.completion, list(self._vocabulary.opening), self._vocabulary.end
        found = self._tokens(text)
        tokens, counted = found.numbers, found.stops > len(pair.prompt)
        if not counted.any():
            return NO_ANSWER
        # The file may have spelt these out.
        if tokens[: len(opening)].tolist() != opening:
            tokens, counted = np.r_[opening, tokens], np.r_[[False] * len(opening), counted]
        if end is not None and tokens[-1] != end:
            tokens, counted = np.r_[tokens, end], np.r_[counted, True]
        return Encoded(tokens, counted)

    def _chat(self, chat: Chat) -> Encoded:
        if not chat.answers:
            return NO_ANSWER
        chat = chat._replace(messages=chat.messages[: chat.answers[-1] + 1])
        text = self._render(chat)
        found, spans = self._tokens(text), [self._span(chat, number, text) for number in chat.answers]
        closing, counted = text[spans[-1][1] :], np.zeros(len(found.numbers), dtype=bool)
        for start, stop in spans:
            if stop > start:
                counted |= found.touching(start, stop)
                counted[self._end_of_turn(found, stop, stop + _alike(text[stop:], closing))] = True
        if (marked := self._vocabulary.marked(chat, self._template)) is not None:
            edges = np.flatnonzero(np.diff(np.r_[False, marked, False]))
            for first, last in edges.reshape(-1, 2):  # A block around a turn that is not to be learnt stays out.
                counted[first:last] = counted[first:last].any()
        return Encoded(found.numbers, counted)

    def _span(self, chat: Chat, number: int, text: str) -> tuple[int, int]:
        """Where an answer lies: what changes when another takes its place.

        Comparing with the turns so far would not do, since many templates write a turn anew once others follow it.
        """
        messages = [*chat.messages[:number], {"role": "assistant", "content": STAND_IN}, *chat.messages[number + 1 :]]
        before, *others = self._render(chat._replace(messages=messages)).split(STAND_IN)
        if len(others) != 1:
            raise InputError(
                f"The chat template writes the content of message {number + 1} {len(others)} times.\n"
                "Set data.chat_template to one that writes each answer once."
            )
        start = _alike(text, before)
        return start, len(text) - _alike(text[start:][::-1], others[0][::-1])

    def _end_of_turn(self, found: Tokens, start: int, stop: int) -> np.ndarray:
        """Of the tokens that close a turn, those up to the first special one. At that one the model is stopped."""
        closing = np.flatnonzero(found.touching(start, stop))
        special = np.flatnonzero(np.isin(found.numbers[closing], self._vocabulary.controls))
        return closing[: special[0] + 1] if len(special) else closing

    def _tokens(self, text: str) -> Tokens:
        try:
            text.encode()
        except UnicodeError as error:
            raise InputError("It holds half of a surrogate pair, as a cut emoji does. Mend or remove it.") from error
        return self._vocabulary.encode(text)

    def _render(self, chat: Chat) -> str:
        if self._template is None and not self._vocabulary.has_template:
            raise InputError(
                f"It holds messages, and the tokenizer of {self._vocabulary.name} has no chat template.\n"
                'Set data.chat_template=plain for "User: …" and "Assistant: …", name a Jinja file there, or choose a '
                "model that was tuned for chat."
            )
        try:
            return self._vocabulary.render(chat, self._template)
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(
                f"The chat template refuses it: {error}\nMend the row, or set data.chat_template to another template."
            ) from error


def _alike(one: str, other: str) -> int:
    """How many of their first characters are equal."""
    return len(commonprefix([one, other]))  # noqa: RUF071
