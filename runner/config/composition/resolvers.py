"""A user's own ${name:…} resolvers, which resolvers.py in a config folder registers."""

import runpy
import traceback
from pathlib import Path, PurePath
from typing import Any

from runner.errors import InputError
from runner.internals.hydra import resolvers_replaced
from runner.internals.lightning_alias import alias_if_missing

FILE = "resolvers.py"


def register(folder: Path) -> None:
    if not (file := folder / FILE).is_file():
        return
    alias_if_missing()
    try:
        with resolvers_replaced():  # One process may compose many times.
            runpy.run_path(str(file))
    except Exception as error:  # The user's code may fail in any way.
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        place = f"{file}, line {lines[-1]}," if lines else file
        raise InputError(
            f"{place} fails with {type(error).__name__}: {error}\n"
            "It is run before the config is read, to register resolvers. Fix it, or give it another name."
        ) from error


def as_plain(key: str, value: Any) -> Any:
    """A resolver may return anything, and a resolved config is stored and sent as text."""
    if isinstance(value, dict):
        return {name: as_plain(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(f"{key}.{number}", item) for number, item in enumerate(value)]
    if isinstance(value, PurePath):
        return str(value)
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    raise InputError(
        f"{key} resolves to a {type(value).__name__}, which a run cannot store.\n"
        "Return numbers, text, lists or mappings from a resolver, and build an object with a _target_."
    )
