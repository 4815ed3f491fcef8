"""Reaching a file by its path or fsspec URL. The config check imports this, so it must not import torch."""

import os
from typing import Any
from urllib.parse import urlsplit

from fsspec.core import url_to_fs

SECONDS_OUTSIDE_A_RUN = 60


def without_query(path: str) -> tuple[str, str]:
    """A web address up to its question mark, and the rest. In any other path the mark is a glob's."""
    address, mark, query = path.partition("?")
    is_query = _is_web(path) and ("=" in query or "." not in query)
    return (address, mark + query) if is_query else (path, "")


def file_system(path: str, timeout: float) -> tuple[Any, str]:
    """With the path in it, less any query. Made anew each time, since a connection does not survive a fork."""
    (address, query), options = without_query(os.path.expanduser(path)), {}
    if _is_web(path):
        from aiohttp import ClientTimeout

        limit = ClientTimeout(sock_connect=timeout, sock_read=timeout)
        # A signature covers the address as it was written, so its escapes must stay.
        options = {"client_kwargs": {"timeout": limit}, "encoded": "%" in query}
    system, inner = url_to_fs(address, **options)
    return system, inner


def _is_web(path: str) -> bool:
    return urlsplit(path).scheme in ("http", "https")
