"""Turning output locations into local paths. A URL is mapped to a working copy in the cache."""

import hashlib
import os
import re
from pathlib import Path

from runner.config.secrets import revealed
from runner.errors import InputError
from runner.files import cache_folder

URL = re.compile(r"([A-Za-z][\w+.:-]*)://([^/]*)(.*)", re.DOTALL)
# These are hashed into a working copy's path, since two stores may have buckets of the same name.
ENDPOINTS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL", "AWS_PROFILE")


def local_path(path: str) -> str:
    """Return `path`, unless it is a URL. The operating system would take s3://bucket for a folder named s3:."""
    if URL.match(path):
        raise InputError(f"{path} is a URL, and this output needs a file system.\nGive a local or mounted path.")
    return path


def working_path(place: str | os.PathLike[str], key: str) -> Path:
    """The local path for a path or a URL. `runner.text.url_of` maps a working copy back to its URL."""
    if not (url := URL.fullmatch(place := revealed(os.fspath(place)))):
        return Path(os.path.expanduser(place))
    protocol, host, path = url.groups()
    if protocol == "file":
        return Path(os.path.expanduser(host + path))
    login = url[0].removeprefix(f"{protocol}://").rpartition("@")[0]
    if ":" in protocol + login or "?" in place or (login and protocol.startswith("http")) or ".." in path.split("/"):
        raise InputError(
            f"{key} takes a plain URL, with no password, query, '::' or '..'.\n"
            "Give credentials in the environment, as AWS_ACCESS_KEY_ID or FSSPEC_<PROTOCOL>_<OPTION>."
        )
    store = hashlib.sha256(repr([os.environ.get(name) for name in ENDPOINTS]).encode()).hexdigest()[:8]
    return Path(os.path.abspath(cache_folder(f"remote-{store}")), f"{protocol}@{host}", path.lstrip("/"))
