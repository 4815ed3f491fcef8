"""Copying a run folder over the channel between the launcher and the first host."""

import socket
import stat
import zlib
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from itertools import count, takewhile
from pathlib import Path

from runner.comm import Channel, Message, receive_files, send_files
from runner.config.script import fit_folder
from runner.errors import RunError
from runner.files import STAGING, make_folder, may_copy_over, remove
from runner.records.folder import LEASE, LOCK, SUMMARY, step_checkpoints


def send(folder: Path, channel: Channel, names: Sequence[str] = (".",)) -> None:
    """Send the regular files among these names and in the folders below them."""

    def send_piece(piece: bytes) -> None:
        channel.send({"kind": "piece", "crc": zlib.crc32(piece), "data": piece})

    source = folder.resolve()
    try:
        send_files(source, (path for name in names for path in _regular_files(source / name)), send_piece)
    except ConnectionError:
        pass  # The receiver has ended, and whoever reads the channel learns why.
    except OSError as error:
        raise RunError(
            f"{folder} could not be copied from {socket.gethostname()}: {error}\nFix that, then resume the run."
        ) from error


def receive(folder: Path, next_message: Callable[[], Message], created: str) -> None:
    """Receive files, and install them once all have arrived. `created` comes from the run's summary."""
    remove([staging := folder / STAGING])
    try:
        make_folder(staging)
        receive_files(staging, lambda: _checked(next_message()), sync=False)
        # The summary goes last, so a copy that was cut short does not claim to be whole.
        for path in sorted(filter(Path.is_file, staging.rglob("*")), key=lambda path: path.name == SUMMARY):
            target = folder / path.relative_to(staging)
            if not target.resolve().is_relative_to(folder.resolve()):
                raise OSError(f"a link leads from {target} to outside the run folder")
            if may_copy_over(target, datetime.fromisoformat(created).timestamp()):
                make_folder(target.parent)
                path.replace(target)
    except OSError as error:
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


def _regular_files(path: Path) -> Iterator[Path]:
    """Unlike `rglob`, this raises for a folder that cannot be read."""
    mode = path.lstat().st_mode
    if stat.S_ISREG(mode):
        yield path
    elif stat.S_ISDIR(mode):
        for child in sorted(path.iterdir()):
            if child.name not in (LOCK, LEASE, STAGING):
                yield from _regular_files(child)


def _checked(message: Message) -> bytes:
    piece: bytes = message["data"]
    if zlib.crc32(piece) != message["crc"]:
        raise RunError("Another program, such as a login script, printed into the copy. Silence it.")
    return piece
