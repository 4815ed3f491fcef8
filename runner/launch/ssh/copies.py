"""Copying a run folder as a tar stream, over the channel between the launcher and the first host."""

import os
import shutil
import socket
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from itertools import count, takewhile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from runner.comm import Channel, Message
from runner.comm.channel import MAX_CHUNK_BYTES
from runner.config.script import fit_folder
from runner.errors import RunError
from runner.files import STAGING, make_folder, may_copy_over, remove, replacing
from runner.records.folder import LEASE, LOCK, SUMMARY, step_checkpoints


def send(folder: Path, channel: Channel, names: Sequence[str] = (".",)) -> None:
    """Send the chunks of a tar archive and then, if it is complete, the message `copied`."""
    stream: Any = SimpleNamespace(write=lambda data: channel.send({"kind": "chunk", "crc": zlib.crc32(data)}, [data]))

    def shared(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        # Otherwise a file's second name travels as a hard link, which not every file system has.
        vars(tar)["inodes"].clear()
        return None if Path(member.name).name in (LOCK, LEASE, STAGING) else member

    try:
        with tarfile.open(fileobj=stream, mode="w|", bufsize=MAX_CHUNK_BYTES, copybufsize=MAX_CHUNK_BYTES) as tar:  # type: ignore[call-overload]
            for name in names:
                tar.add(folder / name, name, filter=shared)
        channel.send({"kind": "copied"})
    except ConnectionError:
        pass  # The receiver has ended, and whoever reads the channel learns why.
    except OSError as error:
        raise RunError(
            f"{folder} could not be copied from {socket.gethostname()}: {error}\nFix that, then resume the run."
        ) from error


def receive(folder: Path, next_message: Callable[[], Message], created: str) -> None:
    """Receive regular files, and install them once all have arrived. `created` comes from the run's summary."""
    chunks = _chunks(next_message)
    stream: Any = SimpleNamespace(read=lambda _: next(chunks, b""))
    remove([staging := folder / STAGING])
    try:
        make_folder(staging)
        with tarfile.open(fileobj=stream, mode="r|") as tar:
            for member in filter(tarfile.TarInfo.isfile, tar):
                content: Any = tar.extractfile(member)
                with replacing(_inside(staging, member.name), sync=False) as file:
                    os.fchmod(file.fileno(), member.mode & os.fstat(file.fileno()).st_mode)  # A private file stays so.
                    shutil.copyfileobj(content, file, MAX_CHUNK_BYTES)
        list(chunks)  # The archive's padding, and `copied`.
        # The summary goes last, so a copy that was cut short does not claim to be whole.
        for path in sorted(filter(Path.is_file, staging.rglob("*")), key=lambda path: path.name == SUMMARY):
            target = _inside(folder, path.relative_to(staging))
            if may_copy_over(target, datetime.fromisoformat(created).timestamp()):
                make_folder(target.parent)
                path.replace(target)
    except (OSError, tarfile.TarError) as error:
        raise RunError(
            f"{folder} could not be written on {socket.gethostname()}: {error}\nThe other host's copy of the run "
            "folder is whole. Free disk space here or fix the permissions, then resume the run."
        ) from error
    finally:
        remove([staging])


def summaries(folder: Path) -> list[str]:
    """The text of the run's summary, followed by those of a script's later fits."""
    return [(fit / SUMMARY).read_text(encoding="utf-8") for fit in _fits(folder)]


def newest_checkpoint(folder: Path) -> str:
    """A name for the newest checkpoint of any fit, which sorts by how far the run has got."""
    names = (f"{number:09}/{path.name}" for number, fit in enumerate(_fits(folder)) for path in step_checkpoints(fit))
    return max(names, default="")


def _fits(folder: Path) -> Iterator[Path]:
    return takewhile(lambda fit: (fit / SUMMARY).exists(), (fit_folder(folder, number) for number in count(1)))


def _inside(folder: Path, name: str | Path) -> Path:
    if not (folder / name).resolve().is_relative_to(folder.resolve()):
        raise OSError(f"{name} leads outside the run folder")
    return folder / name


def _chunks(next_message: Callable[[], Message]) -> Iterator[bytes]:
    while (chunk := next_message())["kind"] != "copied":
        if zlib.crc32(chunk["data"]) != chunk["crc"]:
            raise RunError("Another program, such as a login script, printed into the copy. Silence it.")
        yield bytes(chunk["data"])
