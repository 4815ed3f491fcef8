"""A split's images as rows: standardised, and in training shifted and flipped."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.data import Dataset

from runner.progress import report

from .decoding import read_pixels
from .listing import Labelled

MOST_KEPT_BYTES = 1 << 29


class Images(Dataset[tuple[Tensor, int]]):
    """Decodes every image at the start, so that none fails in training. Keeps the pixels if they are few."""

    shift, flip = 0.0, False

    def __init__(self, name: str, images: Sequence[Labelled], encoding: Mapping[str, Any], as_released: bool) -> None:
        self.files, self.encoding = [image.file for image in images], encoding
        self._read = partial(read_pixels, encoding=encoding, as_released=as_released)
        numbers = {label: number for number, label in enumerate(encoding["classes"])}
        self.targets = [numbers[image.label] for image in images]
        shape = encoding["shape"]
        fits = len(images) * math.prod(shape) * np.uint16().itemsize <= MOST_KEPT_BYTES
        self._kept = np.empty((len(images), *shape), np.uint16) if fits else None
        self._sums = np.zeros((2, shape[0]))  # Of each channel's pixels, and of their squares.
        hasher = xxhash.xxh3_64(repr(self.targets).encode())
        for row, file in enumerate(self.files):
            if row % 256 == 255:
                report(f"Reading the {name} images", row, len(images), "image")
            pixels = self._read(file)
            hasher.update(pixels.tobytes())
            wide = pixels.astype(np.int64)
            self._sums += [wide.sum((1, 2)), (wide * wide).sum((1, 2))]
            if self._kept is not None:
                self._kept[row] = pixels
        self._hash = hasher.hexdigest()[:12]

    def moments(self) -> dict[str, list[float]]:
        """Each channel's mean and deviation, on the scale of 16-bit pixels."""
        _, height, width = self.encoding["shape"]
        mean, square = self._sums / (len(self) * height * width)
        return {"mean": mean.tolist(), "deviation": np.sqrt(np.maximum(square - mean * mean, 1)).tolist()}

    def content_hash(self) -> str:
        return self._hash

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        pixels = self._read(self.files[row]) if self._kept is None else self._kept[row]
        # The engine has seeded torch's generator for this slice.
        if self.flip and torch.rand(()) < 0.5:
            pixels = pixels[:, :, ::-1]
        for axis in (1, 2):
            side = pixels.shape[axis]
            if most := round(self.shift * side):
                moved = np.arange(side) + int(torch.randint(-most, most + 1, ()))
                pixels = pixels.take(moved, axis, mode="clip")
        mean, deviation = (np.array(self.encoding[key], np.float32)[:, None, None] for key in ("mean", "deviation"))
        return torch.from_numpy(np.ascontiguousarray((pixels - mean) / deviation)), self.targets[row]
