"""Finding the files of data=shards. They are counted while the config is checked, so this must not import torch."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from glob import has_magic
from typing import Any
from urllib.parse import unquote

from runner.errors import InputError

from ..file_names import SPLIT_FOLDERS
from ..urls import file_system, without_query

PARQUET = (".parquet", ".pq")
JSON_LINES = (".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz")
SPLIT_WORDS = {**SPLIT_FOLDERS, "training": "train", "dev": "val", "eval": "val", "testing": "test"}
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class Place:
    """A folder, a glob or one file, on any file system of fsspec. Its files are known by their names below it."""

    key: str
    path: str
    timeout: float
    as_released: bool = False
    """Whether to keep to the rules of release 0.1, for a run that it stored."""

    @property
    def query(self) -> str:
        """That of a web address, which is sent for each file."""
        return without_query(self.path)[1]

    def resolve(self) -> tuple[Any, str]:
        """The file system and the path within it."""
        try:
            system, inner = file_system(self.path, self.timeout)
        except (ImportError, ValueError) as error:
            raise InputError(f"{self.key}={self.path} cannot be opened: {error}. Check its protocol.") from error
        return system, inner.rstrip("/")

    def locate(self, name: str) -> tuple[Any, str]:
        """The file system, and the path within it of one of `names`."""
        system, inner = self.resolve()
        return system, f"{_root(system, inner)}/{name}{self.query}"

    def partitions(self, name: str, known: Sequence[str]) -> dict[str, str | None]:
        """The columns that folders such as year=2020 give a file. Those above this place count only if `known`."""
        if self.as_released:
            return {}
        above = {key: value for key, value in _partitions(_root(*self.resolve())).items() if key in known}
        return above | _partitions(posixpath.dirname(name))

    def names(self) -> tuple[list[str], list[str]]:
        """The sorted names of the shards, and of the other files."""
        system, inner = self.resolve()
        try:
            if _is_glob(system, inner):
                found = [name for name, info in system.glob(inner, detail=True).items() if info["type"] != "directory"]
            else:
                is_file = _is_shard(inner) and system.isfile(inner + self.query)
                found = [inner] if is_file else system.find(inner)
        except Exception as error:  # Each file system has errors of its own.
            raise InputError(f"{self.key}={self.path} cannot be listed: {error!r}. Check the path.") from error
        root = _root(system, inner)
        names = sorted({name.removeprefix(f"{root}/") for name in found})
        shards = [name for name in names if _is_shard(name) and not _is_hidden(name)]
        if not shards:
            raise InputError(
                f"{self.key}={self.path} has no file that ends in {', '.join(PARQUET + JSON_LINES)}.\n"
                "Name a folder of such files, or a glob, in a place that this host can reach."
            )
        return shards, sorted(set(names) - set(shards))


def by_split(place: Place) -> tuple[dict[str, list[str]], list[str]]:
    """The shards of each split, by their folders or else their names, and the files that are not read."""
    shards, skipped = place.names()
    found = [SPLIT_FOLDERS.get(name.partition("/")[0]) for name in shards]
    if not any(name.startswith("train/") for name in shards):
        found = [None if place.as_released else _named_split(name) for name in shards]
        if len(set(found)) == 1 or set(found) == {"train", None}:  # The names set nothing aside.
            return {"train": shards}, skipped
        if "train" not in found:
            found = [split or "train" for split in found]
    if "train" not in found:
        raise InputError(
            f"{place.key}={place.path} has only validation and test files, as {shards[0]} and {shards[-1]}.\n"
            "Add training files, or pick the files of one split with a glob."
        )
    splits: dict[str, list[str]] = {"train": []}
    for name, split in zip(shards, found, strict=True):
        (splits.setdefault(split, []) if split else skipped).append(name)
    return splits, skipped


def _named_split(name: str) -> str | None:
    """As in data/test-00000-of-00001.parquet, iris_val.jsonl or split=train/0.parquet. The file's own name wins."""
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


def _is_shard(name: str) -> bool:
    return name.lower().endswith(PARQUET + JSON_LINES)


def _is_hidden(name: str) -> bool:
    # Spark and others mark their own files with a dot or an underscore.
    return any(part.startswith((".", "_")) for part in name.split("/"))


def _is_glob(system: Any, inner: str) -> bool:
    # A folder's own name may have brackets.
    return has_magic(inner) and ("*" in inner or not system.exists(inner))


def _root(system: Any, inner: str) -> str:
    """The folder to which the files' names are relative."""
    if _is_glob(system, inner):
        while has_magic(inner):
            inner = posixpath.dirname(inner)
        return inner.rstrip("/")
    # Spark names a folder of parts like a file.
    return posixpath.dirname(inner).rstrip("/") if _is_shard(inner) and not _is_folder(system, inner) else inner


def _is_folder(system: Any, inner: str) -> bool:
    # fsspec takes any page of a web server for a folder.
    return not inner.startswith(("http://", "https://")) and system.isdir(inner)
