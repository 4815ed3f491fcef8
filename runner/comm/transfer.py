"""Moving files to a host that does not share their folder, in pieces that any connection can carry.

A file is a header with its name and mode, then its content in pieces of up to `MAX_DATA_BYTES`, then an empty piece.
An empty piece in place of a header ends the transfer.
"""

import errno
import io
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from runner.comm.channel import MAX_DATA_BYTES
from runner.files import replacing

Send = Callable[[bytes], object]


def send_files(folder: Path, paths: Iterable[Path], send: Send) -> None:
    """Send a whole transfer. Each file is named by its path within `folder`."""
    for path in paths:
        with path.open("rb") as file, sending(path.relative_to(folder), send, path.stat().st_mode) as copy:
            shutil.copyfileobj(file, copy, MAX_DATA_BYTES)
    send(b"")


@contextmanager
def sending(name: Path, send: Send, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file that is sent as it is written. The receiver keeps it only if the block succeeds."""
    send(json.dumps([str(name), mode]).encode())
    with io.BufferedWriter(_Pieces(send), MAX_DATA_BYTES) as file:
        yield file
    send(b"")


class _Pieces(io.RawIOBase):
    def __init__(self, send: Send) -> None:
        self._send = send

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if piece := bytes(memoryview(data)[:MAX_DATA_BYTES]):
            self._send(piece)
        return len(piece)


def receive_files(folder: Path, receive: Callable[[], bytes], sync: bool = True) -> None:
    """Receive a whole transfer into `folder`. `sync` is that of `replacing`."""
    receiver = FileReceiver(folder, sync)
    try:
        while receiver.take(receive()):
            pass
    finally:
        receiver.abandon()


class FileReceiver:
    """Writes files into a folder as their pieces arrive. A file appears only once it is whole."""

    def __init__(self, folder: Path, sync: bool = True) -> None:
        self._folder, self._sync, self._writing = folder, sync, ExitStack()
        self._file: BinaryIO | None = None

    def take(self, piece: bytes) -> bool:
        """Take the next piece. Returns False if it ends the transfer."""
        if self._file is None and not piece:
            return False
        if self._file is None:
            name, mode = json.loads(piece)
            self._file = self._writing.enter_context(replacing(inside(self._folder, name), self._sync))
            with suppress(OSError):  # Some file systems have no modes. On the others, a private file stays private.
                os.fchmod(self._file.fileno(), mode & os.fstat(self._file.fileno()).st_mode)
        elif piece:
            self._file.write(piece)
        else:
            self._file = None
            self._writing.close()
        return True

    def abandon(self) -> None:
        """Delete the unfinished file, if there is one."""
        self._file = None
        with suppress(OSError), self._writing:
            raise ConnectionAbortedError  # `replacing` keeps a file only if its block succeeds.


def inside(folder: Path, name: str) -> Path:
    """The path for a name that another host has sent."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise PermissionError(errno.EPERM, f"{name} lies outside it")
    return folder / name
