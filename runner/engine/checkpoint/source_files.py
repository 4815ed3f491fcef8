"""Hashes of the user's own source files, taken as a process imports them. They are keyed by module, not by folder."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from runner.contracts import Config
from runner.engine.device.digests import DIGITS
from runner.engine.state.code import is_users
from runner.internals.python import watch_sources
from runner.runtime.process import Process


class SourceFiles:
    """Records the user's files as they are imported, also in the loader workers that this process forks."""

    def __init__(self, process: Process) -> None:
        self._process, self._folder = process, Path.cwd()
        self._imported: Config = {}
        self._is_loading = True
        watch_sources(self._is_users, self._record)

    def so_far(self) -> Config:
        """The hashes of the files imported so far, by this or an earlier attempt. Later imports are sent singly."""
        self._is_loading = False
        return found_again(self._process.assignment.sources, self._folder) | self._imported

    def _is_users(self, name: str, path: Path) -> bool:
        if _file_of(name) == path:
            return is_users(name)
        # Loaded by its path, and kept out of sys.modules.
        return path.is_relative_to(self._folder) and "site-packages" not in path.parts

    def _record(self, name: str, path: Path, source: bytes) -> None:
        file = str(path.relative_to(self._folder) if path.is_relative_to(self._folder) else path)
        one = {"file": file, "hash": _hash(source)}
        # A name that a program has made up for a file may be random, or serve several files.
        is_its_name = _file_of(name) == path and name.rpartition(".")[2] in (path.stem, path.parent.name)
        key = name if is_its_name and self._imported.get(name, one)["file"] == file else file
        self._imported[key] = one
        if not self._is_loading:
            self._process.emit("imported", sources={key: one})


def found_again(recorded: Config, folder: Path) -> Config:
    """Hash the recorded files again, without importing them. A file that is gone from `folder` has no hash."""
    found = {}
    for module, one in recorded.items():
        is_inside = not Path(one["file"]).is_absolute()
        places = [_file_of(module), folder / one["file"] if is_inside else None, *_looked_up(module), Path(one["file"])]
        if path := next((place for place in places if place and place.is_file()), None):
            found[module] = {**one, "hash": _hash(path.read_bytes())}
        elif is_inside:  # One elsewhere may have been generated, in a temporary folder.
            found[module] = {**one, "hash": None}
    return found


def _file_of(module: str) -> Path | None:
    file = getattr(sys.modules.get(module), "__file__", None)
    return Path(file).absolute() if isinstance(file, str) else None


def _looked_up(module: str) -> Iterator[Path]:
    """Find a module's file without importing its parent packages, as `find_spec` would."""
    top, *parts = module.split(".")
    with suppress(ImportError, ValueError):
        spec = find_spec(top) if top.isidentifier() else None
        for part in parts:
            spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
        if spec and spec.origin:
            yield Path(spec.origin)


def _hash(source: bytes) -> str:
    """Hash source code with normalised line endings, since git may check out either kind."""
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()[:DIGITS]
