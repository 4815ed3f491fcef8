"""Copying a run folder with tar, over the channel between the launcher and the first host."""

import os
import socket
import subprocess
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from runner.comm import Channel, Message
from runner.comm.channel import LONGEST_CHUNK
from runner.errors import RunError
from runner.files import STAGING, make_folder, may_copy_over, remove
from runner.launch.watchdog import LOG_LINES, quoted
from runner.records.folder import LEASE, LOCK, SUMMARY, step_checkpoints


def send(folder: Path, channel: Channel, timeout: float, names: Sequence[str] = (".",)) -> None:
    """The chunks of an archive and then, if it is whole, `copied`."""
    excluded = [f"--exclude={name}" for name in (LOCK, LEASE, STAGING)]
    try:
        with _tar(folder, timeout, "-cf", "-", *excluded, *names) as tar:
            while chunk := tar.recv(LONGEST_CHUNK):
                channel.send({"kind": "chunk", "crc": zlib.crc32(chunk)}, [chunk])
        channel.send({"kind": "copied"})
    except ConnectionError:
        pass  # The receiver has ended, and whoever reads the channel learns why.
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(
            f"{folder} could not be copied from {socket.gethostname()}: {error}\nFix that, then resume the run."
        ) from error


def receive(folder: Path, next_message: Callable[[], Message], timeout: float, created: str) -> None:
    """Only plain files are taken, and only once all have arrived. `created` is that of the run's summary."""
    remove([staging := folder / STAGING])
    try:
        make_folder(staging)
        with _tar(staging, timeout, "-xmof", "-") as tar:  # With our own time and owner.
            while (chunk := next_message())["kind"] != "copied":
                if zlib.crc32(chunk["data"]) != chunk["crc"]:
                    raise RunError("Another program, such as a login script, printed into the copy. Silence it.")
                with suppress(ConnectionError):  # tar has ended, and its status tells why.
                    tar.sendall(chunk["data"])
        files = [path for path in staging.rglob("*") if not path.is_symlink() and path.is_file()]
        # The summary goes last, so a copy that was cut short does not claim to be whole.
        for path in sorted(files, key=lambda path: path.name == SUMMARY):
            target = folder / path.relative_to(staging)
            if not target.resolve().is_relative_to(folder.resolve()):
                raise OSError(f"{target} leads outside the run folder")
            if may_copy_over(target, datetime.fromisoformat(created).timestamp()):
                make_folder(target.parent)
                path.replace(target)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(
            f"{folder} could not be written on {socket.gethostname()}: {error}\nThe other host's copy of the run "
            "folder is whole. Free disk space here or fix the permissions, then resume the run."
        ) from error
    finally:
        remove([staging])


def newest_checkpoint(folder: Path) -> str:
    return max((path.name for path in step_checkpoints(folder)), default="")


@contextmanager
def _tar(folder: Path, timeout: float, *arguments: str) -> Iterator[socket.socket]:
    """Its input and output are a socket, since that can have a timeout."""
    ours, theirs = socket.socketpair()
    ours.settimeout(timeout)
    # No TAR_OPTIONS, no translated messages, and no ._ files from macOS.
    env = {"PATH": os.environ.get("PATH", os.defpath), "COPYFILE_DISABLE": "1"}
    with theirs:  # A group of its own, so that Ctrl-C leaves it be.
        ends: dict[str, Any] = {"stdin": theirs, "stdout": theirs, "stderr": subprocess.PIPE}
        tar = subprocess.Popen(["tar", *arguments], cwd=folder, env=env, process_group=0, **ends)
    errors: list[bytes] = []
    reader = threading.Thread(target=errors.extend, args=(tar.stderr,), daemon=True)
    reader.start()
    try:
        with ours:
            yield ours
        tar.wait(timeout)
    finally:
        tar.kill()
        reader.join(timeout)
    # A logger may still be adding to a log of its own.
    faults = [line.decode(errors="replace").rstrip() for line in errors if b"changed as we read it" not in line]
    if tar.returncode and (faults or tar.returncode != 1):
        raise OSError(f"tar ended with status {tar.returncode}{quoted(faults[:LOG_LINES])}")
