"""Reading a checkpoint's metadata without importing torch."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

from runner.contracts import Config

OURS = "lockstep"
"""The key under which a Lightning checkpoint holds our own state, with its format version."""


def plain_state(path: Path) -> Config | None:
    """Lockstep's part of a checkpoint, without tensors. None if the file is damaged or was not saved by a run."""
    try:
        with zipfile.ZipFile(path) as archive:
            name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            return dict(_PlainUnpickler(io.BytesIO(archive.read(name))).load()[OURS])
    except OSError:
        raise
    except Exception:  # A damaged archive fails in many ways.
        return None


def shards_of(path: Path) -> str | None:
    """The name of the folder beside a checkpoint that holds its sharded tensors."""
    shards = (plain_state(path) or {}).get("shards")
    return Path(shards["folder"]).name if shards else None


class _Placeholder(dict[Any, Any]):
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_: Any) -> None:
        pass

    __setstate__ = __init__


class _PlainUnpickler(pickle.Unpickler):
    """Imports nothing and calls nothing that the file names."""

    def find_class(self, module: str, name: str) -> type:
        return _Placeholder

    def persistent_load(self, _: Any) -> None:
        return None
