"""Checkpoints on disk: written whole or not at all, and checked before they are trusted."""

import io
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from runner.engine.checkpoint import relay, shard_files
from runner.engine.checkpoint.archives import OURS, Damaged, check_archive
from runner.errors import InputError, RunError, first_line, unwritable
from runner.files import replacing
from runner.records.folder import FORMAT

ARCHIVE = b"PK\x03\x04"
NOT_SAVED = "it is not a file that torch.save wrote"


class Unloadable(RunError):
    """A checkpoint could not be loaded for a reason other than corruption, such as a lack of memory."""


def save(content: Any, path: Path) -> None:
    """Write a checkpoint atomically. `path` is marked by `ours`, or was named by the user's code."""
    if relay.is_needed(path):
        return relay.save(content, path)
    try:
        with replacing(path) as file:
            torch.save(content, file)
    except (OSError, RuntimeError) as error:
        # torch turns a failed write into a RuntimeError about its position in the file.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise unwritable(path, cause) from error


def load(path: Path, mapped: bool = False, checked: bool = True) -> Any:
    """Load tensors and plain data. `mapped` tensors take no memory until read, and sharded ones are `Stored`.

    torch.load alone would accept flipped bits, so the archive's sums are checked first. Without `checked`, a file may
    also have torch's older format, which has no sums.
    """
    try:
        with _Reader(io.FileIO(path)) as file:
            try:
                loaded = _load(file, path, mapped, checked)
            finally:
                if file.failure:  # zipfile and torch report it as a broken archive.
                    raise file.failure
        if isinstance(loaded, dict) and isinstance(loaded.get(OURS), dict):
            _refuse_newer(path, loaded[OURS]["format"])
            loaded = shard_files.with_stored(loaded, path)
            loaded = loaded if mapped else shard_files.read_all(loaded)
    except (Damaged, InputError):
        raise
    except Exception as error:
        if _lacks_memory(error):
            cause, remedy = "memory ran out", "Free some, or use a host with more"
        elif isinstance(error, OSError):
            cause, remedy = error.strerror or str(error), "Check the disk and the file's permissions"
        else:
            cause, remedy = first_line(error), "Use the version of torch that saved it"
        raise Unloadable(
            f"{path} could not be loaded: {cause}. The file is left as it is.\n{remedy}, then try again."
        ) from error
    return loaded


def _refuse_newer(path: Path, version: int) -> None:
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, and this release reads {FORMAT}. Upgrade Lockstep.")


class _Reader(io.BufferedReader):
    """Records a failed read, which zipfile and torch would report as a corrupt archive."""

    failure: OSError | None = None

    def read(self, size: int | None = -1) -> bytes:
        with self._watched():
            return super().read(size)

    def readinto(self, buffer: Any) -> int:
        with self._watched():
            return super().readinto(buffer)

    @contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = error
            raise


def _load(file: _Reader, path: Path, mapped: bool, checked: bool) -> Any:
    is_archive = file.read(len(ARCHIVE)) == ARCHIVE
    if is_archive:
        check_archive(file)
    elif checked:
        raise Damaged(NOT_SAVED)
    file.seek(0)
    mapped &= is_archive
    try:
        return torch.load(path if mapped else file, map_location="cpu", weights_only=True, mmap=mapped)
    except Exception as error:
        if _lacks_memory(error):
            raise
        if not is_archive:
            raise Damaged(NOT_SAVED) from error
        if isinstance(error, pickle.UnpicklingError):
            unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            raise InputError(
                f"{path} holds objects other than tensors and plain data ({', '.join(unsafe)}), "
                "and loading those could run code.\nSave a state_dict that loads with weights_only=True."
            ) from error
        # torch reads fields of the archive that zipfile ignores.
        if "PytorchStreamReader" in str(error) and "file read failed" not in str(error):
            raise Damaged(first_line(error)) from error
        raise


def _lacks_memory(error: Exception) -> bool:
    """Whether the error means out of memory. torch's CPU allocator has no exception class of its own."""
    return isinstance(error, MemoryError) or bool(re.search("allocate memory|allocation failed|bad_alloc", str(error)))
