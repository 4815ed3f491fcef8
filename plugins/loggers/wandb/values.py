"""What can be given to `wandb.log`, as JSON. Reading it builds only arrays and wandb's own values, and runs no code."""

from argparse import Namespace
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from typing import Any

from runner.internals import wandb as internals


def encode(value: Any) -> Any:
    """Anything but a number, a text or None becomes a list that begins with its kind."""
    import numpy as np

    if isinstance(value := _simplified(value), np.ndarray):
        if value.dtype.kind not in "biuf":
            return encode(value.tolist())
        return ["array", value.dtype.str, value.shape, b64encode(value.tobytes()).decode()]
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return ["dict", [[encode(key), encode(item)] for key, item in value.items()]]
    if isinstance(value, Sequence | set):
        return ["set" if isinstance(value, set) else "list", [encode(item) for item in value]]
    for name in map(internals.class_name, type(value).__mro__):
        if name in internals.value_classes():
            state, content = internals.take_apart(value)
            return ["wandb", name, encode(state), None if content is None else b64encode(content).decode()]
    raise TypeError(f"a {type(value).__name__} cannot be sent to the run")


def decode(value: Any, folder: str) -> Any:
    """The files of images and the like are made in `folder`."""
    import numpy as np

    match value:
        case ["array", dtype, shape, data]:
            return np.frombuffer(b64decode(data), dtype).reshape(shape)
        case ["dict", pairs]:
            return {decode(key, folder): decode(item, folder) for key, item in pairs}
        case ["list" | "set" as kind, items]:
            return (list if kind == "list" else set)(decode(item, folder) for item in items)
        case ["wandb", name, state, content]:
            return internals.put_together(name, decode(state, folder), content and b64decode(content), folder)
    return value


def _simplified(value: Any) -> Any:
    """Convert tensors and similar values as wandb itself would."""
    import numpy as np
    import wandb

    package = type(value).__module__.partition(".")[0]
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy()
    if isinstance(value, np.ndarray | np.generic):
        return value if value.ndim else value.item()
    if isinstance(value, PathLike):
        return fspath(value)
    if isinstance(value, Namespace):
        return vars(value)
    if package == "pandas" and hasattr(value, "columns"):
        return wandb.Table(dataframe=value)
    if package in ("matplotlib", "plotly") or getattr(value, "__name__", None) == "matplotlib.pyplot":
        return wandb.Plotly.make_plot_media(value)
    return value
