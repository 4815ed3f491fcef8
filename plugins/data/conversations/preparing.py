"""Encoding a file once for all the replicas of a host, and for later runs."""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock, Timeout
from xxhash import xxh3_64_intdigest, xxh3_128

from runner.errors import InputError
from runner.files import cache_folder, make_folder, replacing, trim_cache
from runner.progress import report, still_working

from .encoding import NO_ANSWER, Encoder
from .forms import plain
from .migration import ReleasedEncoder
from .reading import example_of, rows_of

CACHE = "conversations"
REPORTED_ROWS = 1000
MIN_CACHED_BYTES = 2**18
MAX_CACHED_FILES = 8
MAX_WAIT_SECONDS = 1800


class Prepared(NamedTuple):
    """The rows of a file's examples, end to end and uncut."""

    tokens: np.ndarray
    counted: np.ndarray
    lengths: np.ndarray
    examples: np.ndarray
    """For each row, the number of its example."""
    places: np.ndarray
    """For each example, as in "line 3"."""
    keys: np.ndarray
    """For each example. Equal for its copies, whatever the model."""
    unread: np.ndarray


def prepared(name: str, content: bytes, encoder: Encoder, ignored: Collection[str]) -> Prepared:
    if len(content) < MIN_CACHED_BYTES:
        return _prepare(name, content, encoder, ignored)
    key = xxh3_128(content)
    code = [file.read_text("utf-8") for file in sorted(Path(__file__).parent.glob("*.py"))]
    settings = [code, type(encoder).__name__, encoder.template.source, list(ignored), encoder.vocabulary.described()]
    key.update(json.dumps(settings).encode())
    file = cache_folder(CACHE) / f"{key.hexdigest()}.npz"
    lock, deadline = FileLock(file.with_suffix(".lock")), monotonic() + MAX_WAIT_SECONDS
    try:
        with suppress(OSError, NotImplementedError):  # Without a cache, each process does the work itself.
            make_folder(file.parent)
            file.parent.chmod(0o700)  # Tokens are as private as their text.
            while not lock.is_locked and monotonic() < deadline:
                with suppress(Timeout):
                    lock.acquire(timeout=1)
                still_working()
        with suppress(OSError, EOFError, ValueError, BadZipFile), file.open("rb") as stored:  # Zip has checksums.
            return Prepared(**np.load(stored))
        found = _prepare(name, content, encoder, ignored)
        with suppress(OSError):
            with replacing(file, sync=False) as written:
                np.savez(written, **found._asdict())
            trim_cache(CACHE, "*.npz", MAX_CACHED_FILES)
        return found
    finally:
        lock.release()


def _prepare(name: str, content: bytes, encoder: Encoder, ignored: Collection[str]) -> Prepared:
    rows, examples, places, keys, unread = [], [], [], [], set[str]()
    as_released = isinstance(encoder, ReleasedEncoder)
    for number, (place, row) in enumerate(rows_of(content, as_released)):
        still_working()
        if number % REPORTED_ROWS == 0 and number:
            report(name, number, None, "row")
        try:
            is_converted = isinstance(row, dict) and not as_released
            example = example_of(plain(row, ignored, unread) if is_converted else row, as_released)
            rows += (its := encoder.encode(example))
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
        examples += [number] * len(its)
        places.append(place)
        keys.append(xxh3_64_intdigest(json.dumps(example, sort_keys=True, default=str).encode()))
    tokens, counted = map(np.concatenate, zip(NO_ANSWER, *rows, strict=True))
    lists = [len(row.tokens) for row in rows], examples, places, np.array(keys, np.uint64), sorted(unread)
    return Prepared(tokens, counted, *map(np.array, lists))
