"""`data=image_folder`: the settings in, the engine's data sets out."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np

from runner.engine import Splits
from runner.errors import InputError

from ..file_names import first_few
from ..folds import chosen_fold
from .decoding import Header, read_header
from .listing import Labelled, draw_splits, find_images
from .rows import Images

LONGEST_DEFAULT_SIDE = 64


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
    folds: int | None = None,
    fold: int | None = None,
) -> Splits:
    """The encoding holds "classes", "shape" as (channels, height, width), and each channel's "mean" and "deviation"."""
    if path is None:
        raise InputError("data=image_folder needs data.path. Set it to a folder that holds one folder per class.")
    root = Path(path).expanduser()
    if not root.is_dir():
        raise InputError(f"data.path={path} is no folder. Name one that holds a folder of images for each class.")
    splits, skipped = find_images(root)
    chosen = None if new_rows else chosen_fold(folds, fold, split_seed)
    if new_rows:
        splits = {"test": [image for images in splits.values() for image in images]}
    elif "train" not in splits:
        raise InputError(f"data.path={path} has {' and '.join(splits)} images, and no train folder. Add one.")
    elif chosen and "val" in splits:
        raise InputError(
            f"data.path={path} has a val folder, and data.folds would replace it. Move its images to train."
        )
    else:
        shares = {name: share for name, share in (("test", test_size), ("val", val_size)) if name not in splits}
        splits |= draw_splits(splits["train"], shares, split_seed)
        if chosen:  # After the draw, so that the test images are those of a run without folds.
            rest = sorted(splits["train"] + splits["val"])
            places = chosen.split(np.array([image.label for image in rest]))
            splits |= {name: [rest[place] for place in some] for name, some in places.items()}

    headers = {name: [read_header(image.file) for image in images] for name, images in splits.items()}
    labelled = splits["train"] + splits["val"] if chosen else splits.get("train", [])  # A fold may take a whole class.
    fitted = dict(encoding or {"classes": _classes(labelled), "shape": _shape(headers["train"], size, channels)})
    _refuse_new_classes(splits, fitted["classes"])
    datasets = {name: Images(name, images, fitted) for name, images in splits.items() if images}
    if new_rows:
        datasets["train"] = datasets["test"]  # The model's sizes are read from it.
    else:
        datasets["train"].shift, datasets["train"].flip = shift, flip
    if encoding is None:
        fitted |= datasets["train"].moments()  # In place, so that every split sees them.

    notes = [_describe(fitted, [header for found in headers.values() for header in found])]
    if chosen:
        notes.append(str(chosen))
    if skipped:
        names = first_few([str(file.relative_to(root)) for file in skipped])
        notes.append(f"not read, being hidden, empty, no image or in no class folder: {names}")
    return Splits(datasets, task="classification", notes=notes, class_names=fitted["classes"], encoding=fitted)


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
