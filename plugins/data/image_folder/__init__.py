"""`data=image_folder`: the settings in, the engine's data sets out."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np

from runner.contracts import Config
from runner.engine import Splits
from runner.errors import InputError
from runner.text import counted

from ..duplicates import draw_without_leakage, hash_rows
from ..file_names import quoted
from ..folds import Fold, chosen_fold
from ..migration import LEGACY_RELEASES
from .decoding import Header, read_header, value_range
from .labels import labelled_by_tables
from .listing import SUFFIXES, Labelled, all_images, draw_splits, find_images
from .preprocessing import ModelPreprocessing, Standardization
from .rows import Images
from .transforms import Transform

MAX_DEFAULT_SIDE = 64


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
    labels: str | Sequence[str] | bool | None = None,
    target: str | None = None,
    transform: Config | Sequence[Config] | None = None,
    image_processor: Any = None,
    listed: Mapping[str, list[Labelled]] | None = None,
) -> Splits:
    """The encoding holds "classes", "shape" as (channels, height, width), and each channel's "mean" and "deviation".

    A pretrained model's `image_processor` takes the place of those two. Images that are `listed` need no folder.
    """
    if path is None:
        raise InputError("data=image_folder needs data.path. Set it to a folder that holds one folder per class.")
    root, is_legacy = Path(path).expanduser(), read_as_release in LEGACY_RELEASES
    chosen = None if new_rows else chosen_fold(folds, fold, split_seed)
    notes = [str(chosen)] if chosen else []
    tables = [labels] if isinstance(labels, str) else labels if isinstance(labels, Sequence) else None
    if labels is False or (labels is None and is_legacy and not new_rows):
        tables = []
    if listed is not None:
        splits = dict(listed)
    elif new_rows and encoding:
        root, splits = _new_images(root, tables, target, encoding["classes"], notes)
    else:
        splits = _found_images(root, tables, target, is_legacy, notes)
    headers = {image: read_header(image.file) for images in splits.values() for image in images}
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
        if sum(shares.values()) >= 1:
            raise InputError("data.val_size and data.test_size are shares, and leave no training images. Lower them.")
        splits |= _drawn_splits(
            splits, None if allow_leakage or is_legacy else headers, shares, split_seed, chosen, notes
        )

    labelled = splits["train"] + splits["val"] if chosen else splits.get("train", [])  # A fold may take a whole class.
    fitted = dict(encoding or {"classes": _classes(labelled)})
    if image_processor:
        image_processor.resize(size)
        fitted["shape"] = image_processor.shape
        if channels not in (None, fitted["shape"][0]):
            raise InputError(f"data.channels={channels}, and the model reads {fitted['shape'][0]}. Leave it unset.")
    if encoding is None:
        fitted.setdefault("shape", _shape([headers[image] for image in splits["train"]], size, channels))
        if not is_legacy and (limits := value_range(headers.values())):
            fitted["range"] = limits
            notes.append(f"values from {limits[0]:g} to {limits[1]:g} are read as black to white")
    if not new_rows:
        _refuse_new_classes(splits, fitted["classes"])
    steps = Transform(transform) if transform and not new_rows else None
    made = ModelPreprocessing(fitted, image_processor) if image_processor else Standardization(fitted, is_legacy)
    datasets = {name: Images(name, root, images, fitted, made) for name, images in splits.items() if images}
    if new_rows:
        datasets["train"] = datasets["test"]  # The model's input sizes are read from it.
    else:
        datasets["train"].shift, datasets["train"].flip, datasets["train"].transform = shift, flip, steps
    if encoding is None and not image_processor:
        fitted |= datasets["train"].moments()  # In place, so that every split sees them.

    notes.insert(0, _describe(fitted, list(headers.values())) + " by the model's preprocessing" * bool(image_processor))
    return Splits(datasets, task="classification", notes=notes, class_names=fitted["classes"], encoding=fitted)


def _found_images(
    root: Path, tables: Sequence[str] | None, target: str | None, is_legacy: bool, notes: list[str]
) -> dict[str, list[Labelled]]:
    if not root.is_dir():
        raise InputError(f"data.path={root} is not a folder. Name one that holds a folder of images for each class.")
    images = [] if tables == [] else all_images(root)
    if splits := labelled_by_tables(root, images, tables, target, False, notes):
        skipped = sorted(set(images) - {image.file for some in splits.values() for image in some})
        cause = f"{counted(len(skipped), 'image')} not read, having no label"
    elif target is not None:
        raise InputError(f"data.target={target} needs a table that names the images. Set data.labels to one.")
    else:
        splits, skipped = find_images(root, is_legacy)
        cause = "not read, being hidden, empty, not an image or outside the class folders"
    if skipped:
        notes.append(f"{cause}: {quoted([str(file.relative_to(root)) for file in skipped])}")
    return splits


def _new_images(
    path: Path, tables: Sequence[str] | None, target: str | None, classes: Sequence[str], notes: list[str]
) -> tuple[Path, dict[str, list[Labelled]]]:
    """The images to predict under `path`, and the folder that their names are relative to. Labels are optional."""
    root = path.parent if path.is_file() else path
    if not (files := [path] if path.is_file() else all_images(root)):
        raise InputError(f"data.path={path} has no images. They end in {' '.join(sorted(SUFFIXES))}.")
    # The run's own tables would give the training images' labels to any new ones of the same names.
    listed = None if tables == [] or path.is_file() else labelled_by_tables(root, files, None, target, True, [])
    labels, known = dict(image for some in (listed or {}).values() for image in some), set(classes)
    for file in () if listed else files:
        folders = file.relative_to(root).parts[:-1]
        labels[file] = next((name for name in folders if name in known), "")
    images = [Labelled(file, labels.get(file, "")) for file in files]
    if 0 < (unscored := sum(image.label not in known for image in images)) < len(images):
        notes.append(f"{path.name}: {counted(unscored, 'image')} of no trained class, predicted but not scored")
    return root, {"test": images}


def _drawn_splits(
    given: Mapping[str, list[Labelled]],
    headers: Mapping[Labelled, Header] | None,
    shares: Mapping[str, float],
    seed: int,
    fold: Fold | None,
    notes: list[str],
) -> dict[str, list[Labelled]]:
    """The splits that are drawn from the train folder. With `headers`, an image's copies stay in its split."""
    images = given["train"]
    keys: dict[str, np.ndarray] = {"train": np.arange(len(images))}
    if headers:
        keys = {
            name: hash_rows(f"{headers[one].key} {one.label!r}".encode() for one in some)
            for name, some in given.items()
        }

    def draw(rows: np.ndarray, shares: Mapping[str, float]) -> dict[str, np.ndarray]:
        labels = np.array([images[row].label for row in rows])
        drawn = draw_splits(labels.tolist(), shares, seed)
        if fold:  # After the draw, so that the test images are those of a run without folds.
            rest = np.array(sorted([*drawn["train"], *drawn["val"]], key=lambda place: images[rows[place]]))
            drawn |= fold.split(rest, labels)
        return drawn

    drawn = draw_without_leakage(keys.pop("train"), keys, shares, draw, notes)
    return {name: [images[row] for row in rows] for name, rows in drawn.items()}


def _classes(images: Sequence[Labelled]) -> list[str]:
    classes = sorted({image.label for image in images})
    if len(classes) < 2:
        raise InputError(f"data.path has only the class {classes[0]}. Name the folder that holds one folder per class.")
    return classes


def _shape(headers: Sequence[Header], size: int | Sequence[int] | None, channels: int | None) -> list[int]:
    """(channels, height, width). The training images decide what the settings leave open."""
    if size is None:
        usual = median_low(header.height for header in headers), median_low(header.width for header in headers)
        scale = min(1, MAX_DEFAULT_SIDE / max(usual))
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
                    "Give it a trained class, or move it away."
                )


def _describe(encoding: Mapping[str, Any], headers: Sequence[Header]) -> str:
    channels, height, width = encoding["shape"]
    sizes = len({(header.height, header.width) for header in headers})
    return (
        f"{len(encoding['classes'])} classes; images of {counted(sizes, 'size')}, "
        f"read as {height} high and {width} wide in {'grey' if channels == 1 else 'colour'}"
    )
