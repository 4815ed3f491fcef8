"""The zip archives that torch.save writes, and telling whether one is whole."""

import stat
import zipfile
from typing import Any, BinaryIO

from runner.errors import first_line
from runner.records.checkpoints import OURS as OURS

Checkpoint = dict[str, Any]


class Damaged(Exception):
    """The checkpoint file is corrupt."""


def check_archive(file: BinaryIO) -> None:
    try:
        archive = zipfile.ZipFile(file)
        member = archive.testzip()
    except MemoryError:
        raise
    except Exception as error:  # A damaged archive fails in many ways.
        raise Damaged(first_line(error)) from error
    if member:
        raise Damaged(f"the checksum of its part {member} is wrong")
    for part in archive.infolist():
        # No checksum covers this flag, and torch fills the tensor of a part that has it with whatever was in memory.
        if part.file_size and part.external_attr & stat.FILE_ATTRIBUTE_DIRECTORY:
            raise Damaged(f"its part {part.filename} is marked as a folder")
