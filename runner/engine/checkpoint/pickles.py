"""Objects that hooks or a state_dict put into a checkpoint, kept as bytes so that it loads with weights_only=True.

Only a resume unpickles them. It runs the code that the folder's config names in any case.
"""

import copy
import io
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from runner.errors import RunError

PICKLED = "lockstep_pickle"
PLAIN = (type(None), bool, int, float, str, bytes)


def packed(checkpoint: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Replace each Python object with `{PICKLED: bytes}`. Also returns the top-level keys that held any."""
    keys = []

    def pack(key: str, value: Any) -> Any:
        if type(value) in PLAIN or isinstance(value, torch.Tensor):
            return value
        try:
            torch.save(value, file := io.BytesIO())
        except Exception as error:  # Pickling an object may raise any exception.
            raise RunError(
                f"The checkpoint's {key!r} holds a {type(value).__name__}, which cannot be pickled: {error}.\n"
                "Leave it out of on_save_checkpoint and of each state_dict."
            ) from error
        try:
            torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        except Exception:  # Loading may raise any exception too.
            keys.append(key)
            return {PICKLED: file.getvalue()}
        return value

    return _replace_leaves(checkpoint, pack), keys


def unpacked(content: Any, load: Callable[[bytes], Any] | None = None) -> Any:
    """Undo `packed`. If `load` is given, it replaces the usual unpickling."""

    def unpack(_: str, value: Any) -> Any:
        if not (isinstance(value, dict) and PICKLED in value):
            return value
        return load(value[PICKLED]) if load else torch.load(io.BytesIO(value[PICKLED]), "cpu", weights_only=False)

    return _replace_leaves(content, unpack)


def _replace_leaves(content: Any, new: Callable[[str, Any], Any], top_key: Any = None) -> Any:
    if type(content) in (list, tuple):
        return type(content)(_replace_leaves(item, new, top_key) for item in content)
    if type(content) in (dict, OrderedDict) and PICKLED not in content and all(type(key) in PLAIN for key in content):
        copied = copy.copy(content)  # A state_dict has attributes too.
        copied.update({key: _replace_leaves(item, new, top_key or key) for key, item in content.items()})
        return copied
    return new(top_key, content)
