"""data.transform: the user's augmentations."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from runner.config.build import build, locate, prepare
from runner.contracts import Config
from runner.errors import InputError

SEARCHED_DEPTH = 6


class Transform:
    """The user's augmentation. It takes a PIL image, and returns one, or (channels, height, width) floats in [0, 1]."""

    def __init__(self, nodes: Config | Sequence[Config]) -> None:
        listed = [nodes] if isinstance(nodes, dict) else nodes
        self.steps = [_built(f"data.transform.{number}", node) for number, node in enumerate(listed)]
        parts = list(_parts(self.steps, SEARCHED_DEPTH, set()))
        if any(type(part).__name__ == "Normalize" for part in parts):
            raise InputError(
                "data.transform has a Normalize, which would reach the training images alone.\n"
                "Leave it out: all images are normalised after it."
            )
        kinds = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
        self._generators = [part for part in parts if isinstance(part, kinds)]

    def __call__(self, image: Any) -> Image.Image | np.ndarray:
        # A generator of a step's own would go on from the last image that this process happened to read.
        for generator in self._generators:
            _seed(generator, int(torch.randint(2**32, ())))
        for step in self.steps:
            image = step(image)
        if isinstance(image, Image.Image):
            return image
        if not isinstance(image, torch.Tensor | np.ndarray) or image.ndim not in (2, 3):
            raise InputError(f"data.transform returned a {type(image).__name__}. Return one image, tensor or array.")
        values = image.numpy(force=True) if isinstance(image, torch.Tensor) else np.moveaxis(np.atleast_3d(image), 2, 0)
        values = values.reshape(-1, *values.shape[-2:])
        values = values / np.iinfo(values.dtype).max if values.dtype.kind == "u" else values
        # Noise may stray a little beyond the range.
        if len(values) not in (1, 3) or not (values.min() >= -1 and values.max() <= 2):
            raise InputError(
                f"data.transform returned values from {values.min():g} to {values.max():g}, of {tuple(image.shape)}.\n"
                "Return 1 or 3 channels of bytes, or of floats from 0 to 1: first in a tensor, and last in an array."
            )
        return values.astype(np.float32).clip(0, 1)


def _built(key: str, node: Config) -> Any:
    """Instantiate a class, or bind a function's settings so that it takes only the image."""
    if "_target_" not in node:
        raise InputError(f"{key} has no _target_. Name a class or a function that takes an image.")
    return build(key, node) if isinstance(locate(key, node), type) else prepare(key, node)


def _parts(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    if id(value) not in seen and depth and not isinstance(value, type):
        seen.add(id(value))
        yield value
        held = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
        for part in held.values() if isinstance(held, dict) else held:
            yield from _parts(part, depth - 1, seen)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(seed)
