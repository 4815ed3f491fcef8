"""Caching a file's encoding, so that it is computed once for all replicas of a host, and for later runs."""

import json
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128

from runner.files import cache_folder, make_folder, replacing, trim_cache
from runner.progress import report, still_working

from ..download import acquire_lock
from ..opening import errors_about
from .encoding import NO_ANSWER, Encoder
from .forms import plain
from .migration import LegacyEncoder
from .reading import example_of, rows_of

CACHE = "conversations"
REPORTED_ROWS = 1000
MIN_CACHED_BYTES = 2**18
MAX_CACHED_FILES = 8
MAX_WAIT_SECONDS = 1800


class Prepared(NamedTuple):
    """A file's encoded rows, concatenated and not truncated."""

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
    with ExitStack() as lock:
        with suppress(OSError, NotImplementedError):  # Without a cache, each process does the work itself.
            make_folder(file.parent)
            file.parent.chmod(0o700)  # Tokens are as private as their text.
            lock.enter_context(acquire_lock(file.with_suffix(".lock"), MAX_WAIT_SECONDS))
        with suppress(OSError, EOFError, ValueError, BadZipFile), file.open("rb") as stored:  # Zip has checksums.
            return Prepared(**np.load(stored))
        found = _prepare(name, content, encoder, ignored)
        with suppress(OSError):
            with replacing(file, sync=False) as written:
                np.savez(written, **found._asdict())
            trim_cache(CACHE, "*.npz", MAX_CACHED_FILES)
        return found


def _prepare(name: str, content: bytes, encoder: Encoder, ignored: Collection[str]) -> Prepared:
    rows, examples, places, keys, unread = [], [], [], [], set[str]()
    is_legacy = isinstance(encoder, LegacyEncoder)
    for number, (place, row) in enumerate(rows_of(content, is_legacy)):
        still_working()
        if number % REPORTED_ROWS == 0 and number:
            report(name, number, None, "row")
        with errors_about(place):
            is_converted = isinstance(row, dict) and not is_legacy
            example = example_of(plain(row, ignored, unread) if is_converted else row, is_legacy)
            rows += (its := encoder.encode(example))
        examples += [number] * len(its)
        places.append(place)
        keys.append(xxh3_64_intdigest(json.dumps(example, sort_keys=True, default=str).encode()))
    tokens, counted = map(np.concatenate, zip(NO_ANSWER, *rows, strict=True))
    lists = [len(row.tokens) for row in rows], examples, places, np.array(keys, np.uint64), sorted(unread)
    return Prepared(tokens, counted, *map(np.array, lists))
