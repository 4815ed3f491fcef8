"""data=datasets gives the rows that the same data gives as files."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch

from runner.errors import InputError
from runner.plugins.data.huggingface import datasets
from runner.plugins.data.image_folder import image_folder
from tests.plugins.data.test_image_folder import fill
from tests.support.runs import ddp

OWN = dict.fromkeys(("name", "revision", "reader", "train_split", "val_split", "test_split"))


@pytest.fixture
def library(monkeypatch, tmp_path):
    import datasets as library

    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(library.config, "HF_HUB_OFFLINE", True)
    return library


def test_a_table_trains_as_its_files_do(library, train, command, tmp_path):
    def split(first, rows, is_hidden=False):
        numbers = range(first, first + rows)
        columns = {"x": [n / 7 for n in numbers], "kind": [-1 if is_hidden else n % 2 for n in numbers]}
        return library.Dataset.from_dict(columns).cast_column("kind", library.ClassLabel(names=["even", "odd"]))

    splits = library.DatasetDict(train=split(0, 40), validation=split(40, 10), test=split(50, 10, is_hidden=True))
    splits.save_to_disk(tmp_path / "saved")
    for name, rows in splits.items():
        rows.to_parquet(tmp_path / f"{name}.parquet")
    run = train("data=datasets", "data.path=saved", "data.test_size=5", "trainer.max_steps=2", *ddp(2))
    files = ["data=table", "data.path=train.parquet", "data.val_path=validation.parquet", "data.target=kind"]
    assert run.fingerprint == train(*files, "data.test_size=5", "trainer.max_steps=2").fingerprint
    assert "splits that are not read: 'test'" in run.stdout

    command("evaluate", run.folder, "data.path=saved", "--predictions", "rows.csv")
    predicted = pd.read_csv(tmp_path / "rows.csv")
    assert len(predicted) == 10 and set(predicted.prediction) <= {"even", "odd"}


def test_images_are_those_of_their_folder(library, tmp_path):
    path = fill(tmp_path / "pets", cat=10, dog=10)
    files = sorted(Path(path).glob("*/*"))
    columns = {"picture": [{"bytes": file.read_bytes()} for file in files], "pet": [f.parent.name for f in files]}
    features = library.Features(picture=library.Image(), pet=library.ClassLabel(names=["dog", "cat"]))
    library.Dataset.from_dict(columns, features).save_to_disk(tmp_path / "saved")
    ours, expected = datasets(str(tmp_path / "saved"), **OWN, size=6), image_folder(path, size=6)
    assert ours.class_names == ["cat", "dog"]
    assert {name: one.content_hash() for name, one in ours.items()} == {
        name: one.content_hash() for name, one in expected.items()
    }
    assert torch.equal(ours["test"][0][0], expected["test"][0][0])


def test_chats_and_text_are_known_by_their_columns(library, tmp_path):
    (tmp_path / "chats").mkdir()
    turns = [[{"role": "user", "content": f"q{n}"}, {"role": "assistant", "content": f"a{n}"}] for n in range(9)]
    (tmp_path / "chats" / "train.jsonl").write_text("".join(json.dumps({"messages": one}) + "\n" for one in turns))
    chats = datasets(str(tmp_path / "chats"), **OWN, val_size=0, test_size=0)["train"]  # Through load_dataset.
    assert len(chats) == 9 and chats.decode(chats[3][1][chats[3][1] >= 0].tolist()) == " a3\x03"

    library.Dataset.from_dict({"text": ["ab", "cd\n"]}).save_to_disk(tmp_path / "text")
    text = datasets(str(tmp_path / "text"), **OWN, val_size=0, test_size=0, context=6)["train"]
    assert text.decode(text[0][1].tolist()) == "ab\ncd\n"
    for settings, message in (({"val_split": "dev"}, "not a split"), ({"size": 3}, "data.size is not an argument")):
        with pytest.raises(InputError, match=message):
            datasets(str(tmp_path / "text"), **OWN | settings)
