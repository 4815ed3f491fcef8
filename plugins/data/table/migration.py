"""Keeping a stored run's rows where its files were decoded in another way, as by an earlier release's guesses."""

import codecs
import re
from contextlib import suppress
from pathlib import Path

from runner.contracts import Config
from runner.errors import InputError

from ..charsets import GUESSED
from ..opening import chunks, opened
from ..urls import file_name

GUESS = re.compile(rf"([^?]*).*: {GUESSED} (?!utf-16)([\w-]+)")
SIGNATURES = (b"PAR1", b"PK\x03\x04", codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def stored_charsets(data: Config, stored: Config, notes: list[str], folder: str) -> list[str | None]:
    """For path, val_path and test_path: the charset that the run had, or None for a file that needs no guess."""
    guesses = [match.groups() for note in notes if (match := GUESS.match(note))]
    charsets = []
    for key in ("path", "val_path", "test_path"):
        # Notes name no folder, so files of one name take theirs in the order in which they were read.
        name, guess = next((one for one in guesses if one[0] == file_name(stored[key] or "")), ("", None))
        charset = guess if file_name(data[key] or "") == name else None  # A URL is not fetched for this.
        if data[key] and "://" not in data[key]:
            charset = _charset(Path(folder, Path(data[key]).expanduser()), guess)
        if guess and charset == guess:
            guesses.remove((name, guess))
        charsets.append(charset)
    return charsets


def _charset(file: Path, guess: str | None) -> str | None:
    """The stored guess, unless the file contradicts it: it may be a new file, or have been saved again."""
    with suppress(InputError, UnicodeError), opened(str(file)) as stream:
        parts = chunks(stream)
        head = (first := next(parts, b""))[:400]
        if head.startswith(SIGNATURES):
            return None
        if head.count(0) > len(head) / 4:  # UTF-16 without a mark was known by this, and left no note.
            return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
        if guess:
            b"".join([first, *parts]).decode("utf-8")
        return None
    return guess
