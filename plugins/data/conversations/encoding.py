"""Tokenizing examples, and marking the tokens that the model must learn to generate."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .reading import Chat, Pair
from .templates import Template
from .vocabularies import Vocabulary


class Encoded(NamedTuple):
    tokens: np.ndarray
    counted: np.ndarray


NO_ANSWER = Encoded(np.zeros(0, dtype=np.int32), np.zeros(0, dtype=bool))


class Encoder:
    def __init__(self, vocabulary: Vocabulary, template: str | None) -> None:
        self.vocabulary, self.template = vocabulary, Template(vocabulary, template)

    def encode(self, example: Pair | Chat) -> list[Encoded]:
        """Encode an example as one or more rows. Each ends with a counted token, and its first token never counts."""
        if isinstance(example, Pair):
            return [self._trimmed(*self._pair(example))]
        if not example.answers:
            return [NO_ANSWER]
        rows = self._chat(example._replace(messages=example.messages[: example.answers[-1] + 1]))
        return [self._trimmed(*row) for row in rows]

    def _trimmed(self, tokens: np.ndarray, counted: np.ndarray) -> Encoded:
        if not counted.any():
            return NO_ANSWER
        if counted[0]:
            tokens, counted = np.r_[self.vocabulary.start, tokens], np.r_[False, counted]
        length = len(counted) if counted[-1] else np.flatnonzero(counted)[-1] + 1
        return Encoded(tokens[:length].astype(np.int32), counted[:length])

    def _pair(self, pair: Pair) -> Encoded:
        """The text is tokenized whole. A token that holds any of the completion counts."""
        if not pair.completion.strip():
            return NO_ANSWER
        opening, end = list(self.vocabulary.opening), self.vocabulary.end
        found = self.vocabulary.encode(pair.prompt + pair.completion)
        tokens, counted = found.numbers, np.arange(len(found.numbers)) >= found.ended_by(len(pair.prompt))
        if not counted.any():
            return NO_ANSWER
        # The file may have spelt these out.
        if tokens[: len(opening)].tolist() != opening:
            tokens, counted = np.r_[opening, tokens], np.r_[[False] * len(opening), counted]
        if end is not None and tokens[-1] != end:
            tokens, counted = np.r_[tokens, end], np.r_[counted, True]
        return Encoded(tokens, counted)

    def _chat(self, chat: Chat) -> Iterator[Encoded]:
        for text, spans in self.template.texts(chat):
            found = self.vocabulary.encode(text)
            counted = np.zeros(len(found.numbers), dtype=bool)
            for start, stop in spans:
                first = found.ended_by(start)
                if found.begins_before(first, start) and (
                    apart := self._tokenized_separately(text[:start], text[start:stop])
                ):
                    yield apart
                else:
                    counted[first : found.ended_by(stop - 1) + 1] = True
            if counted.any():
                yield Encoded(found.numbers, counted)

    def _tokenized_separately(self, prompt: str, answer: str) -> Encoded | None:
        """Tokenize prompt and answer apart, so that no token spans both. Returns None if that changes the text."""
        asked, written, whole = (self.vocabulary.encode(one).numbers for one in (prompt, answer, prompt + answer))
        tokens = np.r_[asked, written]
        if self.vocabulary.decode(tokens.tolist()) != self.vocabulary.decode(whole.tolist()):
            return None
        return Encoded(tokens, np.arange(len(tokens)) >= len(asked))
