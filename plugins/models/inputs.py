"""What the built-in models ask of a row's shape."""

import math

from torch import Tensor

from runner.errors import InputError

Shape = tuple[int, ...] | None


def features(shape: Shape) -> int:
    if shape is None:
        raise InputError(
            "The built-in models take one tensor per row. For other inputs, set model._target_ to your own."
        )
    return math.prod(shape)


def as_features(rows: Tensor, like: Tensor) -> Tensor:
    """One vector per row. Integer inputs take the type of the weights `like`."""
    return as_floats(rows.reshape(len(rows), -1), like)


def as_floats(rows: Tensor, like: Tensor) -> Tensor:
    return rows if rows.is_floating_point() else rows.to(like.dtype)


def image_shape(shape: Shape, model: str) -> tuple[int, ...]:
    """(channels, height, width), where an image with no channel axis has one channel."""
    if shape is None or len(shape) not in (2, 3):
        raise InputError(
            f"model={model} takes images of (channels, height, width), and the data's rows have the shape {shape}.\n"
            "Choose model=mlp."
        )
    return shape if len(shape) == 3 else (1, *shape)
