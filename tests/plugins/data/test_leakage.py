"""No score may reward memorising: copies of a row, and the rows of one identifier, stay in one split."""

import shutil
from itertools import combinations

import numpy as np
import pytest
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier

from runner.errors import InputError
from runner.plugins.data.conversations.dataset import conversations
from runner.plugins.data.folds import Fold
from runner.plugins.data.image_folder import image_folder
from runner.plugins.data.shards.dataset import shards
from runner.plugins.data.table import Options
from runner.plugins.data.table.preparing import TableReader
from runner.plugins.data.text import text
from tests.support.chats import json_lines

X, COINS = np.random.RandomState(0).randn(600, 4).round(4), np.random.RandomState(1).randint(2, size=600)
THRICE = np.random.RandomState(2).permutation(1800) % 600
SIZES = {"val": 0.1, "test": 0.2}
REMEDY = r"data\.allow_leakage=true"


def tosses(file, rows, jitter=0.0, **columns):
    """Labels that nothing but memory can predict."""
    values = X[rows] + jitter * np.random.RandomState(3).randn(len(rows), 4)
    cells = {**dict(zip("abcd", values.T.tolist(), strict=True)), "y": COINS[rows].tolist(), **columns}
    return str(json_lines(file, [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]))


def memorised(prepared, split="test"):
    train, held = prepared.splits["train"], prepared.splits[split]
    return KNeighborsClassifier(1).fit(train.inputs[:, :4], train.targets).score(held.inputs[:, :4], held.targets)


def is_chance(score):
    return abs(score - 0.5) < 0.15  # Three standard errors, for 100 distinct rows.


@pytest.mark.parametrize("columns", [{}, {"id": range(1800)}, {"code": [f"x-{row}" for row in range(1800)]}])
def test_the_copies_of_a_row_stay_in_one_split(tmp_path, columns):
    path = tosses(tmp_path / "a.jsonl", THRICE, **columns)
    found = TableReader("y").for_training(path, {}, {"val": 0.1, "test": 360}, 0)
    assert is_chance(memorised(found)) and [len(one.targets) for one in found.splits.values()] == [1260, 360, 180]
    assert is_chance(memorised(TableReader("y").for_training(path, {}, SIZES, 0, fold=Fold(4, 1)), "val"))
    assert memorised(TableReader("y", allow_leakage=True).for_training(path, {}, SIZES, 0)) > 0.9


@pytest.mark.parametrize("name", ["patient_id", "userId", "Subject", "lesion id"])
@pytest.mark.parametrize("is_ignored", [False, True])
def test_the_rows_of_an_identifier_stay_in_one_split(tmp_path, name, is_ignored):
    path = tosses(tmp_path / "a.jsonl", THRICE, 0.001, **{name: THRICE.tolist()})
    found = TableReader("y", options=Options(ignore=[name] * is_ignored)).for_training(path, {}, SIZES, 0)
    assert is_chance(memorised(found)) and found.encoding["width"] == 4
    listed = TableReader("y", options=Options(numeric=[name])).for_training(path, {}, SIZES, 0)
    assert memorised(listed) > 0.9 and listed.encoding["width"] == 5


def test_copies_under_other_identifiers_stay_together_and_tangled_identifiers_are_refused(tmp_path):
    path = tosses(tmp_path / "a.jsonl", np.sort(THRICE), user_id=[row // 2 for row in range(1800)])
    assert is_chance(memorised(TableReader("y").for_training(path, {}, SIZES, 0)))
    path = tosses(tmp_path / "a.jsonl", THRICE, 0.1, user_id=THRICE.tolist(), item_id=[row % 50 for row in range(1800)])
    with pytest.raises(InputError, match=r"(?s)user_id and item_id.*data\.group"):
        TableReader("y").for_training(path, {}, SIZES, 0)
    assert TableReader("y", options=Options(group="user_id")).for_training(path, {}, SIZES, 0).encoding["width"] == 5


@pytest.mark.parametrize("cases", [[0.5, 1.5, 2.5], [f"town{n}" for n in range(100)]], ids=["few", "one category"])
def test_a_table_of_recurring_cases_is_trained_on_each(tmp_path, cases):
    path = json_lines(tmp_path / "a.jsonl", [{"x": x, "y": "ab"[n % 2]} for n, x in enumerate(cases)] * 30)
    trained = TableReader("y").for_training(str(path), {}, SIZES, 0).splits["train"]
    assert len(np.unique(trained.inputs, axis=0)) == len(cases)


def test_a_test_file_loses_its_copies_in_training_or_is_refused(tmp_path):
    def with_test(rows, **columns):
        other = tosses(tmp_path / "b.jsonl", rows, **columns)
        return TableReader("y").for_training(path, {"test": other}, {"val": 0, "test": 0.2}, 0).splits

    path = tosses(tmp_path / "a.jsonl", np.arange(400))
    assert [len(with_test(np.arange(390, 600))[name].targets) for name in ("train", "test")] == [390, 210]
    for rows in (np.arange(400), np.arange(0, 400, 9)):
        with pytest.raises(InputError, match=rf"(?s)data\.test_path.*{len(rows)} of {len(rows)} .*{REMEDY}"):
            with_test(rows)
    path = tosses(tmp_path / "a.jsonl", np.arange(400), patient_id=[row // 4 for row in range(400)])
    with pytest.raises(InputError, match=rf"(?s)'patient_id'.*{REMEDY}"):
        with_test(np.arange(400, 402), patient_id=[7, 500])


def assert_apart(splits, rows):
    assert len(splits) == 3
    for one, other in combinations(splits.values(), 2):
        assert not set(rows(one)) & set(rows(other))


def test_the_copies_of_an_image_stay_in_one_split(tmp_path):
    for number in range(120):
        (folder := tmp_path / "train" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), number % 40).save(folder / f"{number}.{['png', 'bmp', 'tif'][number // 40]}")
    for folds in (None, 3):
        splits = image_folder(str(tmp_path), folds=folds)
        assert_apart(splits, lambda split: [int(file.stem) % 40 for file in split.files])
        assert sum(map(len, splits.values())) == 120
    shutil.copytree(tmp_path / "train", tmp_path / "test")
    with pytest.raises(InputError, match=REMEDY):
        image_folder(str(tmp_path))


def test_the_copies_of_a_chat_stay_in_one_split(tmp_path):
    path = str(json_lines(tmp_path / "a.jsonl", [{"prompt": f"{n % 40}?", "completion": "yes"} for n in range(120)]))
    splits = conversations(path, None, None, 0.2, 0.2, 0, None, None)
    assert_apart(splits, lambda split: [inputs.numpy().tobytes() for inputs, _ in split])
    assert list(map(len, splits.values())) == [24, 24, 72]
    with pytest.raises(InputError, match=REMEDY):
        conversations(path, None, path, 0.2, 0.2, 0, None, None)


def test_shards_that_share_rows_are_refused(tmp_path):
    tosses(tmp_path / "train.jsonl", np.arange(400))
    tosses(tmp_path / "test.jsonl", np.arange(400, 600))
    assert len(shards(str(tmp_path), "y")["test"]) == 200
    tosses(tmp_path / "test.jsonl", np.arange(350, 600))
    with pytest.raises(InputError, match=rf"(?s)50 of 250 test rows.*{REMEDY}"):
        shards(str(tmp_path), "y")
    assert len(shards(str(tmp_path), "y", allow_leakage=True)["test"]) == 250


def test_shards_that_share_an_identifier_are_refused(tmp_path):
    def write(name, rows, **columns):
        tosses(tmp_path / f"{name}.jsonl", rows, id=range(len(rows)), **columns)

    for part in range(2):
        write(f"train-{part}", np.arange(200) + 200 * part, patient_id=[row // 4 for row in range(200)])
    write("test", np.arange(400, 600), patient_id=[50 + row // 4 for row in range(200)])
    assert shards(str(tmp_path), "y").encoding["width"] == 4
    write("test", np.arange(400, 600), patient_id=[49 + row // 4 for row in range(200)])
    with pytest.raises(InputError, match=rf"(?s)test files' identifier 'patient_id'.*'49'.*{REMEDY}"):
        shards(str(tmp_path), "y")
    assert shards(str(tmp_path), "y", numeric=["patient_id"]).encoding["width"] == 5
    assert shards(str(tmp_path), "y", allow_leakage=True).encoding["width"] == 6


def test_a_text_whose_end_repeats_its_start_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text(
        "".join(f"The number {n} has the square {n * n}, as all know. " for n in range(500))
    )
    assert len(text(str(tmp_path), 16, 0.1, 0.1, None)) == 3
    shutil.copy(tmp_path / "a.txt", tmp_path / "b.txt")
    with pytest.raises(InputError, match=REMEDY):
        text(str(tmp_path), 16, 0.1, 0.1, None)
