"""MNIST and Fashion-MNIST, from their IDX files."""

import math
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from runner.engine import Splits, TensorRows
from runner.errors import InputError, first_line
from runner.files import cache_folder

from .download import download
from .folds import Fold, chosen_fold
from .opening import read

FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
CLASSES = 10

MNIST_MIRRORS = (
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
)
MNIST_SUMS = (
    "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "d53e105ee54ea40749a09fcbcd1e9432",
    "9fb629c4189551a2d022fa330f9573f3",
    "ec29112dd5afa0611ce80d1b7f02629c",
)
FASHION_MIRRORS = (
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
)
FASHION_SUMS = (
    "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "25c81989df183df01b3e8a0aad5dffbe",
    "bef4ecab320f06d8554ea6380940ec79",
    "bb300cfdad3c16e7a12a480ee83cd310",
)


def mnist(root: str | None, val_rows: int, folds: int | None = None, fold: int | None = None) -> Splits:
    """Handwritten digits of 1×28×28 in [0, 1], by Y. LeCun and C. Cortes."""
    return _splits(_folder(root, "mnist", MNIST_MIRRORS, MNIST_SUMS), "MNIST", val_rows, chosen_fold(folds, fold))


def fashion_mnist(root: str | None, val_rows: int, folds: int | None = None, fold: int | None = None) -> Splits:
    """Zalando's pictures of clothing, 1×28×28 in [0, 1]."""
    folder = _folder(root, "fashion_mnist", FASHION_MIRRORS, FASHION_SUMS)
    return _splits(folder, "FashionMNIST", val_rows, chosen_fold(folds, fold))


def _folder(root: str | None, name: str, mirrors: Sequence[str], sums: Sequence[str]) -> Path:
    # A user's own copy is not checked against the checksums: packagers compress the same content to other bytes.
    if root is not None:
        return Path(root).expanduser()
    for file, md5 in zip(FILES, sums, strict=True):
        download(cache_folder(name) / f"{file}.gz", mirrors, md5)
    return cache_folder(name)


def _splits(folder: Path, torchvision_name: str, val_rows: int, fold: Fold | None) -> Splits:
    paths = [_find(folder, torchvision_name, name) for name in FILES]
    images, labels, test_images, test_labels = map(_read, paths, (3, 1, 3, 1))
    for path, pictures, classes in ((paths[1], images, labels), (paths[3], test_images, test_labels)):
        if len(pictures) != len(classes) or (len(classes) and classes.max() >= CLASSES):
            raise InputError(
                f"{path} does not hold one label from 0 to {CLASSES - 1} for each of the {len(pictures)} images.\n"
                "Put the four files of one data set in data.root."
            )
    if images.shape[1:] != test_images.shape[1:]:
        raise InputError(
            f"{paths[2]} holds images of {tuple(test_images.shape[1:])}, and {paths[0]} of {tuple(images.shape[1:])}.\n"
            "Put the four files of one data set in data.root."
        )
    if not fold and val_rows >= len(labels):
        raise InputError(f"data.val_rows={val_rows} leaves none of the {len(labels)} training rows. Set it lower.")
    cut = len(labels) - val_rows
    by_position = {"train": slice(cut), "val": slice(cut, None)}
    rows = fold.split(np.arange(len(labels)), labels.numpy()) if fold else by_position
    parts = {name: (images[some], labels[some]) for name, some in rows.items()} | {"test": (test_images, test_labels)}
    datasets = {name: TensorRows(x.unsqueeze(1), y.long(), CLASSES, _to_unit_range) for name, (x, y) in parts.items()}
    return Splits(datasets, notes=[str(fold)] if fold else [])


def _to_unit_range(pixels: Tensor) -> Tensor:
    return pixels / 255


def _find(folder: Path, torchvision_name: str, name: str) -> Path:
    """Find an IDX file under any of the names that unpacking tools and torchvision give it."""
    for place in (folder, folder / "raw", folder / torchvision_name / "raw"):
        for spelling in (name, name.replace("-idx", ".idx")):
            for path in (place / spelling, place / f"{spelling}.gz", place / spelling / spelling):
                if path.is_file():
                    return path
    raise InputError(
        f"data.root={folder} has no {name} or {name}.gz.\n"
        "Set data.root to the folder that holds the four IDX files, or leave it unset to download them."
    )


def _read(path: Path, dimensions: int) -> Tensor:
    try:
        content = read(str(path))
        magic, *shape = struct.unpack_from(f">{1 + dimensions}I", content)
        start = 4 * (1 + dimensions)
        if magic != 0x800 + dimensions or len(content) != start + math.prod(shape):
            raise ValueError("its header does not fit its content")
    except (InputError, ValueError, struct.error) as error:
        reason = first_line(error).rstrip(".")
        raise InputError(f"{path} is not a whole IDX file: {reason}. Replace it with a fresh copy.") from error
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)[start:].view(shape)
