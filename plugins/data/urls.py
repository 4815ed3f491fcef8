"""Reaching a file by its path or fsspec URL. The config check imports this, so it must not import torch."""

import errno
import os
import posixpath
import re
import time
from collections.abc import Callable
from itertools import count
from typing import IO, Any, TypeVar
from urllib.parse import urlsplit

from fsspec.core import url_to_fs

from runner import progress
from runner.errors import InputError

T = TypeVar("T")

SECONDS_OUTSIDE_A_RUN = 120
PAUSES = (0.25, 0.5, 1, 2)
"""The seconds before each retry."""
CHUNK_BYTES = 2**20
FREELY_EXPANDED_BYTES = 256 * 2**20
MAX_EXPANSION = 100


def is_web(path: str) -> bool:
    return path.lower().startswith(("http://", "https://"))


def without_query(path: str) -> tuple[str, str]:
    """A web address up to its question mark, and the rest. In any other path the mark is a glob's."""
    address, mark, query = path.partition("?")
    is_query = is_web(path) and ("=" in query or "." not in query)
    return (address, mark + query) if is_query else (path, "")


def redacted(path: str) -> str:
    """The path without a URL's user, password and query, which may be credentials. Use it in messages."""
    return re.sub(r"(?<=://)[^/]*@", "", without_query(path)[0])


def file_name(path: str) -> str:
    return posixpath.basename(redacted(path).rstrip("/"))


def file_system(path: str, timeout: float | None = None) -> tuple[Any, str]:
    """The fsspec file system and the path within it. It is built each time, as connections do not survive a fork."""
    (address, query), options = without_query(os.path.expanduser(path)), {}
    if is_web(path):
        from aiohttp import ClientTimeout

        timeout = timeout or (progress.process.timeout if progress.process else SECONDS_OUTSIDE_A_RUN)
        silence = timeout / (1 + len(PAUSES))  # All attempts share the timeout.
        client = {"timeout": ClientTimeout(sock_connect=silence, sock_read=silence), "trust_env": True}
        # A signature covers the address as it was written, so its escapes must stay.
        options = {"client_kwargs": client, "encoded": "%" in query}
    try:
        system, inner = url_to_fs(address, **options)
    except Exception as error:  # Some file systems connect here.
        raise InputError(f"It cannot be reached: {_reason(error, path)}.\nCheck its protocol.") from None
    return system, inner


def retried(action: Callable[[], T], path: str, position: Callable[[], int] = int) -> T:
    """Retry `action` after transient errors. The count of attempts restarts whenever `position` has grown."""
    failures, furthest = count(), 0
    while True:
        try:
            return action()
        except InputError:
            raise
        except Exception as error:  # Each file system has errors of its own.
            if position() > furthest:
                failures, furthest = count(), position()
            if "://" not in path or _is_permanent(error) or (failure := next(failures)) == len(PAUSES):
                # Not chained, since the library's own message quotes the whole URL.
                raise InputError(f"It cannot be read: {_reason(error, path)}.\nCheck the path.") from None
        progress.still_working()
        time.sleep(PAUSES[failure])


def fetch(url: str, file: IO[bytes]) -> None:
    """Copy the URL's bytes into an empty file. A broken transfer goes on where it stopped, if the server can."""
    system, inner = file_system(url)
    resuming: dict[str, str] | None = None

    def attempt() -> None:
        nonlocal resuming
        if is_web(url):
            headers = {"Accept-Encoding": "identity"}
            if resuming is not None:
                headers |= {"Range": f"bytes={file.tell()}-", **resuming}
            # Without blocks it is one plain request, which any server answers. Any size spares a request for it.
            source = system.open(inner + without_query(url)[1], block_size=0, size=1, headers=headers)
            reply, size = source.r.headers, source.r.content_length
            if source.r.status != 206:
                file.seek(0)
                file.truncate()
            version = reply.get("ETag") or reply.get("Last-Modified")
            # A range would count the encoded bytes, and the file holds decoded ones.
            resuming = None if "Content-Encoding" in reply else {"If-Range": version} if version else {}
        else:
            source = system.open(inner)
            size = getattr(source, "size", None)
            if file.tell():
                source.seek(file.tell())
        with source:
            start = file.tell()
            while chunk := source.read(CHUNK_BYTES):
                file.write(chunk)
                check_expansion(file.tell() - start, size or file.tell())
                if file.tell() // CHUNK_BYTES > (file.tell() - len(chunk)) // CHUNK_BYTES:
                    progress.report(f"Downloading {file_name(url)}", file.tell(), size and start + size)
                progress.still_working()
        file.flush()

    retried(attempt, url, file.tell)


def check_expansion(expanded: int, compressed: int) -> None:
    if expanded > max(FREELY_EXPANDED_BYTES, MAX_EXPANSION * compressed):
        raise InputError(
            f"It expands to over {FREELY_EXPANDED_BYTES // 2**20} MiB, at more than the limit of {MAX_EXPANSION} "
            "times its size.\nIf that is really its data, decompress it first."
        )


def _is_permanent(error: Exception) -> bool:
    status = getattr(error, "status", None)
    if isinstance(status, int):
        return 400 <= status < 500 and status not in (408, 429)
    is_full = getattr(error, "errno", None) == errno.ENOSPC
    return is_full or isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError | ValueError)


def _reason(error: Exception, path: str) -> str:
    if isinstance(error, FileNotFoundError):
        return "there is no such file"
    if isinstance(error, TimeoutError):
        return "the server did not answer within trainer.timeout"
    if getattr(error, "errno", None) == errno.ENOSPC:
        return "the disk has no room for its copy (TMPDIR chooses the folder)"
    if isinstance(status := getattr(error, "status", None), int):
        return f"the server answered with status {status}"
    text = re.sub(r"\w+://\S+", "the URL", getattr(error, "strerror", None) or str(error))
    password = urlsplit(path).password if "@" in path and "[" not in path else None
    return (text.replace(password, "…") if password else text)[:300] or type(error).__name__
