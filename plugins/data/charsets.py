"""Turning the bytes of a user's file into text. The ssh cluster imports this, so it must not import torch."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice

from runner.errors import InputError

GUESSED = "not UTF-8, so read as"
SAMPLE_LINES = 1000
CHARSETS_WITH_BOM = (
    "utf-8",
    "utf-32-le",
    "utf-32-be",
    "utf-16-le",
    "utf-16-be",
)  # UTF-32's mark begins as UTF-16's does.


def find_charset(content: bytes, unmarked: str | None = None) -> str:
    """That of the byte-order mark, else `unmarked`, else UTF-8 if it is that, else chardet's guess."""
    if known := next((name for name in CHARSETS_WITH_BOM if content.startswith("\ufeff".encode(name))), unmarked):
        return known
    with suppress(UnicodeError):
        content.decode()
        return "utf-8"
    import chardet  # Imported late, since most files are UTF-8.

    # chardet weighs only the start of its input, and a line of ASCII tells it nothing.
    lines = islice(re.finditer(rb"(?m)^[\0-\t\v-\x7f]*+[\x80-\xff].*\n?", content), SAMPLE_LINES)
    name = chardet.detect(
        b"".join(line[0] for line in lines),
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        exclude_encodings=CHARSETS_WITH_BOM[1:],  # Its lines may begin in the middle of such a character.
        prefer_superset=True,
        compat_names=False,
    )["encoding"]
    return name or "utf-8"


def decode(content: bytes, charset: str | None, notes: list[str]) -> str:
    """The text without its mark, and with one kind of line break. A guessed charset is added to `notes`."""
    name = charset or find_charset(content)
    try:
        text = content.decode(name).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    except LookupError as error:
        raise InputError(f"data.charset={name} is unknown. Name one such as utf-8 or cp1252.") from error
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(
            f"Line {line} is not {name} text. Save the file as UTF-8, or name its charset, as in data.charset=cp1252 "
            "or data.charset=utf-16-be."
        ) from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"Line {line} holds a NUL byte, so it is not {name} text.\n"
            "Save the file as plain text. If it is UTF-16, set data.charset=utf-16-le or data.charset=utf-16-be."
        )
    if not charset and not name.startswith("utf-"):
        # A wrongly guessed charset is visible in this sample.
        at = accent.start() if (accent := re.search(r"[^\0-\x7f]", text)) else 0
        notes.append(f"{GUESSED} {name}, as in {text[max(0, at - 8) : at + 12]!r}; see data.charset")
    return text


@contextmanager
def mentioning_guessed_charsets(notes: Sequence[str]) -> Iterator[None]:
    """A wrong charset garbles names and cells, and so may be behind any fault that is found after it."""
    try:
        yield
    except InputError as error:
        if guesses := [note for note in notes if GUESSED in note]:
            raise InputError(f"{error}\nOr a charset was guessed wrongly: {'. '.join(guesses)}.") from error
        raise
