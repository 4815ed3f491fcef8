"""Downloading the files that a command needs from a store into its local working copy."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePath

from filelock import FileLock

from runner import progress
from runner.config.places import working_path
from runner.files import PARTIAL, SHARD_FOLDERS, discard, make_folder, remove
from runner.records.checkpoints import shards_of
from runner.records.folder import (
    CHECKPOINTS,
    CONFIG,
    ENCODING,
    LEASE,
    LOCK,
    METRICS,
    SECRET,
    STEP_FILES,
    SUMMARY,
    StoredRun,
)
from runner.records.remote.store import WRITER, Store, store_errors
from runner.text import WORKING_COPY, url_of

RECORDS = (SUMMARY, CONFIG, METRICS, ENCODING, f".hydra/{CONFIG}", "wandb/mode")
SHARDS = f"{CHECKPOINTS}/{SHARD_FOLDERS}/*"
DOWNLOADS_AT_ONCE = 8
TRIES = 3
LOCK_SECONDS = 3600


def stored_run(place: str, argument: str) -> StoredRun:
    """The run at a path or a URL that the user has named."""
    path = fetched(place, argument.partition("=")[0] if argument != place else "A run's folder")
    return StoredRun(place if path == Path(os.path.expanduser(place)) else path, argument)


def checkpoint_steps(folder: Path) -> list[int]:
    with store_errors(folder):
        is_stored = url_of(folder) and not Store(folder).unsent()
        names = Store(folder).names() if is_stored else names_in(folder)
        return sorted(int(name.removesuffix(".ckpt")[-9:]) for name in names if fnmatchcase(name, STEP_FILES))


def fetched(place: str | os.PathLike[str], key: str, globs: Sequence[str] = RECORDS) -> Path:
    """The local path of a folder that the user has named. For a URL, these files of each run in it are downloaded."""
    if (path := working_path(place, key)) != Path(os.path.expanduser(place)):
        fetch(path, globs, below=True)
    return path


def fetched_weights(place: str, key: str, name: str) -> Path:
    """The local path of a weights file, or of a folder with the file `name`.

    For a URL, it and its shards are downloaded.
    """
    if (path := working_path(place, key)) != Path(os.path.expanduser(place)) and url_of(path):
        with store_errors(path), cache_lock(path):
            if any((run / WRITER).is_file() and Store(run).unsent() for run in (path, *path.parents)):
                return path
            file = path if Store(path.parent).is_file(path.name) else path / name
            store = Store(file.parent, progress.still_working)
            if store.is_file(file.name):
                store.get(file.name)
                if shards := shards_of(file):
                    pull(Store(file.parent / shards, progress.still_working), ["*"])
            else:
                discard([file])
    return path


def fetch(folder: Path, globs: Sequence[str] = RECORDS, newest: int | None = None, below: bool = False) -> None:
    """Update a working copy as `pull` does. Does nothing for an ordinary local folder."""
    if url_of(folder):
        with store_errors(folder), cache_lock(folder):
            pull(Store(folder), globs, newest, below)


def pull(store: Store, globs: Sequence[str], newest: int | None = None, below: bool = False) -> list[str]:
    """Download the files that match, and delete local ones that the store lacks. Returns the run's names in the store.

    Only the `newest` periodic checkpoints are included. A working copy that is ahead of the store is left alone.
    """
    for _ in range(TRIES - 1):
        try:
            return _pull(store, globs, newest, below)
        except FileNotFoundError:  # A running job has replaced a checkpoint since it was listed.
            continue
    return _pull(store, globs, newest, below)


def _pull(store: Store, globs: Sequence[str], newest: int | None, below: bool) -> list[str]:
    remote, local = store.names(), list(names_in(store.folder))
    runs = runs_among(remote) | runs_among(local)
    ahead = {run for run in (runs if below else [""]) if store.unsent(run)}

    def chosen(names: Iterable[str]) -> Iterator[str]:
        for name in filter(is_mirrored, names):
            run = run_of(name, runs)
            inner = name.removeprefix(run).lstrip("/")
            if (below or not run) and run not in ahead and any(fnmatchcase(inner, glob) for glob in globs):
                yield name

    wanted = {name for name in chosen(remote) if not fnmatchcase(name, SHARDS)}
    wanted -= set(sorted(name for name in wanted if fnmatchcase(name, STEP_FILES))[: -newest if newest else 0])
    discard([store.folder / name for name in chosen(local) if name not in wanted])
    with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as threads:
        list(threads.map(lambda name: store.get(name, keeps_time=name.endswith(SUMMARY)), wanted))
        folders = tuple(f"{CHECKPOINTS}/{shards}/" for shards in shards_named(store.folder, wanted, remote))
        list(threads.map(store.get, [name for name in remote if name.startswith(folders)]))
    return [name for name in remote if not run_of(name, runs)]


def shards_named(folder: Path, names: Iterable[str], present: Iterable[str]) -> set[str]:
    """The folders of shards that the checkpoints among `names` need."""
    if not any(fnmatchcase(name, SHARDS) for name in present):
        return set()
    return set(filter(None, (shards_of(folder / name) for name in names if is_checkpoint(name))))


def free_space(folder: Path) -> None:
    """Delete the local weights and checkpoints of runs that have been uploaded completely."""
    if url_of(folder):
        with store_errors(folder), cache_lock(folder):
            for run in (folder / name for name in runs_among(list(names_in(folder)))):
                if not (run / WRITER).exists():
                    remove([*run.glob("weights*.pt"), *run.glob(f"{CHECKPOINTS}/**/*")])


@contextmanager
def cache_lock(folder: Path) -> Iterator[None]:
    """Lock a store's working copies against this host's other commands.

    It also makes them private to their user, since they hold samples of the data.
    """
    make_folder(root := root_of(folder))
    with suppress(OSError):  # Some file systems have no modes.
        root.chmod(0o700)
    with FileLock(root / LOCK, timeout=LOCK_SECONDS):
        yield


def root_of(folder: Path) -> Path:
    """The folder of all working copies of one store."""
    found = WORKING_COPY.fullmatch(str(folder))
    assert found
    return Path(found["root"])


def names_in(folder: Path) -> Iterator[str]:
    for parent, children, files in os.walk(folder):
        children[:] = [name for name in children if not name.endswith(PARTIAL)]
        yield from (os.path.relpath(os.path.join(parent, name), folder) for name in files)


def is_mirrored(name: str) -> bool:
    last = os.path.basename(name)
    return not (last in (LOCK, LEASE, WRITER) or last.startswith(SECRET) or last.endswith(PARTIAL))


def is_checkpoint(name: str) -> bool:
    return os.path.dirname(name) == CHECKPOINTS and name.endswith(".ckpt")


def runs_among(names: Collection[str]) -> set[str]:
    """The folders that hold separate runs, such as a sweep's jobs. The top folder has the empty name."""

    def holding(file: str) -> set[str]:
        return {os.path.dirname(name) for name in names if os.path.basename(name) == file}

    return {""} | holding(WRITER) | holding(LOCK) | (holding(SUMMARY) & holding(CONFIG))


def run_of(name: str, runs: Collection[str]) -> str:
    return next((str(parent) for parent in PurePath(name).parents if str(parent) in runs), "")
