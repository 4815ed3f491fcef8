"""A split's images as rows: normalised, and in training augmented."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.data import Dataset

from runner.contracts import IGNORED_TARGET
from runner.errors import InputError
from runner.plan import Rows
from runner.progress import report

from .listing import Labelled
from .preprocessing import ModelPreprocessing, Standardization
from .transforms import Transform

MAX_KEPT_BYTES = 1 << 29


class Images(Dataset[tuple[Tensor, int]]):
    """A split's images. All are decoded at the start, so that none fails in training, and cached if they fit."""

    shift, flip = 0.0, False
    transform: Transform | None = None

    def __init__(
        self,
        name: str,
        root: Path,
        images: Sequence[Labelled],
        encoding: Mapping[str, Any],
        preprocessing: Standardization | ModelPreprocessing,
    ) -> None:
        self.files, self.encoding = [image.file for image in images], encoding
        self._root, self._preprocessing = root, preprocessing
        numbers = {label: number for number, label in enumerate(encoding["classes"])}
        self.targets = [numbers.get(image.label, IGNORED_TARGET) for image in images]
        shape, dtype = (
            encoding["shape"],
            np.dtype(np.float32 if isinstance(preprocessing, ModelPreprocessing) else np.uint16),
        )
        fits = len(images) * math.prod(shape) * dtype.itemsize <= MAX_KEPT_BYTES
        self._kept = np.empty((len(images), *shape), dtype) if fits else None
        self._sums = np.zeros((2, shape[0]))  # Of each channel's pixels, and of their squares.
        hasher = xxhash.xxh3_64(repr(self.targets).encode())
        for row, file in enumerate(self.files):
            if row % 256 == 255:
                report(f"Reading the {name} images", row, len(images), "image")
            pixels = preprocessing.pixels(file)
            if list(pixels.shape) != list(shape):
                raise InputError(
                    f"The model's preprocessing gives {file} the shape {pixels.shape}, and others {shape}. "
                    "Crop the images to one size."
                )
            hasher.update(pixels.tobytes())
            wide = pixels.astype(np.int64)
            self._sums += [wide.sum((1, 2)), (wide * wide).sum((1, 2))]
            if self._kept is not None:
                self._kept[row] = pixels
        self._hash = hasher.hexdigest()[:12]

    def name_rows(self, rows: Rows) -> dict[str, list[str]]:
        files = (self.files[row] for row in rows)
        return {"file": [str(file.relative_to(self._root) if isinstance(file, Path) else file) for file in files]}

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
        # The engine has seeded the global generators for this slice.
        if self._kept is None or self.transform:
            pixels = self._preprocessing.pixels(self.files[row], self.transform)
        else:
            pixels = self._kept[row]
        if self.flip and torch.rand(()) < 0.5:
            pixels = pixels[:, :, ::-1]
        for axis in (1, 2):
            side = pixels.shape[axis]
            if most := round(self.shift * side):
                moved = np.arange(side) + int(torch.randint(-most, most + 1, ()))
                pixels = pixels.take(moved, axis, mode="clip")
        return torch.from_numpy(np.ascontiguousarray(self._preprocessing.normalised(pixels))), self.targets[row]
