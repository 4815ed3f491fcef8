"""`data=image_folder`: the settings in, the engine's data sets out."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np

from runner.engine import Splits
from runner.errors import InputError

from ..copies import deal_together, keys_of, leaked_rows, originals
from ..file_names import first_few
from ..folds import Fold, chosen_fold
from ..releases import EARLIER
from .decoding import Header, read_header, value_range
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
    allow_leakage: bool = False,
    read_as_release: str | None = None,
) -> Splits:
    """The encoding holds "classes", "shape" as (channels, height, width), and each channel's "mean" and "deviation"."""
    if path is None:
        raise InputError("data=image_folder needs data.path. Set it to a folder that holds one folder per class.")
    root = Path(path).expanduser()
    if not root.is_dir():
        raise InputError(f"data.path={path} is no folder. Name one that holds a folder of images for each class.")
    splits, skipped = find_images(root)
    chosen = None if new_rows else chosen_fold(folds, fold, split_seed)
    as_released = read_as_release in EARLIER
    headers = {image: read_header(image.file) for images in splits.values() for image in images}
    notes = [str(chosen)] if chosen else []
    if new_rows:
        splits = {"test": list(headers)}
    elif "train" not in splits:
        raise InputError(f"data.path={path} has {' and '.join(splits)} images, and no train folder. Add one.")
    elif chosen and "val" in splits:
        raise InputError(
            f"data.path={path} has a val folder, and data.folds would replace it. Move its images to train."
        )
    else:
        shares = {name: share for name, share in (("test", test_size), ("val", val_size)) if name not in splits}
        splits |= _dealt(splits, None if allow_leakage or as_released else headers, shares, split_seed, chosen, notes)

    labelled = splits["train"] + splits["val"] if chosen else splits.get("train", [])  # A fold may take a whole class.
    fitted = dict(encoding or {"classes": _classes(labelled)})
    if encoding is None:
        fitted["shape"] = _shape([headers[image] for image in splits["train"]], size, channels)
        if not as_released and (limits := value_range(headers.values())):
            fitted["range"] = limits
            notes.append(f"values from {limits[0]:g} to {limits[1]:g} are read as black to white")
    _refuse_new_classes(splits, fitted["classes"])
    datasets = {name: Images(name, images, fitted, as_released) for name, images in splits.items() if images}
    if new_rows:
        datasets["train"] = datasets["test"]  # The model's sizes are read from it.
    else:
        datasets["train"].shift, datasets["train"].flip = shift, flip
    if encoding is None:
        fitted |= datasets["train"].moments()  # In place, so that every split sees them.

    notes.insert(0, _describe(fitted, list(headers.values())))
    if skipped:
        names = first_few([str(file.relative_to(root)) for file in skipped])
        notes.append(f"not read, being hidden, empty, no image or in no class folder: {names}")
    return Splits(datasets, task="classification", notes=notes, class_names=fitted["classes"], encoding=fitted)


def _dealt(
    given: Mapping[str, list[Labelled]],
    headers: Mapping[Labelled, Header] | None,
    shares: Mapping[str, float],
    seed: int,
    fold: Fold | None,
    notes: list[str],
) -> dict[str, list[Labelled]]:
    """The splits that are drawn from the train folder. With `headers`, an image's copies stay in its split."""
    images = given["train"]
    firsts, leaked = np.arange(len(images)), np.zeros(len(images), bool)
    if headers:
        keys = {
            name: keys_of(f"{headers[one].key} {one.label!r}".encode() for one in some) for name, some in given.items()
        }
        firsts = originals(trained := keys.pop("train"))
        for name, held in keys.items():
            leaked |= leaked_rows(trained, held, name, notes)

    def deal(rows: np.ndarray, shares: Mapping[str, float]) -> dict[str, np.ndarray]:
        labels = np.array([images[row].label for row in rows])
        drawn = draw_splits(labels.tolist(), shares, seed)
        if fold:  # After the draw, so that the test images are those of a run without folds.
            rest = np.array(sorted([*drawn["train"], *drawn["val"]], key=lambda place: images[rows[place]]))
            drawn |= {name: rest[some] for name, some in fold.split(labels[rest]).items()}
        return drawn

    dealt = deal_together(firsts, shares, deal, notes)
    return {name: [images[row] for row in rows[~leaked[rows]]] for name, rows in dealt.items()}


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
