"""Writing files so that a crash leaves the old content or the new, never a part."""

import hashlib
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from platformdirs import user_cache_path

PARTIAL = ".partial"


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("LOCKSTEP_CACHE") or user_cache_path("lockstep")) / name


def is_run_file(path: Path, folder: Path) -> bool:
    names = ("config.yaml", "summary.json", "encoding.json", "metrics.jsonl", "weights.pt", "processes.json")
    return path.is_relative_to(folder / "checkpoints") or (path.parent == folder and path.name in names)


@contextmanager
def claimed_output(path: Path, kind: str, force: bool) -> Iterator[None]:
    """Within the block, a file that the user has named for this `kind` of output is ours to write.

    An earlier output is known by its digest, so one that the user has edited since is theirs.
    """

    def receipt() -> Path:
        with path.open("rb") as file:
            return (
                cache_folder("outputs") / hashlib.file_digest(file, lambda: hashlib.sha256(kind.encode())).hexdigest()
            )

    before = path.stat() if path.exists() else None
    if before and before.st_size and not force and not receipt().exists():
        raise FileExistsError
    try:
        yield
    finally:
        with suppress(OSError):  # Without its receipt, the file only needs --force the next time.
            if not before or path.stat().st_ino != before.st_ino:
                (written := receipt()).parent.mkdir(parents=True, exist_ok=True)
                written.touch()


@contextmanager
def replacing(path: Path, sync: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block ends well. With `sync` it outlasts a power cut too."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if sync:
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_text(path: Path, text: str, sync: bool = True) -> None:
    with replacing(path, sync) as file:
        file.write(to_bytes(text))


def to_bytes(text: str) -> bytes:
    """UTF-8. A file's name in the text may hold bytes that are none, and these are escaped."""
    return text.encode(errors="backslashreplace")


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, in which a number that is not finite is null."""
    return json.dumps(_finite(value), indent=indent) + "\n"


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
