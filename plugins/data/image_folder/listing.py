"""Finding the images of data=image_folder, and assigning them to splits. No file is opened."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from runner.errors import InputError
from runner.plan import permutation

from ..file_names import SPLIT_FOLDERS, files_below, visible_entries

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm", ".pnm"}
SPLIT_WORD = re.compile(r"(?<![a-z])(train|val|valid|validation|test)(?:ing)?(?![a-z])")

File = Any
"""A Path, or what has its `open` and `read_bytes`."""


class Labelled(NamedTuple):
    file: File
    label: str
    """Empty for none."""


def split_named(name: str) -> str | None:
    """The split that a name such as test_images or trainLabels.csv refers to."""
    words = SPLIT_WORD.findall(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return SPLIT_FOLDERS[words[0]] if words else None


def all_images(root: Path) -> list[Path]:
    """All images at any depth, sorted by path."""
    return list(_images(root, []))


def find_images(root: Path, is_legacy: bool = False) -> tuple[dict[str, list[Labelled]], list[Path]]:
    """Each split's images in the order of their names, and what is not read. Without split folders, all is train."""
    skipped: list[Path] = []
    folders = _folders(root, skipped)
    named = [folder for folder in folders if folder.name.lower() in SPLIT_FOLDERS]
    # Among vehicles, "train" is a class: it then holds images, where a split holds folders.
    splits = [folder for folder in named if any(entry.is_dir() for entry in visible_entries(folder, []))]
    if splits:
        skipped += [folder for folder in folders if folder not in splits]
        groups = [(SPLIT_FOLDERS[split.name.lower()], _folders(split, skipped)) for split in splits]
    else:
        groups = [("train", folders)]
    found: dict[str, list[Labelled]] = {}
    for split, classes in groups:
        for folder in classes:
            for file in _images(folder, skipped):
                found.setdefault(split, []).append(Labelled(file, folder.name))
    labels = {image.label for images in found.values() for image in images}
    if not found or (not is_legacy and all(map(split_named, labels))):
        raise InputError(
            f"data.path={root} has no images in class folders, and no table that names them.\n"
            f"Lay them out as {root / 'cat' / '1.png'}, or set data.labels to a table of file names and labels. "
            f"Images end in {' '.join(sorted(SUFFIXES))}."
        )
    return found, skipped


def draw_splits(labels: Sequence[str], shares: Mapping[str, float], seed: int) -> dict[str, np.ndarray]:
    """Stratified splits, as positions in `labels`. Each class keeps at least one image for training."""
    classes: dict[str, list[int]] = {}
    for place, label in enumerate(labels):
        classes.setdefault(label, []).append(place)
    owners = np.full(len(labels), "train")
    seen, given = 0, dict.fromkeys(shares, 0)
    for number, places in enumerate(classes.values()):
        spare = np.array(places)[permutation(len(places), seed, number)][1:]
        seen += len(places)
        for split, share in shares.items():
            # Rounding the running total keeps many small classes from all rounding the same way.
            count = min(round(share * seen) - given[split], int(share * len(places)) + 1, len(spare))
            owners[spare[:count]] = split
            spare = spare[count:]
            given[split] += count
    return {split: np.flatnonzero(owners == split) for split in ("train", *shares)}


def _folders(folder: Path, skipped: list[Path]) -> list[Path]:
    entries = visible_entries(folder, skipped)
    skipped += [entry for entry in entries if not entry.is_dir()]
    return [entry for entry in entries if entry.is_dir()]


def _images(folder: Path, skipped: list[Path]) -> Iterator[Path]:
    for file in files_below(folder, skipped):
        if file.suffix.lower() in SUFFIXES:
            yield file
        else:
            skipped.append(file)
