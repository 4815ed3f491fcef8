import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from runner.config.build import build
from runner.engine import Data
from runner.errors import InputError
from runner.plugins.data import digits, mnist
from runner.plugins.data.idx import FILES
from tests.support.runs import shared_data
from tests.support.user_code.plugin_parts import choices

DATA = choices("data")
FASHION = Path("/usr/share/datasets/fashion-mnist")
# Rows per split, and the first test labels as published.
KNOWN = {
    "digits": ([1257, 180, 360], []),
    "mnist": ([55000, 5000, 10000], [7, 2, 1, 0, 4]),
    "fashion_mnist": ([55000, 5000, 10000], [9, 2, 1, 1, 6]),
}


def local_copy(name):
    if name == "fashion_mnist" and not FASHION.exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    return str(FASHION if name == "fashion_mnist" else shared_data(name))


@pytest.mark.parametrize("name", KNOWN)
def test_every_image_set_has_its_rows_and_classes(name):
    data = Data(build("data", DATA[name] | ({"root": local_copy(name)} if "root" in DATA[name] else {})))
    sizes, labels = KNOWN[name]
    assert [split.rows for split in data.splits.values()] == sizes
    assert (data.task, data.num_classes, len(data.input_shape)) == ("classification", 10, 3)
    assert len({split.hash for split in data.splits.values()}) == 3
    test = data.splits["test"]
    inputs, targets = test.fetch(np.arange(test.rows), 0)
    assert (inputs.dtype, targets.dtype) == (torch.float32, torch.int64)
    assert targets[: len(labels)].tolist() == labels and targets.unique().tolist() == list(range(10))
    assert test.dataset[-1][0].equal(inputs[-1])


def test_digits_splits_hold_each_of_scikit_learns_rows_once():
    ours = [(*(x.flatten() * 6 + 5).round().tolist(), int(y)) for split in digits().values() for x, y in split]
    assert sorted(ours) == sorted(map(tuple, np.column_stack(load_digits(return_X_y=True)).tolist()))


def idx(array):
    array = np.asarray(array, dtype=np.uint8)
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


IMAGES = np.arange(24).reshape(4, 2, 3) * 11


def write_files(folder, name=str, pack=bytes):
    for file, content in zip(FILES, (IMAGES, [0, 1, 2, 9], IMAGES[:2], [3, 4]), strict=True):
        path = folder / name(file)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pack(idx(content)))


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        (str, bytes),
        ("{}.gz".format, gzip.compress),
        ("{}.gz".format, bytes),
        ("MNIST/raw/{}".format, bytes),
        (lambda file: file.replace("-idx", ".idx"), bytes),
    ],
)
def test_idx_files_are_read_however_they_were_unpacked(tmp_path, name, pack):
    write_files(tmp_path, name, pack)
    splits = mnist(str(tmp_path), 1)
    assert [[int(y) for _, y in split] for split in splits.values()] == [[0, 1, 2], [9], [3, 4]]
    torch.testing.assert_close(splits["val"][0][0], torch.tensor(IMAGES[3:] / 255).float())


DAMAGE = {
    "empty": (0, b""),
    "cut": (0, idx(IMAGES)[:-1]),
    "cut gzip": (0, gzip.compress(idx(IMAGES))[:-12]),
    "web page": (0, b"<html>Not found, sorry</html>"),
    "labels for images": (0, idx(range(20))),
    "few labels": (1, idx([0, 1])),
    "eleventh class": (3, idx([0, 10])),
    "other size": (2, idx(np.zeros((2, 3, 3)))),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named(tmp_path, damage):
    write_files(tmp_path)
    number, content = DAMAGE[damage]
    (tmp_path / FILES[number]).write_bytes(content)
    with pytest.raises(InputError, match=FILES[number]):
        mnist(str(tmp_path), 1)


def test_a_wrong_setting_is_named(tmp_path):
    with pytest.raises(InputError, match=r"data\.root"):
        mnist(str(tmp_path), 1)
    write_files(tmp_path)
    with pytest.raises(InputError, match=r"data\.val_rows=4"):
        mnist(str(tmp_path), 4)
