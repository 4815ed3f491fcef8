import struct
import zlib
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from runner.errors import InputError
from runner.plugins.data.image_folder import image_folder
from tests.support.layouts import parameter_server
from tests.support.runs import ddp, shared_data
from tests.support.user_code.plugin_parts import choices

PARTS = "tests.support.user_code.generative"


def fill(root, **counts):
    random = np.random.RandomState(list(repr(counts).encode()))
    for label, count in counts.items():
        (root / label).mkdir(parents=True)
        for number in range(count):
            Image.fromarray(random.randint(0, 256, (8, 12), np.uint8)).save(root / label / f"{number}.png")
    return str(root)


def brightness(splits, name):
    """The training image of that name, from 0 to 1."""
    row = [file.name for file in splits["train"].files].index(name)
    return (splits["train"][row][0][0].numpy() * splits.encoding["deviation"][0] + splits.encoding["mean"][0]) / 65535


@pytest.mark.slow
def test_omniglot_has_one_fingerprint_on_every_strategy(train):
    data = ["data=image_folder", f"data.path={shared_data('images/omniglot-greek')}", "trainer.max_steps=8"]
    layouts = [[], ddp(3), parameter_server(2)]
    runs = [train(*data, *layout) for layout in layouts]
    assert len({run.fingerprint for run in runs}) == 1
    assert runs[0].metrics["test/samples"] == 48
    assert train(*data, "data.shift=0.05").fingerprint != runs[0].fingerprint


def test_splits_are_stratified_disjoint_and_seeded(tmp_path):
    path = fill(tmp_path, car=40, train=10, rare=1)
    first, again, other = (image_folder(path, test_size=0.2, split_seed=seed) for seed in (0, 0, 1))
    assert Counter(file.parent.name for file in first["test"].files) == {"car": 8, "train": 2}
    assert sorted(file for split in first.values() for file in split.files) == sorted(tmp_path.glob("*/*"))
    assert first["test"].files == again["test"].files != other["test"].files


def test_split_folders_are_kept_and_a_new_class_is_refused(tmp_path):
    fill(tmp_path / "train", a=10, b=10)
    fill(tmp_path / "test", b=3)
    splits = image_folder(str(tmp_path))
    assert (splits["test"].targets, len(splits["val"]), len(splits["train"])) == ([1, 1, 1], 2, 18)
    new = image_folder(str(tmp_path / "test"), encoding=splits.encoding, new_rows=True)
    assert torch.equal(new["test"][0][0], splits["test"][0][0])
    fill(tmp_path / "test", c=1)
    with pytest.raises(InputError, match="class c, which no training image has"):
        image_folder(str(tmp_path))


def test_every_mode_keeps_its_brightness_and_rotation_is_undone(tmp_path):
    path = fill(tmp_path, a=9, b=9)
    images = {
        "bit.png": (Image.new("1", (5, 5), 1), 1),
        "palette.gif": (Image.new("L", (30, 9), 51).convert("P"), 0.2),
        "clear.png": (Image.new("RGBA", (5, 5), (0, 0, 0, 0)), 1),
        "deep.png": (Image.fromarray(np.full((5, 5), 1000, np.uint16)), 1000 / 65535),
        "ink.tif": (Image.new("CMYK", (5, 5), (0, 0, 0, 255)), 0),
    }
    for name, (image, _) in images.items():
        image.save(tmp_path / "a" / name)
    upright, exif = Image.open(tmp_path / "a" / "0.png"), Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a" / "turned.png", exif=exif)
    splits = image_folder(path, val_size=0, test_size=0)
    assert splits.encoding["shape"] == [3, 8, 12]
    for name, (_, expected) in images.items():
        # Standardization and undoing it rounds in float32.
        np.testing.assert_allclose(brightness(splits, name), expected, atol=1e-6)
    np.testing.assert_allclose(brightness(splits, "turned.png"), np.asarray(upright) / 255, atol=1e-6)


def test_only_training_rows_are_augmented(tmp_path):
    splits = image_folder(fill(tmp_path, a=10, b=10), shift=0.3, flip=True)

    def variants(split, seeds):
        return len({(torch.manual_seed(seed), splits[split][0][0])[1].numpy().tobytes() for seed in seeds})

    assert variants("train", range(9)) > 1
    assert variants("train", [3, 3]) == variants("val", range(9)) == variants("test", range(9)) == 1


def test_files_that_are_not_read_are_named(tmp_path):
    path = fill(tmp_path, a=3, b=3, empty=0)
    for name in ("a/._0.png", "b/notes.txt", "loose.png"):
        (tmp_path / name).write_text("x")
    splits = image_folder(path)
    assert splits.class_names == ["a", "b"]
    assert all(name in splits.notes[1] for name in ("a/._0.png", "b/notes.txt", "loose.png", "'empty'"))


@pytest.mark.parametrize("fault", ["cut", "text", "huge"])
def test_a_bad_image_is_refused_by_name(tmp_path, fault):
    path, file = fill(tmp_path, a=3, b=3), tmp_path / "b" / "1.png"
    if fault == "huge":
        Image.new("1", (8001, 8000)).save(file)
    else:
        file.write_bytes(file.read_bytes()[:90] if fault == "cut" else b"<html>")
    with pytest.raises(InputError, match=r"b/1\.png " + ("has more than" if fault == "huge" else "cannot be read")):
        image_folder(path)


@pytest.mark.parametrize(("ink", "ground"), [((255, 255), 0), ((0, 0), 1), ((0, 255), 128 / 255)])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_shape_stands_out_from_its_transparent_ground(tmp_path, mode, ink, ground):
    path, pixels = fill(tmp_path, a=2, b=2), np.zeros((8, 12, 2), np.uint8)
    pixels[2, :, 0], pixels[3, :, 0], pixels[2:4, :, 1] = *ink, 255
    image = Image.fromarray(pixels).convert("RGBA")
    (image.quantize(4) if mode == "P" else image.convert(mode)).save(tmp_path / "a" / "shape.png")
    expected = np.where(pixels[..., 1], pixels[..., 0] / 255, ground)
    # Standardization and undoing it rounds in float32.
    np.testing.assert_allclose(
        brightness(image_folder(path, val_size=0, test_size=0), "shape.png"), expected, atol=1e-6
    )


def deep_png(values):
    """Pillow cannot write 16-bit colour."""
    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, {3: 2, 4: 6}[values.shape[2]], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    parts = (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part)) for part in parts
    )


@pytest.mark.parametrize("bands", [3, 4])
def test_colour_keeps_16_bits(tmp_path, bands):
    path, values = fill(tmp_path, a=2, b=2), np.random.RandomState(0).randint(0, 1000, (8, 12, bands))
    values[..., 3:] = 65535
    (tmp_path / "a" / "deep.png").write_bytes(deep_png(values))
    found = brightness(image_folder(path, val_size=0, test_size=0), "deep.png")
    assert (found * 65535).round().tolist() == values[..., 0].tolist()


@pytest.mark.parametrize(
    ("kind", "low", "high"), [("f4", 0, 255), ("f4", 0, 1e-6), ("i4", -1000, 3000), ("i4", 0, 2**24)]
)
def test_measurements_of_any_range_share_one_scale(tmp_path, kind, low, high):
    values = np.linspace(low, high, 4 * 96).astype(kind).reshape(4, 8, 12)
    for number, one in enumerate(values):
        (folder := tmp_path / "ab"[number % 2] / "scans" / "day 1").mkdir(parents=True, exist_ok=True)
        Image.fromarray(one).save(folder / f"{number}.tif")
    found = brightness(image_folder(str(tmp_path), val_size=0, test_size=0), "2.tif")
    np.testing.assert_allclose(found, (values[2] - low) / (high - low), atol=1 / 65535)  # Pixels are kept in 16 bits.


def test_nothing_is_augmented_unless_asked():
    assert (choices("data")["image_folder"]["shift"], choices("data")["image_folder"]["flip"]) == (0, False)


def labels_of(splits):
    return {
        (name, file.parent.name, file.name): splits.class_names[target]
        for name, split in splits.items()
        for file, target in zip(split.files, split.targets, strict=True)
    }


PETS = ["cat", "dog", "dog", "cat"]
ROWS = "".join(f"{number},{pet}\n" for number, pet in enumerate(PETS))
FILE_ROWS = ROWS.replace(",", ".png,")


@pytest.mark.parametrize(
    "tables",
    [
        {"trainLabels.csv": f"id,breed\n{ROWS}", "sample_submission.csv": "id,breed\n0,cat\n1,cat\n"},
        {"train.csv": f"image,label\n{FILE_ROWS}", "test.csv": "image\n0.png\n1.png\n"},
        {"labels.csv": FILE_ROWS},
        {"train/metadata.csv": f"file_name,label\n{FILE_ROWS}"},
        {"a.tsv": "size\tclass\tpath\n" + "".join(f"{3 - n}\t{pet}\ttrain/{n}.png\n" for n, pet in enumerate(PETS))},
    ],
)
def test_flat_folders_take_their_classes_from_a_table(tmp_path, tables):
    path = fill(tmp_path, train=4, test=2)
    with pytest.raises(InputError, match="no table that names them"):
        image_folder(path)
    for name, text in tables.items():
        (tmp_path / name).write_text(text)
    splits = image_folder(path, val_size=0, test_size=0)
    assert labels_of(splits) == {("train", "train", f"{number}.png"): pet for number, pet in enumerate(PETS)}
    assert "2 images not read, having no label" in splits.notes[-1]


def test_a_table_may_give_the_splits_and_a_list_of_classes_is_no_such_table(tmp_path):
    path = fill(tmp_path / "flat", images=3)
    (tmp_path / "pets.csv").write_text("id,pet,age,split\n0,cat,1,train\n1,dog,1,train\n2,cat,2,test\n")
    splits = image_folder(path, labels=str(tmp_path / "pets.csv"), target="pet", val_size=0)
    assert labels_of(splits)["test", "images", "2.png"] == "cat" and len(splits["train"]) == 2
    path = fill(tmp_path / "sorted", a=20, b=1)
    (tmp_path / "sorted" / "classes.csv").write_text("id,name\n1,first\n2,second\n")
    assert image_folder(path).class_names == ["a", "b"]


@pytest.mark.parametrize(
    "text,message",
    [
        ("file,pet,age\n0.png,cat,1\n1.png,dog,2\n", "Set data.target"),
        ("file,pet\n0.png,cat\n7.png,dog\n", "Row 2 names '7.png', which fits 0 images"),
        ("file,pet\n0.png,cat\n0.png,dog\n", "one split and one label"),
        ("file,pet\n0.png,0.5\n1.png,1.5\n", "not one class"),
        ("id,label\n0,1\n1,0\n", None),
    ],
)
def test_a_doubtful_table_of_labels_is_refused(tmp_path, text, message):
    (tmp_path / "labels.csv").write_text(text)
    path = fill(tmp_path, images=2)
    if message is None:  # Its labels could be names of images too.
        assert image_folder(path, val_size=0, test_size=0)["train"].targets == [1, 0]
    else:
        with pytest.raises(InputError, match=message):
            image_folder(path)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_transform_reaches_the_training_images_alone(tmp_path, as_tensor):
    path, mirror = fill(tmp_path, a=10, b=10), {"_target_": f"{PARTS}.mirror", "as_tensor": as_tensor}
    plain, mirrored = image_folder(path), image_folder(path, transform=[mirror])
    assert torch.equal(mirrored["train"][0][0], plain["train"][0][0].flip(2))
    assert torch.equal(mirrored["val"][0][0], plain["val"][0][0])
    with pytest.raises(InputError, match="training images alone"):
        image_folder(path, transform={"_target_": f"{PARTS}.Normalize"})


def test_transforms_have_equal_bits_on_any_layout_and_unlabelled_files_are_named(train, command, tmp_path):
    data = ["data=image_folder", f"data.path={fill(tmp_path / 'pets', cat=20, dog=20)}", "trainer.max_steps=3"]
    jitter = f"data.transform=[{{_target_:{PARTS}.Jitter}}]"
    one, two, plain = train(*data, jitter), train(*data, jitter, *ddp(2), "trainer.loader_workers=1"), train(*data)
    assert one.fingerprint == two.fingerprint != plain.fingerprint and two.summary["exact"]

    def predicted(path):
        result = command("evaluate", one.folder, f"data.path={path}", "--predictions", "rows.csv")
        return pd.read_csv(tmp_path / "rows.csv", index_col="file"), result.stdout

    (labelled, scores), (flat, no_scores) = predicted("pets"), predicted("pets/dog")
    assert "test/accuracy" in scores and "test/accuracy" not in no_scores
    assert list(flat.index) == sorted(f"{number}.png" for number in range(20)) and flat.target.isna().all()
    assert labelled.target["dog/3.png"] == "dog"
    # The two have other batches, which may round differently.
    np.testing.assert_allclose(flat.probability_dog, labelled.probability_dog["dog/" + flat.index], atol=1e-5)
