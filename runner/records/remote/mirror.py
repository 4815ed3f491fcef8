"""Uploading a working copy in the background, in an order that leaves a resumable run wherever it is interrupted."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path
from typing import NamedTuple

from runner.errors import RunError
from runner.files import STAGING, discard, link, move, remove, to_json, write_text
from runner.records.folder import CHECKPOINTS, CONFIG, SUMMARY
from runner.records.remote import fetching
from runner.records.remote.fetching import SHARDS, is_checkpoint, shards_named
from runner.records.remote.lease import Lease, Lost
from runner.records.remote.store import WRITER, Store, cause_of, store_errors

POLL_SECONDS = 0.2
# Between checkpoints, the history and the logs are sent this often.
QUIET_SECONDS = 60
MAX_PAUSE_SECONDS = 5

Version = list[int]
"""A file's inode, size and modification time. Empty for a stored object that has no local file."""


class Snapshot(NamedTuple):
    folder: Path
    """Holds a hard link to each file that is still to be sent, so that the run may replace or delete the original."""
    files: dict[str, Version]


class Mirror:
    """Holds the URL's lease from its construction until `close`. The caller holds the working copy's lock."""

    def __init__(self, folder: Path, timeout: float, warn: Callable[[str], None]) -> None:
        self._folder, self._timeout, self._warn = folder, timeout, warn
        self._queue: deque[Snapshot] = deque()
        self._numbers, self._lock, self._closed = count(), threading.RLock(), threading.Event()
        self._failure: str | None = None
        self._moved, self._has_given_up = time.monotonic(), False
        self._sent: dict[str, Version] = {}
        self._thread = threading.Thread(target=self._work, name="mirror", daemon=True)
        with store_errors(folder):
            self._store = Store(folder, self._note_progress)
            self._earlier = self._store.unsent()
            self.lease = Lease(self._store, (self._earlier or {}).get("token"), warn)
        self._rescued = fetching.root_of(folder) / "unsent" / f"{folder.name}-{self.lease.token}"
        remove([folder / STAGING])

    def pull(self, resumes: bool, newest: int | None) -> list[str]:
        """Download the stored run, or empty the working copy for a new run. Returns the names in the store."""
        with store_errors(self._folder), fetching.cache_lock(self._folder):
            if self._earlier:
                self._sent = self._earlier["sent"]
                return self._store.names()
            discard([self._folder / name for name in (WRITER, *self._names())])
            remove(self._folder.glob(f"{CHECKPOINTS}/*"))
            discard(sorted(self._folder.glob(f"{CHECKPOINTS}/*")))
            names = fetching.pull(self._store, ["*"] if resumes else [], newest)
            self._sent = {name: _version(self._folder / name) for name in self._names()}
            if resumes and not newest and self.lease.was_abandoned:  # Shards whose checkpoint was never sent.
                self._sent = {name: [] for name in names if fnmatchcase(name, SHARDS)} | self._sent
            self._record()
            return names

    def commit(self) -> None:
        """Queue the folder's current state for upload. The first call starts the upload thread."""
        with self._lock:
            while not (snapshot := self._snapshot()):
                pass
            self._queue.append(snapshot)
        if not self._thread.ident:
            self._thread.start()

    def check(self) -> None:
        if self.lease.is_lost:
            raise RunError(
                f"Another command has taken over {self._store.url}, or has deleted it, so this one sends no more.\n"
                f"What it has trained is kept in {self._rescued}. To go on with that, give resume={self._rescued}."
            )

    def flush(self, hurried: Callable[[], bool] = lambda: False) -> None:
        """Wait until the store has everything. Raises a RunError after `timeout` seconds without progress."""
        self._has_given_up, self._moved = True, time.monotonic()
        self.commit()
        while self._queue:
            self.check()
            if hurried() or time.monotonic() - self._moved > self._timeout:
                cause = self._failure or ("it was interrupted" if hurried() else "no answer within trainer.timeout")
                raise RunError(
                    f"The last upload to {self._store.url} failed: {cause}. The run is kept in {self._folder}.\n"
                    f"Once the store works, send it from this host with resume={self._store.url}."
                )
            time.sleep(POLL_SECONDS / 10)
        self._has_given_up = False

    def close(self) -> None:
        """Upload what has changed since `flush`, unless that failed, and release the lease."""
        try:
            if self._thread.ident and not self._has_given_up:
                self.flush()
        finally:
            self._closed.set()
            is_whole = not self._has_given_up and bool(self._thread.ident or not self._earlier)
            if is_whole:
                with self._lock:
                    remove([self._folder / STAGING])
                    discard([self._folder / WRITER])
            elif self.lease.is_lost:  # Move it, or the next command would overwrite it from the store.
                move(self._folder, self._rescued)
            self.lease.end(is_whole, has_written=bool(self._thread.ident))

    def _work(self) -> None:
        seen, looked, pause = self._checkpoints(), time.monotonic(), POLL_SECONDS
        while not (self._closed.wait(pause if self._failure else POLL_SECONDS / 4) or self.lease.is_lost):
            try:
                with self._lock:
                    is_due = self._checkpoints() != seen or time.monotonic() - looked > QUIET_SECONDS
                    if is_due and not (self._queue or self._closed.is_set()):
                        seen, looked = self._checkpoints(), time.monotonic()
                        self.commit()
                while self._queue:
                    self._send(self._queue[0])
                    self._queue.popleft()
                    pause = POLL_SECONDS
            except Lost:
                return
            except Exception as error:  # Each file system has errors of its own.
                if not (self._failure or self._closed.is_set()):
                    self._warn(
                        f"Warning: An upload to {self._store.url} failed, and is tried again: {cause_of(error)}."
                    )
                self._failure, pause = cause_of(error), min(2 * pause, MAX_PAUSE_SECONDS)

    def _send(self, snapshot: Snapshot) -> None:
        """Upload shards and logs first, then checkpoints, then the summary. Delete old files only after that."""

        def rank(name: str) -> int:
            if SUMMARY not in self._sent and name in (CONFIG, SUMMARY) and not any(map(is_checkpoint, snapshot.files)):
                return -1  # These two files mark the folder as a run.
            return 2 if name == SUMMARY else int(is_checkpoint(name))

        changed = [name for name, version in snapshot.files.items() if self._sent.get(name) != version]
        gone = sorted(self._sent.keys() - snapshot.files.keys(), key=lambda name: not is_checkpoint(name))
        for number, name in enumerate((*sorted(changed, key=lambda name: (rank(name), name)), *gone)):
            if self._closed.is_set():
                raise Lost
            if not number or not name.startswith((f"{CHECKPOINTS}/shards-", "logs/")):
                self.lease.check()
            if name in snapshot.files:
                self._store.put(snapshot.folder / name, name)
                self._sent[name] = snapshot.files[name]
            else:
                self._store.delete(name)
                del self._sent[name]
            self._failure = None
            self._note_progress()
            self._record()
        remove([snapshot.folder])

    def _snapshot(self) -> Snapshot | None:
        """List files in reverse upload order, so that what each depends on is included. None if a save interfered."""
        snapshot = Snapshot(self._folder / STAGING / str(next(self._numbers)), {})

        def take(is_wanted: Callable[[str], bool]) -> None:
            for name in filter(is_wanted, self._names()):
                with suppress(FileNotFoundError):
                    snapshot.files[name] = _version(self._folder / name)
                    try:
                        if self._queue or snapshot.files[name] != self._sent.get(name):
                            link(self._folder / name, snapshot.folder / name)
                    except FileNotFoundError:
                        del snapshot.files[name]

        take(SUMMARY.__eq__)
        before = self._checkpoints()
        take(is_checkpoint)
        with suppress(FileNotFoundError):
            shards = shards_named(self._folder, before, self._names())
            take(lambda name: fnmatchcase(name, SHARDS) and name.split("/")[1] in shards)
            if self._checkpoints() == before:
                take(lambda name: name != SUMMARY and not is_checkpoint(name) and not fnmatchcase(name, SHARDS))
                return snapshot
        remove([snapshot.folder])
        return None

    def _names(self) -> list[str]:
        """This run's files. Nested runs have their own mirrors, and a symbolic link may point outside the run."""
        names, top = list(fetching.names_in(self._folder)), self._folder.resolve()
        runs = fetching.runs_among(names)
        own = (name for name in names if fetching.is_mirrored(name) and not fetching.run_of(name, runs))
        return [name for name in own if (path := (top / name).resolve()).is_relative_to(top) and path.is_file()]

    def _checkpoints(self) -> dict[str, Version]:
        found = {}
        for path in self._folder.glob(f"{CHECKPOINTS}/*.ckpt"):
            with suppress(FileNotFoundError):
                found[f"{CHECKPOINTS}/{path.name}"] = _version(path)
        return found

    def _note_progress(self) -> None:
        if not self._failure:  # An upload that keeps failing does not count as progress.
            self._moved = time.monotonic()

    def _record(self) -> None:
        write_text(self._folder / WRITER, to_json({"token": self.lease.token, "sent": self._sent}), sync=False)


def _version(path: Path) -> Version:
    found = os.stat(path)
    return [found.st_ino, found.st_size, found.st_mtime_ns]
