"""All writing and deleting of files, so that no file of the user's is lost and a crash leaves no half-written one.

Lockstep may change a path ("it is ours") in two cases. Either its name is in `RUN_FILES` or `SWEEP_FILES`, and its
folder held no such name when the run or sweep claimed it. Or the user has named it as an output, and it holds nothing
of theirs.
"""

import errno
import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from platformdirs import user_cache_path

PARTIAL = ".partial"
STEP = "[0-9]" * 9
SHARD_FOLDERS = f"shards-{STEP}-{'[0-9a-f]' * 8}"
STAGING = f".copy{PARTIAL}"

# These are globs. A logger that gives each of its files a new name needs no entry.
RUN_FILES = (
    *("config.yaml", "summary.json", "metrics.jsonl", "processes.json", "encoding.json", "samples.jsonl"),
    *("weights.pt", f"weights-{STEP}.pt", "code.diff", f"code-{'[0-9a-f]' * 12}.diff", "profile.txt", "profile.json"),
    *("logs/replica-*.log", "logs/worker-*.log", "logs/server-*.log", "wandb/mode", "wandb/run.json", "mlflow.json"),
    *(
        "checkpoints/end.ckpt",
        "checkpoints/best.ckpt",
        f"checkpoints/step-{STEP}.ckpt",
        f"checkpoints/step-{STEP}.damaged",
    ),
    *("checkpoints/with_objects/*.ckpt", f"checkpoints/{SHARD_FOLDERS}", f"checkpoints/{SHARD_FOLDERS}/*"),
    *(".secret-*", "wandb/users-summary.json", f"images/step-{STEP}-*.png", STAGING),
)
SWEEP_FILES = ("multirun.yaml", "sweep.csv", "means.csv", "optimization_results.yaml")


def conflicting_paths(folder: Path, names: Iterable[str]) -> list[Path]:
    """The existing paths that keep a run or a sweep, which would write these `names`, from claiming `folder`."""
    return [path for name in names for glob in (name, name + PARTIAL) for path in sorted(folder.glob(glob))]


def is_ours(path: Path) -> bool:
    """Whether a path in a claimed folder has a name that Lockstep writes."""
    return any(path.match(name) or path.match(name + PARTIAL) for name in (*RUN_FILES, *SWEEP_FILES))


def ours(path: Path) -> Path:
    """Return `path` if Lockstep may write it. Any other name in a claimed folder may be a file of the user's."""
    if not is_ours(path):
        raise PermissionError(errno.EPERM, f"{path.name} is not a name that Lockstep has claimed", str(path))
    return path


def may_copy_over(path: Path, began: float) -> bool:
    """Whether another host's copy of a run may replace `path`. A file that is older than the run is the user's."""
    return is_ours(path) or not path.exists() or path.stat().st_mtime >= began


@contextmanager
def claimed_output(path: Path, kind: str, force: bool) -> Iterator[None]:
    """Claim a file that the user has named for this `kind` of output, or raise FileExistsError.

    An earlier output may be replaced. It is recognised by its hash, so one that the user has since edited is protected.
    """

    def receipt(written: Path) -> Path:
        with written.open("rb") as file:
            digest = hashlib.file_digest(file, lambda: hashlib.sha256(kind.encode()))
        return cache_folder("outputs") / digest.hexdigest()

    for held in () if force else (path, _partial(path)):
        if held.is_file() and held.stat().st_size and not receipt(held).exists():
            raise FileExistsError(errno.EEXIST, "it is not this flag's earlier output", str(held))
    before = path.stat() if path.exists() else None
    try:
        yield
    finally:
        with suppress(OSError):  # Without its receipt, the file only needs --force the next time.
            if not (before and os.path.samestat(before, path.stat())):
                make_folder((new := receipt(path)).parent)
                new.touch()


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("LOCKSTEP_CACHE") or user_cache_path("lockstep")) / name


def trim_cache(name: str, pattern: str, count: int) -> None:
    """Delete all but the newest `count` of a cache's files."""
    discard(sorted(cache_folder(name).glob(pattern), key=lambda path: path.stat().st_mtime)[:-count])


def make_folder(folder: Path) -> list[Path]:
    """Create a folder with its parents. Returns those that were new, outermost first."""
    new = [path for path in (*reversed(folder.parents), folder) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    return new


def discard(made: Sequence[Path]) -> None:
    """Delete paths that the caller has just created, in reverse order. A folder that is not empty stays."""
    for path in reversed(made):
        with suppress(OSError):
            path.rmdir() if path.is_dir() else path.unlink()


def remove(paths: Iterable[Path]) -> None:
    """Delete those of the files and folders that are ours."""
    for path in filter(is_ours, list(paths)):
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)


def rename(source: Path, target: Path) -> None:
    ours(source).replace(ours(target))


def move(folder: Path, target: Path) -> None:
    """Rename a folder within Lockstep's cache."""
    make_folder(target.parent)
    folder.rename(target)


def keep_copy(source: Path, target: Path) -> None:
    """Copy a file to one of a run's names. No file is changed in place, so a hard link serves as a copy."""
    remove([ours(target)])
    link(source, target)


def link(source: Path, target: Path) -> None:
    """Hard-link `source` to the new path `target`, or copy it if the file system has no hard links."""
    make_folder(target.parent)
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        copy(source, target)


def copy(source: Path, target: Path) -> None:
    with source.open("rb") as original, replacing(target) as file:
        with suppress(OSError):  # Some file systems have no modes.
            shutil.copymode(source, file.name)
        shutil.copyfileobj(original, file)


def append(path: Path, text: str) -> None:
    with path.open("ab") as file:
        file.write(to_bytes(text))


@contextmanager
def replacing(path: Path, sync: bool = True) -> Iterator[BinaryIO]:
    """Write a file atomically: it replaces `path` only if the block succeeds. With `sync` it survives a power cut."""
    make_folder(path.parent)
    partial = _partial(path)
    try:
        with partial.open("wb") as file:
            yield file
        if sync:
            flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if sync:
        flush(path.parent)


def flush(path: Path) -> None:
    """Wait until a file or a folder's listing is on the disk, if it exists."""
    with suppress(FileNotFoundError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _partial(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL)


def write_text(path: Path, text: str, sync: bool = True) -> None:
    with replacing(path, sync) as file:
        file.write(to_bytes(text))


def to_bytes(text: str) -> bytes:
    """Encode as UTF-8, escaping any undecodable bytes that a file name has brought into the text."""
    return text.encode(errors="backslashreplace")


def to_json(value: Any, indent: int | None = None) -> str:
    """Serialise as strict JSON, in which NaN and infinity become null."""
    return json.dumps(_finite(value), indent=indent) + "\n"


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
