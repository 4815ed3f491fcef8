"""Images in one folder per class, read with Pillow."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset

from runner.engine import Splits
from runner.errors import InputError
from runner.plan import permutation
from runner.progress import report, still_working

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm", ".pnm"}
SPLIT_FOLDERS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
GREY_MODES = ("1", "L", "LA", "I", "F")
MOST_PIXELS = 64_000_000
LONGEST_DEFAULT_SIDE = 64
MOST_KEPT_BYTES = 1 << 29
MOST_NAMED = 5

Labelled = list[tuple[Path, str]]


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
    if path is None:
        raise InputError("data=image_folder needs data.path. Set it to a folder that holds one folder per class.")
    root = Path(path).expanduser()
    if not root.is_dir():
        raise InputError(f"data.path={path} is no folder. Name one that holds a folder of images for each class.")
    skipped: list[Path] = []
    files = _find(root, skipped)
    if new_rows:
        files = {"test": [pair for pairs in files.values() for pair in pairs]}
    elif "train" not in files:
        raise InputError(f"data.path={path} has {' and '.join(files)} images, and no train folder. Add one.")
    else:
        # Folders of the user's own are the whole truth about the test rows.
        shares = {} if "test" in files else {"test": test_size}
        files |= _split(files["train"], shares | ({} if "val" in files else {"val": val_size}), split_seed)
    headers = {name: [_header(file) for file, _ in pairs] for name, pairs in files.items()}
    fitted = dict(encoding or _choose(files["train"], headers["train"], size, channels))
    for name, pairs in files.items():
        for file, label in pairs:
            if label not in fitted["classes"]:
                raise InputError(
                    f"{file} is a {name} image of the class {label}, which no training image has.\n"
                    "Rename its folder to that of a trained class, or move it away."
                )
    datasets = {name: Images(name, pairs, fitted) for name, pairs in files.items() if pairs}
    if new_rows:
        datasets["train"] = datasets["test"]  # The model's sizes are read from it.
    else:
        datasets["train"].shift, datasets["train"].flip = shift, flip
    if encoding is None:
        fitted |= datasets["train"].moments()
    depth, height, width = fitted["shape"]
    sizes = {header[:2] for found in headers.values() for header in found}
    notes = [
        f"{len(fitted['classes'])} classes; images of {len(sizes)} size{'s' * (len(sizes) > 1)}, "
        f"read as {height} high and {width} wide in {'grey' if depth == 1 else 'colour'}"
    ]
    if skipped:
        names = ", ".join(repr(str(file.relative_to(root))) for file in skipped[:MOST_NAMED])
        more = f" and {len(skipped) - MOST_NAMED:,} more" * (len(skipped) > MOST_NAMED)
        notes.append(f"not read, being hidden, empty, no image or in no class folder: {names}{more}")
    return Splits(datasets, task="classification", notes=notes, class_names=fitted["classes"], encoding=fitted)


class Images(Dataset[tuple[Tensor, int]]):
    """Decodes every image at the start, so that none fails in training. Keeps the pixels if they are few."""

    shift, flip = 0.0, False

    def __init__(self, name: str, pairs: Labelled, encoding: Mapping[str, Any]) -> None:
        self.files, self.encoding = [file for file, _ in pairs], encoding
        numbers = {label: number for number, label in enumerate(encoding["classes"])}
        self.targets = [numbers[label] for _, label in pairs]
        shape = encoding["shape"]
        fits = len(pairs) * int(np.prod(shape)) * 2 <= MOST_KEPT_BYTES
        self._kept = np.empty((len(pairs), *shape), np.uint16) if fits else None
        self._sums = np.zeros((2, shape[0]))
        hasher = xxhash.xxh3_64(repr(self.targets).encode())
        for row, file in enumerate(self.files):
            if row % 256 == 255:
                report(f"Reading the {name} images", row, len(pairs), "image")
            pixels = _pixels(file, shape)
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
        pixels = _pixels(self.files[row], self.encoding["shape"]) if self._kept is None else self._kept[row]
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


def _entries(folder: Path, skipped: list[Path]) -> list[Path]:
    still_working()
    try:
        entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror}. Check data.path.") from error
    hidden = {entry for entry in entries if entry.name.startswith(".") or entry.name == "__MACOSX"}
    skipped += sorted(hidden)
    return [entry for entry in entries if entry not in hidden]


def _folders(folder: Path, skipped: list[Path]) -> list[Path]:
    entries = _entries(folder, skipped)
    skipped += [entry for entry in entries if not entry.is_dir()]
    return [entry for entry in entries if entry.is_dir()]


def _images(folder: Path, skipped: list[Path], above: tuple[str, ...] = ()) -> Iterator[Path]:
    real = os.path.realpath(folder)
    entries = [] if real in above else _entries(folder, skipped)  # A link may lead back up.
    if not entries:
        skipped.append(folder)
    for entry in entries:
        if entry.is_dir():
            yield from _images(entry, skipped, (*above, real))
        elif entry.suffix.lower() in SUFFIXES:
            yield entry
        else:
            skipped.append(entry)


def _find(root: Path, skipped: list[Path]) -> dict[str, Labelled]:
    folders = _folders(root, skipped)
    named = [folder for folder in folders if folder.name.lower() in SPLIT_FOLDERS]
    # Among vehicles, "train" is a class: it then holds images, where a split holds folders.
    splits = [folder for folder in named if any(entry.is_dir() for entry in _entries(folder, []))]
    if splits:
        skipped += [folder for folder in folders if folder not in splits]
    groups = [(SPLIT_FOLDERS[split.name.lower()], _folders(split, skipped)) for split in splits]
    found: dict[str, Labelled] = {}
    for name, classes in groups or [("train", folders)]:
        if pairs := [(file, folder.name) for folder in classes for file in _images(folder, skipped)]:
            found[name] = found.get(name, []) + pairs
    if not found:
        raise InputError(
            f"data.path={root} has no images in class folders. Lay them out as {root / 'cat' / '1.png'}, "
            f"with one of the endings {' '.join(sorted(SUFFIXES))}."
        )
    return found


def _split(pairs: Labelled, shares: Mapping[str, float], seed: int) -> dict[str, Labelled]:
    """Each class gives its share to each split, and keeps at least one image for training."""
    classes: dict[str, Labelled] = {}
    for pair in pairs:
        classes.setdefault(pair[1], []).append(pair)
    owner: dict[Path, str] = {}
    seen, given = 0, dict.fromkeys(shares, 0)
    for number, members in enumerate(classes.values()):
        spare = [members[index][0] for index in permutation(len(members), seed, number)][1:]
        seen += len(members)
        for name, share in shares.items():
            # Rounding the running total keeps many small classes from all rounding the same way.
            count = min(round(share * seen) - given[name], int(share * len(members)) + 1, len(spare))
            owner |= dict.fromkeys(spare[:count], name)
            spare, given[name] = spare[count:], given[name] + count
    return {name: [pair for pair in pairs if owner.get(pair[0], "train") == name] for name in ("train", *shares)}


def _choose(
    pairs: Labelled, headers: Sequence[tuple[int, int, bool]], size: int | Sequence[int] | None, channels: int | None
) -> dict[str, Any]:
    classes = sorted({label for _, label in pairs})
    if len(classes) < 2:
        raise InputError(f"data.path has only the class {classes[0]}. Name the folder that holds one folder per class.")
    heights, widths, greys = zip(*headers, strict=True)
    if size is None:
        usual = median_low(heights), median_low(widths)
        size = [max(1, round(side * min(1, LONGEST_DEFAULT_SIDE / max(usual)))) for side in usual]
    sides = [size, size] if isinstance(size, int) else list(size)
    return {"classes": classes, "shape": [channels or (1 if all(greys) else 3), *sides]}


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    still_working()
    too_large = f"{file} has more than the limit of {MOST_PIXELS:,} pixels. Scale it down, or move it away."
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # Our own limit is lower.
            with Image.open(file, formats=FORMATS) as image:
                if image.width * image.height > MOST_PIXELS:
                    raise InputError(too_large)
                yield image
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(too_large) from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"{file} cannot be read as an image: {error}.\nReplace it, or move it away.") from error


def _header(file: Path) -> tuple[int, int, bool]:
    """The upright height and width, and whether the image is grey."""
    with _opened(file) as image:
        # PNG's own getexif decodes the whole image, and Pillow turns a TIFF by itself.
        turned = image.format != "TIFF" and Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        height, width = image.size if turned else image.size[::-1]
        return height, width, image.mode.partition(";")[0] in GREY_MODES


def _pixels(file: Path, shape: Sequence[int]) -> NDArray[np.uint16]:
    """(channels, height, width) in 16 bits, so that deep images lose nothing."""
    channels, height, width = shape
    with _opened(file) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):  # Pillow's convert would clip these at 255.
            top = 1 if image.mode == "F" else 65535
            values = np.asarray(image, np.float32)
            if not (values.min() >= 0 and values.max() <= top):
                raise InputError(f"{file} has values outside 0 to {top}. Save it with 8 or 16 bits per channel.")
            bands, gain = [Image.fromarray(values)] * channels, 65535 // top
        else:
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            bands, gain = list(image.convert("L" if channels == 1 else "RGB").split()), 257
        planes = [np.asarray(band.resize((width, height), Image.Resampling.BILINEAR), np.float32) for band in bands]
    return (np.stack(planes) * gain).round().clip(0, 65535).astype(np.uint16)
