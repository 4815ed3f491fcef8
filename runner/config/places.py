"""Where a command may write. A URL stands for a local working copy, whose path says which URL that is."""

import hashlib
import os
import re
from pathlib import Path

from runner.config.secrets import revealed
from runner.errors import InputError
from runner.files import cache_folder

URL = re.compile(r"([A-Za-z][\w+.:-]*)://([^/]*)(.*)", re.DOTALL)
# Two stores may have buckets of one name.
ENDPOINTS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL", "AWS_PROFILE")


def local_path(path: str) -> str:
    """`path`, unless it is an address. The system would take s3://bucket for a folder named s3:."""
    if URL.match(path):
        raise InputError(f"{path} is an address, and this output needs a file system.\nGive a local or mounted path.")
    return path


def working_path(place: str | os.PathLike[str], key: str) -> Path:
    """A path as it is, and for a URL that of its working copy. `runner.text.url_of` is the inverse."""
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
