"""The tokens that counted until release 0.2, which a stored run keeps."""

from collections.abc import Iterator

import numpy as np

from .encoding import Encoded, Encoder
from .reading import Chat
from .templates import shared_prefix


class LegacyEncoder(Encoder):
    """An answer's content counted, up to the first special token after it, with the template's own marks."""

    def _chat(self, chat: Chat) -> Iterator[Encoded]:
        text = self.template.render(chat.messages, chat.variables)
        found = self.vocabulary.encode(text)
        spans = [self.template.content_span(chat.messages, chat.variables, number, text) for number in chat.answers]
        starts, stops = np.array(list(map(found.span, range(len(found.numbers))))).reshape(-1, 2).T
        # Some trim spaces from the offsets, which leaves a token of spaces with none of its characters.
        starts, closing, counted = np.minimum(starts, stops - 1), text[spans[-1][1] :], np.zeros(len(stops), bool)
        for start, stop in spans:
            if stop > start:
                counted |= (stops > start) & (starts < stop)
                ending = np.flatnonzero((stops > stop) & (starts < stop + shared_prefix(text[stop:], closing)))
                special = np.flatnonzero(np.isin(found.numbers[ending], self.vocabulary.controls))
                counted[ending[: special[0] + 1] if len(special) else ending] = True
        if (marked := self.vocabulary.marked(chat.messages, self.template.source, chat.variables)) is not None:
            edges = np.flatnonzero(np.diff(np.r_[False, marked, False]))
            for first, last in edges.reshape(-1, 2):
                counted[first:last] = counted[first:last].any()
        yield Encoded(found.numbers, counted)
