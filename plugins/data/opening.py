"""The one way to open a data file: local or at a URL, compressed or not, and within the limits of size."""

import mmap
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet

from runner.errors import InputError
from runner.progress import still_working

from .urls import CHUNK_BYTES, check_expansion, fetch, retried

MAX_BYTES = 4 * 2**30
MAX_LINE_BYTES = 16 * 2**20
MAX_CELLS = 2**31
MAX_KEPT_FILES = 256  # Each holds a file descriptor.
PARQUET = b"PAR1"
# By the first bytes, since a server may already have undone what the name says.
CODECS = {"gzip": rb"\x1f\x8b", "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)", "lz4": rb'\x04"M\x18', "zstd": rb"\(\xb5/\xfd"}

Kept = dict[str, Any]
"""Copies of fetched files, by URL."""


@contextmanager
def errors_about(source: str) -> Iterator[None]:
    """Prefix the message of an InputError with the file, line or block that is being read."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


@contextmanager
def _explaining_read_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"It cannot be read: {str(error)[:300]}.\nReplace it with an undamaged copy.") from error


@contextmanager
def opened(path: str, kept: Kept | None = None) -> Iterator[IO[bytes]]:
    """Open the stored bytes as a seekable file. A URL that is in `kept` is not downloaded again."""
    if "://" in (local := path.removeprefix("file://")):
        file = pa.BufferReader(_copy(path, {} if kept is None else kept))
    elif Path(local).expanduser().is_dir():
        raise InputError("It is a folder. Name one file, or set data=shards to read many.")
    else:
        file = retried(lambda: Path(local).expanduser().open("rb"), local)
    with _explaining_read_errors(), file:
        yield file


def _copy(url: str, kept: Kept) -> Any:
    """Download into an unnamed temporary file, which no other user can open and no crash leaves behind.

    It is mapped, so that forked loader workers share it without sharing a position.
    """
    if url in kept:
        return kept[url]
    with tempfile.TemporaryFile() as file:
        fetch(url, file)
        copy = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.tell() else b""
    if len(kept) < MAX_KEPT_FILES and sum(map(len, kept.values())) < shutil.disk_usage(tempfile.gettempdir()).free:
        kept[url] = copy
    return copy


def chunks(file: IO[bytes]) -> Iterator[bytes]:
    """The content, decompressed."""
    head = file.read(10)
    file.seek(0)
    codec = next((name for name, start in CODECS.items() if re.match(start, head)), None)
    stream = pa.CompressedInputStream(file, codec) if codec else file
    done = 0
    while chunk := stream.read(CHUNK_BYTES):
        done += len(chunk)
        check_expansion(done, file.tell())
        still_working()
        yield chunk


def read(path: str, max_bytes: float = MAX_BYTES) -> bytes:
    """The whole content."""
    with opened(path) as file:
        stored, parts, done = file.seek(0, 2), [], 0
        file.seek(0)
        for chunk in chunks(file):
            parts.append(chunk)
            if max(stored, done := done + len(chunk)) > max_bytes:
                raise InputError(
                    f"It is read into memory, which may take at most {max_bytes / 2**20:,.0f} MiB of it.\n"
                    "Name a part of it, or stream a table with data=shards."
                )
    return b"".join(parts)


def check_lines(content: bytes, lines_before: int = 0, may_be_array: bool = False) -> None:
    """Refuse overlong lines in a file with one row per line. A JSON array may be written on a single line."""
    start = 0
    while len(content) - start > MAX_LINE_BYTES:
        if (end := max(content.rfind(mark, start, start + MAX_LINE_BYTES + 1) for mark in b"\n\r")) < 0:
            if may_be_array and re.match(rb"(\xef\xbb\xbf)?\s*\[\s*\{", content):
                return
            number = lines_before + content.count(b"\n", 0, start) + 1
            raise InputError(
                f"Line {number} is longer than the limit of {MAX_LINE_BYTES // 2**20} MiB. Put one row on each line."
            )
        start = end + 1


def parquet_table(content: bytes) -> pa.Table:
    with _explaining_read_errors():
        file = pyarrow.parquet.ParquetFile(pa.BufferReader(content))
        if (cells := file.metadata.num_rows * file.metadata.num_columns) > MAX_CELLS:
            raise InputError(f"It has {cells:,} cells, and the limit is {MAX_CELLS:,}. Stream it with data=shards.")
        return file.read(use_threads=False)
