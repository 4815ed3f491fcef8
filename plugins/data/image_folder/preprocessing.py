"""From an image to a model's input: standardised by the training images, or by a pretrained model's processor."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from .decoding import WHITE, read_image, read_pixels, resized
from .listing import File
from .transforms import Transform


class Standardization:
    """Standardises 16-bit pixels by the training images' mean and deviation."""

    def __init__(self, encoding: Mapping[str, Any], is_legacy: bool) -> None:
        self._encoding, self._as_released = encoding, is_legacy

    def pixels(self, file: File, transform: Transform | None = None) -> np.ndarray:
        if transform is None:
            return read_pixels(file, self._encoding, self._as_released)
        image, shape = transform(read_image(file, self._encoding)), self._encoding["shape"]
        if isinstance(image, Image.Image) and not image.mode.startswith("I"):
            return resized(image.convert("L" if shape[0] == 1 else "RGB").split(), WHITE // 255, shape)
        planes = np.asarray(image, np.float32)[None] if isinstance(image, Image.Image) else image * WHITE
        planes = planes if len(planes) == shape[0] else planes.mean(0, keepdims=True).repeat(shape[0], 0)
        return resized(list(map(Image.fromarray, planes)), 1, shape)

    def normalised(self, pixels: np.ndarray) -> np.ndarray:
        mean, deviation = (np.array(self._encoding[key], np.float32)[:, None, None] for key in ("mean", "deviation"))
        return (pixels - mean) / deviation


class ModelPreprocessing:
    """A pretrained model's own preprocessing. `processor` takes an 8-bit PIL image, and returns the model's input."""

    def __init__(self, encoding: Mapping[str, Any], processor: Any) -> None:
        self._encoding, self._processor = encoding, processor

    def pixels(self, file: File, transform: Transform | None = None) -> np.ndarray:
        image: Any = read_image(file, self._encoding)
        image = transform(image) if transform else image
        if isinstance(image, Image.Image) and image.mode.startswith("I"):
            image = np.asarray(image)[None] / WHITE
        if isinstance(image, np.ndarray):
            image = Image.fromarray(np.dstack(list((image * 255).round().astype(np.uint8).repeat(3 // len(image), 0))))
        return self._processor(image)

    def normalised(self, pixels: np.ndarray) -> np.ndarray:
        return pixels.copy()  # A model may change its input in place.
