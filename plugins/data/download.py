"""Downloading a published file once per host."""

import hashlib
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import AcquireReturnProxy, FileLock, Timeout

from runner import progress
from runner.errors import InputError, first_line
from runner.files import make_folder, replacing

from .urls import fetch, redacted

LOCK_SECONDS = 3600


def download(path: Path, mirrors: Sequence[str], md5: str) -> None:
    """Fetch `path.name` from the first mirror that has it whole, unless another process already has."""
    if path.exists():
        return
    try:
        lock = acquire_lock(Path(f"{path}.lock"), LOCK_SECONDS)
    except OSError as error:
        raise InputError(f"{path} cannot be downloaded: {error}\nSet LOCKSTEP_CACHE to another folder.") from error
    with lock:
        faults = []
        for mirror in mirrors:
            try:
                if not path.exists():
                    _fetch(mirror + path.name, path, md5)
                return
            except (OSError, InputError) as error:
                faults.append(f"  {redacted(mirror + path.name)}: {first_line(error)}")
        remedy = "Fetch the files some other way, and set data.root to their folder."
        raise InputError("\n".join([f"{path.name} could not be downloaded:", *faults, remedy]))


@contextmanager
def reporting_cache_growth(label: str, *folders: Path) -> Iterator[None]:
    """Report progress while a library's cache grows, whoever fills it. A stalled download still times out."""
    finished = threading.Event()

    def size() -> int:
        total = 0
        for folder in folders:
            with suppress(OSError):  # A finished file is renamed.
                for file in folder.rglob("*"):
                    total += file.stat().st_size
        return total

    def watch(before: int) -> None:
        while not finished.wait(0.5):
            if (now := size()) != before:
                progress.report(label, now, None)
                before = now

    watcher = threading.Thread(target=watch, args=(size(),), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join(5)
        progress.still_working()


def acquire_lock(path: Path, seconds: float) -> AcquireReturnProxy:
    """Wait for a lock file without alarming the watchdog. Use the result in a `with`, which releases the lock."""
    make_folder(path.parent)
    lock, deadline = FileLock(path), time.monotonic() + seconds
    while True:
        try:
            return lock.acquire(timeout=1)
        except Timeout:
            if time.monotonic() > deadline:
                raise
            progress.still_working()


def _fetch(url: str, path: Path, md5: str) -> None:
    with replacing(path) as file:
        fetch(url, file)
        if (found := hashlib.md5(Path(file.name).read_bytes(), usedforsecurity=False).hexdigest()) != md5:
            raise OSError(f"its MD5 sum is {found}, and the publisher's is {md5}")
