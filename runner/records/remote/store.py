"""Access to the objects at a working copy's URL, through fsspec."""

import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from runner.config.secrets import concealed
from runner.errors import InputError, first_line, is_full_disk
from runner.files import PARTIAL, replacing
from runner.text import url_of

WRITER = ".writer"
"""In the store, this file is the lease. In a working copy, it holds the lease's token and what has been sent."""


class Store:
    """The objects under one URL, by relative name. Methods raise the exceptions of the store's own library."""

    def __init__(self, folder: Path, on_progress: Callable[[], None] = lambda: None) -> None:
        from fsspec import Callback

        self.folder, self.url = folder, str(url_of(folder))
        self._system, self._root = _connect(self.url, str(folder))
        self._progress = lambda: Callback(hooks={"progress": lambda *_, **__: on_progress()})

    def names(self) -> list[str]:
        self._system.invalidate_cache()
        paths = (path for path in self._system.find(self._root) if path.startswith(f"{self._root}/"))
        names = (path.removeprefix(f"{self._root}/") for path in paths if not path.endswith(PARTIAL))
        return [name for name in names if not {"", ".", ".."} & set(name.split("/"))]

    def is_file(self, name: str) -> bool:
        self._system.invalidate_cache()
        with suppress(FileNotFoundError):
            return bool(self._system.info(f"{self._root}/{name}")["type"] == "file")
        return False

    def get(self, name: str, keeps_time: bool = False) -> None:
        with replacing(self.folder / name, sync=False) as file:
            self._system.get_file(f"{self._root}/{name}", file.name, callback=self._progress())
            with suppress(NotImplementedError):
                if keeps_time:
                    os.utime(file.name, (time.time(), self._system.modified(f"{self._root}/{name}").timestamp()))

    def put(self, source: Path, name: str) -> None:
        """Upload atomically.

        An object store does that by itself; on other file systems the file is renamed into place.
        """
        target = self._place(name)
        first = target if self._system.async_impl else target + PARTIAL
        self._system.put_file(str(source), first, callback=self._progress())
        if first != target:
            self._system.mv(first, target)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._system.rm_file(f"{self._root}/{name}")

    def lease(self, run: str = "") -> list[str]:
        """The holder's token and its latest renewal. Empty if nobody holds it."""
        with suppress(FileNotFoundError):
            return str(self._system.cat_file(os.path.join(self._root, run, WRITER)).decode()).split(" ")
        return []

    def write_lease(self, token: str, mode: str = "overwrite") -> None:
        with suppress(FileExistsError):  # The caller reads the lease back to see who got it.
            self._system.pipe_file(self._place(WRITER), f"{token} {time.time()}".encode(), mode=mode)

    def unsent(self, run: str = "") -> dict[str, Any] | None:
        """The working copy's record, if it was the last to write to the store and has not finished doing so."""
        try:
            record = dict(json.loads((self.folder / run / WRITER).read_bytes()))
        except (FileNotFoundError, ValueError):
            return None
        return record if self.lease(run)[:1] == [record["token"]] else None

    def _place(self, name: str) -> str:
        if not self._system.async_impl:  # An object store has no folders, and makedirs would create the bucket.
            self._system.makedirs(os.path.dirname(f"{self._root}/{name}"), exist_ok=True)
        return f"{self._root}/{name}"


def send(folder: Path, names: Iterable[str]) -> None:
    """Upload those of the named small files that exist. Does nothing for an ordinary local folder."""
    with store_errors(folder):
        for name in (name for name in names if url_of(folder) and (folder / name).exists()):
            Store(folder).put(folder / name, name)


def cause_of(error: Exception) -> str:
    return str(concealed(first_line(error))).rstrip(".")


@contextmanager
def store_errors(folder: Path) -> Iterator[None]:
    """Turn any error from the store into an InputError that names its URL."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each file system has errors of its own.
        if is_full_disk(error):
            raise
        remedy = "Check the URL, the network and your credentials."
        if isinstance(error, ImportError):
            remedy = "Install the package for its protocol, as with: pip install 'lockstep[s3]'"
        raise InputError(f"{url_of(folder)} cannot be reached: {cause_of(error)}.\n{remedy}") from error


def _connect(url: str, folder: str) -> tuple[Any, str]:
    from fsspec.core import strip_protocol

    protocol, _, rest = url.partition("://")
    host, _, path = rest.partition("/")
    system = _file_system(f"{protocol}://{host}/", folder.removesuffix(path).rstrip("/"), os.getpid())
    return system, strip_protocol(url).rstrip("/")


@cache
def _file_system(url: str, *_: object) -> Any:
    """One file system for each store and process. fsspec's own cache would miss a changed endpoint variable."""
    from fsspec.core import url_to_fs

    return url_to_fs(url, skip_instance_cache=True)[0]
