"""Finding the files of data=shards. They are counted while the config is checked, so this must not import torch."""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from glob import has_magic
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from runner.errors import InputError

from ..file_names import SPLIT_FOLDERS
from ..migration import FIRST_RELEASE, LEGACY_RELEASES
from ..urls import file_system, is_web, redacted, retried, without_query

PARQUET = (".parquet", ".pq")
JSON_LINES = (".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz")
SPLIT_WORDS = {**SPLIT_FOLDERS, "training": "train", "dev": "val", "eval": "val", "testing": "test"}
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class Location:
    """A folder, a glob or one file, on any file system of fsspec. Its files are known by their names below it."""

    key: str
    path: str
    release: str | None = None
    timeout: float | None = None
    kept: dict[str, Any] = field(default_factory=dict)
    """The copies of those files that this process has fetched."""

    def __str__(self) -> str:
        return f"{self.key}={redacted(self.path)}"

    @cached_property
    def root(self) -> str:
        """The folder to which the files' names are relative, as a path within the file system."""
        system, inner = self._resolve()
        if self._is_glob(system, inner):
            while has_magic(inner):
                inner = posixpath.dirname(inner)
            return inner.rstrip("/")
        # Spark names a folder of parts like a file. fsspec takes any page of a web server for a folder.
        is_file = _is_shard(inner) and (is_web(self.path) or not retried(lambda: system.isdir(inner), self.path))
        return posixpath.dirname(inner).rstrip("/") if is_file else inner

    @cached_property
    def _rest(self) -> str:
        """The glob or the one file's name, or nothing for a folder."""
        return self._resolve()[1].removeprefix(self.root).lstrip("/")

    def address(self, name: str) -> str:
        """The path or URL of one of `names`. A web address's query is sent for each file."""
        if "://" not in self.path.removeprefix("file://"):
            return f"{self.root}/{name}"
        # From the URL as it was typed, since a file system's own path may lack the host and the credentials.
        address, query = without_query(self.path)
        first, chained, outer = address.partition("::")
        folder = first.rstrip("/").removesuffix(self._rest) if self._rest else first.removesuffix("/") + "/"
        return f"{folder}{name}{chained}{outer}{query}"

    def as_on_disk(self, name: str) -> str:
        """Unescape a name from a web server's links, which escape signs such as the = in split=test."""
        return unquote(name) if is_web(self.path) and self.release not in LEGACY_RELEASES else name

    def partitions(self, name: str, known: Sequence[str]) -> dict[str, str | None]:
        """The columns that folders such as year=2020 give a file. Those above this place count only if `known`."""
        if self.release == FIRST_RELEASE:
            return {}
        above = {key: value for key, value in _partitions(self.as_on_disk(self.root)).items() if key in known}
        return above | _partitions(self.as_on_disk(posixpath.dirname(name)))

    def names(self) -> tuple[list[str], list[str]]:
        """The sorted names of the shards, and of the other files."""
        try:
            system, inner = self._resolve()
            if self._rest and not self._is_glob(system, inner):
                return [self._rest], []
            pattern = self.as_on_disk(self._rest) or "**"
            found = dict(self._walk(system, self.root, pattern.split("/"), [Path(os.path.realpath(self.root))]))
        except InputError as error:
            raise InputError(f"{self} cannot be listed: {error}") from error
        wanted = re.compile(glob_translate(pattern))
        names = sorted((name for name in found if wanted.match(self.as_on_disk(name))), key=self.as_on_disk)
        shards = [name for name in names if _is_shard(name) and not _is_hidden(name)]
        if len(set(found.values())) < len(found):  # Links give some file several names.
            kept = {found[name]: name for name in sorted(shards, key=_preference, reverse=True)}
            shards = [name for name in shards if kept[found[name]] == name]
        if not shards:
            raise InputError(
                f"{self} has no file that ends in {', '.join(PARQUET + JSON_LINES)}.\n"
                "Name a folder of such files, or a glob, in a place that this host can reach."
            )
        return shards, sorted(set(names) - set(shards))

    def _walk(self, system: Any, folder: str, pattern: Sequence[str], real: list[Path]) -> Iterator[tuple[str, str]]:
        """List the matching files, each with a key that its links share. `real` resolves the folders down to here.

        fsspec's find and glob would silently skip a linked folder, and one that cannot be listed.
        """
        for info in retried(lambda: system.ls(folder or "/", detail=True), self.path):
            path = info["name"].rstrip("/")
            name, last = path.removeprefix(f"{self.root}/"), self.as_on_disk(posixpath.basename(path))
            target, is_folder = real[-1] / last, info["type"] == "directory"
            if info.get("islink") and self.release not in LEGACY_RELEASES:
                target = Path(os.path.realpath(path))
                is_folder = target.is_dir() and not any(above.is_relative_to(target) for above in real)
            if not is_folder:
                yield name, str(target) if isinstance(system, LocalFileSystem) else name
            elif path != folder and last not in (".", "..") and not _is_hidden(last):
                if pattern[0] == "**":
                    yield from self._walk(system, path, pattern, [*real, target])
                elif pattern[1:] and fnmatchcase(last, pattern[0]):
                    yield from self._walk(system, path, pattern[1:], [*real, target])

    def _resolve(self) -> tuple[Any, str]:
        system, inner = file_system(self.path, self.timeout)
        return system, inner.rstrip("/")

    def _is_glob(self, system: Any, inner: str) -> bool:
        # A folder's own name may have brackets.
        return has_magic(inner) and ("*" in inner or not retried(lambda: system.exists(inner), self.path))


def by_split(location: Location) -> tuple[dict[str, list[str]], list[str]]:
    """The shards of each split, by their folders or else their names, and the files that are not read."""
    shards, skipped = location.names()
    found = [SPLIT_FOLDERS.get(name.partition("/")[0]) for name in shards]
    if not any(name.startswith("train/") for name in shards):
        found = [
            None if location.release == FIRST_RELEASE else _named_split(location.as_on_disk(name)) for name in shards
        ]
        if len(set(found)) == 1 or set(found) == {"train", None}:  # The names set nothing aside.
            return {"train": shards}, skipped
        if "train" not in found:
            found = [split or "train" for split in found]
    if "train" not in found:
        raise InputError(
            f"{location} has only validation and test files, as {shards[0]} and {shards[-1]}.\n"
            "Add training files, or pick the files of one split with a glob."
        )
    splits: dict[str, list[str]] = {"train": []}
    for name, split in zip(shards, found, strict=True):
        (splits.setdefault(split, []) if split else skipped).append(name)
    return splits, skipped


def _named_split(name: str) -> str | None:
    """The split in a path such as data/test-00000-of-00001.parquet or split=train/0.parquet. The file's name wins."""
    for part in reversed(name.lower().split("/")):
        if "=" in part and not re.match(r"(split|set|subset)=", part):
            continue  # In group=test, the word is a value like any other.
        named = {SPLIT_WORDS[word] for word in re.findall(r"[a-z]+", part) if word in SPLIT_WORDS}
        if len(named) == 1:
            return named.pop()
    return None


def _partitions(folder: str) -> dict[str, str | None]:
    pairs = (part.split("=", 1) for part in folder.split("/") if "=" in part[1:])
    return {unquote(key): None if value == HIVE_NULL else unquote(value) for key, value in pairs}


def _preference(name: str) -> tuple[int, str]:
    """Sorts the names of one file: held-out ones first, so that it is not trained on, and then training's."""
    split = SPLIT_FOLDERS.get(name.partition("/")[0]) or _named_split(name)
    return ("test", "val", "train", None).index(split), name


def _is_shard(name: str) -> bool:
    return name.lower().endswith(PARQUET + JSON_LINES)


def _is_hidden(name: str) -> bool:
    # Spark and others mark their own files with a dot or an underscore.
    return any(part.startswith((".", "_")) for part in name.split("/"))
