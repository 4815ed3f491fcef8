"""`data=image_folder`: the settings in, the engine's data sets out."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.data import Dataset

from runner.engine import Splits
from runner.errors import InputError
from runner.progress import report

from ..file_names import first_few
from .image_decoding import Header, read_header, read_pixels
from .image_listing import Labelled, draw_splits, find_images

LONGEST_DEFAULT_SIDE = 64
MOST_KEPT_BYTES = 1 << 29


def image_folder(
    path: str | None,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    val_size: float = 0.1,
    test_size: float = 0.1,
    split_seed: int = 0,
    shift: float = 0.0,
    flip: bool = False,
    encoding: Mapping[str, Any] | None = None,
    new_rows: bool = False,
) -> Splits:
    """The encoding holds "classes", "shape" as (channels, height, width), and each channel's "mean" and "deviation"."""
    if path is None:
        raise InputError("data=image_folder needs data.path. Set it to a folder that holds one folder per class.")
    root = Path(path).expanduser()
    if not root.is_dir():
        raise InputError(f"data.path={path} is no folder. Name one that holds a folder of images for each class.")
    splits, skipped = find_images(root)
    if new_rows:
        splits = {"test": [image for images in splits.values() for image in images]}
    elif "train" not in splits:
        raise InputError(f"data.path={path} has {' and '.join(splits)} images, and no train folder. Add one.")
    else:
        shares = {name: share for name, share in (("test", test_size), ("val", val_size)) if name not in splits}
        splits |= draw_splits(splits["train"], shares, split_seed)

    headers = {name: [read_header(image.file) for image in images] for name, images in splits.items()}
    fitted = dict(encoding or {"classes": _classes(splits["train"]), "shape": _shape(headers["train"], size, channels)})
    _refuse_new_classes(splits, fitted["classes"])
    datasets = {name: Images(name, images, fitted) for name, images in splits.items() if images}
    if new_rows:
        datasets["train"] = datasets["test"]  # The model's sizes are read from it.
    else:
        datasets["train"].shift, datasets["train"].flip = shift, flip
    if encoding is None:
        fitted |= datasets["train"].moments()  # In place, so that every split sees them.

    notes = [_describe(fitted, [header for found in headers.values() for header in found])]
    if skipped:
        names = first_few([str(file.relative_to(root)) for file in skipped])
        notes.append(f"not read, being hidden, empty, no image or in no class folder: {names}")
    return Splits(datasets, task="classification", notes=notes, class_names=fitted["classes"], encoding=fitted)


class Images(Dataset[tuple[Tensor, int]]):
    """Decodes every image at the start, so that none fails in training. Keeps the pixels if they are few."""

    shift, flip = 0.0, False

    def __init__(self, name: str, images: Sequence[Labelled], encoding: Mapping[str, Any]) -> None:
        self.files, self.encoding = [image.file for image in images], encoding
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
            pixels = read_pixels(file, shape)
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
        pixels = read_pixels(self.files[row], self.encoding["shape"]) if self._kept is None else self._kept[row]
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


def _classes(images: Sequence[Labelled]) -> list[str]:
    classes = sorted({image.label for image in images})
    if len(classes) < 2:
        raise InputError(f"data.path has only the class {classes[0]}. Name the folder that holds one folder per class.")
    return classes


def _shape(headers: Sequence[Header], size: int | Sequence[int] | None, channels: int | None) -> list[int]:
    """(channels, height, width). The training images decide what the settings leave open."""
    if size is None:
        usual = median_low(header.height for header in headers), median_low(header.width for header in headers)
        scale = min(1, LONGEST_DEFAULT_SIDE / max(usual))
        size = [max(1, round(side * scale)) for side in usual]
    if channels is None:
        channels = 1 if all(header.grey for header in headers) else 3
    return [channels, size, size] if isinstance(size, int) else [channels, *size]


def _refuse_new_classes(splits: Mapping[str, Sequence[Labelled]], classes: Sequence[str]) -> None:
    known = set(classes)
    for name, images in splits.items():
        for file, label in images:
            if label not in known:
                raise InputError(
                    f"{file} is a {name} image of the class {label}, which no training image has.\n"
                    "Rename its folder to that of a trained class, or move it away."
                )


def _describe(encoding: Mapping[str, Any], headers: Sequence[Header]) -> str:
    channels, height, width = encoding["shape"]
    sizes = len({(header.height, header.width) for header in headers})
    return (
        f"{len(encoding['classes'])} classes; images of {sizes} {'size' if sizes == 1 else 'sizes'}, "
        f"read as {height} high and {width} wide in {'grey' if channels == 1 else 'colour'}"
    )
