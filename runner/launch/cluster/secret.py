"""Which secret the tasks of a job prove to each other: the given one, else one in the run folder, else none.

"None" is the empty secret, so every connection opens with the same handshake. Between hosts it takes
cluster.trusted_network.
"""

import os
import re
import secrets
import socket
import stat
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from runner.comm import Message, handshake, network
from runner.comm.handshake import VARIABLE, given_secret
from runner.config.job import Job
from runner.contracts import Placement
from runner.errors import InputError
from runner.files import remove
from runner.records.folder import SECRET, RunFolder

REMEDY = f"Set {VARIABLE} to the same long random text for every task"


class Authenticator:
    """The first task's side of authentication.

    It cannot see whether the other hosts share its run folder. So if no secret was given, it accepts a task that knows
    none, until other tasks have shown that the folder is shared by reading the secret from it.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._secret = given_secret()
        self._required = self._given = bool(self._secret)
        self._file: Path | None = None
        self._proved = {0}
        self._is_open, self._has_refused = _is_trusted(job), False
        self._warn: Callable[[str], None] = lambda text: None
        self._lock = threading.Lock()
        self.ready = threading.Event()
        """Tasks are greeted only once the file is whole, or will not be written, so that none looks too early."""

    def prepare(self, folder: RunFolder, warn: Callable[[str], None]) -> None:
        self._warn = warn
        if not self._given:
            with suppress(OSError):  # Then no task finds a secret.
                remove(folder.path.glob(f"{SECRET}*"))  # Those of a killed run.
                # A new name each time, so that neither an old copy nor NFS's cache of names can mislead a task.
                secret = secrets.token_hex()
                self._file = folder.write_private(SECRET + secrets.token_hex(8), secret)
                self._secret = secret
        self.ready.set()

    def close(self) -> None:
        if self._file:
            with suppress(OSError):
                remove([self._file])

    def terms(self) -> Message:
        """Which secret to use, for the greeting. The path is relative, as hosts may mount a folder differently."""
        if not self.ready.wait(handshake.HANDSHAKE_SECONDS):
            raise TimeoutError
        file = self._file
        if file and file.is_relative_to(self._job.working_folder):
            file = file.relative_to(self._job.working_folder)
        return {"secret_is_given": self._given, "secret_file": file and str(file)}

    def challenge(self, connection: socket.socket) -> bool:
        """Whether the peer knows a secret. Raises an OSError if it is to be turned away."""
        address = network.plain(connection.getpeername()[0])
        try:
            return bool(handshake.challenge(connection, self._secret, *([] if self._required else [""])))
        except PermissionError:
            if not self._has_refused:  # Once, or a stranger could fill the console.
                self._has_refused = True
                self._warn(f"A connection from {address} was rejected, because it does not know the run's secret.")
            raise

    def enter(self, placement: Placement, task: int, knows_secret: bool, is_remote: bool) -> str | None:
        """Take note of a task that has passed the challenge, and has said which it is. Returns why it may not join."""
        with self._lock:
            if knows_secret:
                self._proved.add(task)
                # A task on this host says nothing about other hosts.
                is_shared = (
                    is_remote or network.is_loopback(placement.bind) or len(self._proved) == len(placement.tasks)
                )
                self._required |= is_shared and not self._is_open
            elif self._required:  # That changed after the challenge was sent.
                raise ConnectionRefusedError
            elif fault := unprotected(self._job, placement.tasks[task], is_remote):
                return fault
            else:
                self._is_open = True
        return None


def unprotected(job: Job, task: str, is_remote: bool) -> str | None:
    """Why a task with no secret is refused, or None if it is allowed. Each end decides for itself."""
    if not is_remote or _is_trusted(job):
        return None
    return (
        f"This run has no secret, so anyone who reaches its hosts could join or stop it: {VARIABLE} is not set, and "
        f"{task} finds none in the run folder.\n{REMEDY}, or give every task cluster.trusted_network=true."
    )


def _is_trusted(job: Job) -> bool:
    return bool(job.config.get("cluster", {}).get("trusted_network"))


def prove(connection: socket.socket, greeting: Message, job: Job, first: str) -> bool:
    """Authenticate to the first task, which messages call `first`. Returns whether a secret was used."""
    given, is_expected = given_secret(), bool(greeting.get("secret_is_given"))
    try:
        handshake.respond(connection, secret := given or _read(str(greeting.get("secret_file")), job))
        return bool(secret)
    except PermissionError as error:
        if given and is_expected:
            cause = f"{VARIABLE} differs between the two"
        elif given or is_expected:
            cause = f"{VARIABLE} is set {'here, and not there' if given else 'there, and not here'}"
        else:
            cause = "the other tasks read it from the run folder, and this one cannot"
        raise InputError(f"This task does not share a secret with {first}: {cause}.\n{REMEDY}.") from error


def _read(file: str, job: Job) -> str:
    """Read the secret file, from our run folder or the first task's, since default folders are named by the time."""
    name = os.path.basename(file)
    if re.fullmatch(rf"{re.escape(SECRET)}\w+", name):  # The peer that sent this name is not authenticated yet.
        for path in (Path(job.folder, name), Path(job.working_folder, file)):
            with suppress(OSError, ValueError):
                if stat.S_ISREG(path.lstat().st_mode):
                    return path.read_text(encoding="ascii")
    return ""
