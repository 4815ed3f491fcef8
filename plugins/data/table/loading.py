"""The bytes of a table's file, from a path or a URL."""

from pathlib import Path

import pyarrow as pa

from runner.errors import InputError
from runner.progress import still_working

from ..urls import file_system, without_query

CODECS = {".gz": "gzip", ".bz2": "bz2", ".lz4": "lz4", ".zst": "zstd"}


def load(path: str, timeout: float) -> bytes:
    """Decompressed, if the name ends as a compressed file's does."""
    if "://" in path:
        source = pa.py_buffer(_fetch(path, timeout))
    elif Path(source := str(Path(path).expanduser())).is_dir():
        raise InputError("It is a folder. Name one file, or set data=shards to read many.")
    with pa.input_stream(source, CODECS.get(Path(without_query(path)[0]).suffix)) as stream:
        content: bytes = stream.read()
    return content


def _fetch(url: str, timeout: float) -> bytearray:
    content = bytearray()
    try:
        system, inner = file_system(url, timeout)
        # Without blocks it is one plain request, which any web server answers.
        with system.open(inner + without_query(url)[1], "rb", block_size=0) as file:
            while chunk := file.read(1 << 20):
                content += chunk
                still_working()
    except Exception as error:  # Each file system has errors of its own.
        cause = error.__cause__ or error  # fsspec calls any failed request a missing file.
        raise InputError(f"It cannot be fetched: {type(cause).__name__}: {cause}.\nCheck the address.") from error
    return content
