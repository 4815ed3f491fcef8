"""A lease that allows one writer for each URL. A store has no locks, so the writer keeps renewing a small object."""

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from runner.errors import InputError
from runner.records.remote.store import WRITER, Store

EXPIRY_SECONDS = 15.0
RENEWAL_SECONDS = 2.0


class Lost(Exception):
    """Another command has taken over."""


class Lease:
    def __init__(self, store: Store, token: str | None, warn: Callable[[str], None]) -> None:
        """Acquire the lease. `token` is one that a killed holder on this host left behind.

        Any other holder's lease is watched for renewals, so the hosts' clocks need not agree.
        """
        self._store, self.token = store, token or secrets.token_hex(8)
        self._over, self._lock = threading.Event(), threading.Lock()
        self.is_lost = False
        self._before = held = store.lease()
        self.was_abandoned = bool(held)
        if not held:
            store.write_lease(self.token, mode="create")
        elif not token:
            warn(f"Waiting up to {EXPIRY_SECONDS:g} s to see whether another run is still writing to {store.url}.")
            deadline = time.monotonic() + EXPIRY_SECONDS
            while (is_silent := store.lease() == held) and time.monotonic() < deadline:
                time.sleep(RENEWAL_SECONDS / 4)
            if is_silent:
                store.write_lease(self.token)
                time.sleep(RENEWAL_SECONDS)  # If two take over at once, the later one wins.
        if store.lease()[:1] != [self.token]:
            raise InputError(
                f"Another run is writing to {store.url}. Wait for it, or set hydra.run.dir to a new folder."
            ) from FileExistsError()  # So that a default name gets a number.
        threading.Thread(target=self._keep, daemon=True).start()

    def check(self) -> None:
        with self._lock:
            self._check()

    def end(self, is_whole: bool, has_written: bool) -> None:
        """Release the lease if `is_whole`. Otherwise it stays in the store, to show that the working copy is ahead."""
        self._over.set()
        if is_whole:
            with self._lock, suppress(Exception):  # Then it expires.
                self._check()
                if self._before and not has_written:
                    self._store.write_lease(self._before[0])
                else:
                    self._store.delete(WRITER)

    def _check(self) -> None:
        self.is_lost = self.is_lost or self._store.lease()[:1] != [self.token]
        if self.is_lost:
            raise Lost

    def _keep(self) -> None:
        while not (self._over.wait(RENEWAL_SECONDS) or self.is_lost):
            with self._lock, suppress(Exception):  # A failing store is reported by the uploads.
                self._check()
                if not self._over.is_set():
                    self._store.write_lease(self.token)
