import csv
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import StandardScaler

from runner.errors import InputError
from runner.plugins.data import digits
from runner.plugins.data.conversations.dataset import conversations
from runner.plugins.data.folds import Fold
from runner.plugins.data.image_folder import image_folder
from runner.plugins.data.table import Options
from runner.plugins.data.table.preparing import TableReader

X = np.arange(203) ** 2 + 0.5
PATIENTS = np.arange(203) % 50
LABELS = (PATIENTS % 5 == 0).astype(int)
TABLE = ["data=table", "data.path=a.csv", "data.target=y"]


@pytest.fixture
def path(tmp_path):
    rows = "".join(f"{x},P{patient},{y}\n" for x, patient, y in zip(X, PATIENTS, LABELS, strict=True))
    (tmp_path / "a.csv").write_text("x,case,y\n" + rows)
    return str(tmp_path / "a.csv")


def prepared(path, fold=None, group=None):
    """With each split's row numbers, which are read back from its x."""
    found = TableReader("y", options=Options(group=group)).for_training(
        path, {}, {"val": 0.1, "test": 0.2}, 3, fold=fold
    )
    spec = found.encoding["columns"][0]
    values = {name: split.inputs[:, 0] * spec["scale"] + spec["mean"] for name, split in found.splits.items()}
    return found, {name: np.abs(x[:, None] - X).argmin(1) for name, x in values.items()}


def test_folds_are_scikit_learns_and_are_scaled_by_their_own_training_rows(path):
    test = prepared(path)[1]["test"]
    rest = np.setdiff1d(np.arange(len(X)), test)
    for number, (train, val) in enumerate(StratifiedKFold(5, shuffle=True, random_state=3).split(rest, LABELS[rest])):
        found, rows = prepared(path, Fold(5, number, 3))
        assert [rows[name].tolist() for name in ("train", "val", "test")] == [[*rest[train]], [*rest[val]], [*test]]
        expected = StandardScaler().fit(X[rest[train], None]).transform(X[rest[val], None])
        np.testing.assert_allclose(found.splits["val"].inputs[:, :1], expected, rtol=2**-23)  # Stored as float32.


def test_a_group_stays_in_one_split_and_is_no_feature(path):
    found, plain = prepared(path, group="case")
    folds = [prepared(path, Fold(4, number, 3), "case")[1] for number in range(4)]
    assert found.encoding["width"] == 1
    for rows in (plain, *folds):
        assert sorted(patient for some in rows.values() for patient in set(PATIENTS[some])) == list(range(50))
        assert np.array_equal(rows["test"], plain["test"])
    assert sorted(np.concatenate([plain["test"], *(rows["val"] for rows in folds)])) == list(range(len(X)))
    # A fifth of the 50 patients are ill, and that divides evenly.
    for some in (plain["test"], *(rows["val"] for rows in folds)):
        assert np.bincount(LABELS[list(set(PATIENTS[some]))]).tolist() == [8, 2]


@pytest.mark.parametrize(
    ("fold", "group", "words"),
    [(Fold(45, 0), "case", "the 40 groups"), (Fold(190, 0), None, "largest class"), (None, "y", "is the target")],
)
def test_folds_that_the_rows_cannot_fill_are_refused(path, fold, group, words):
    with pytest.raises(InputError, match=words):
        prepared(path, fold, group)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("data.fold=1", "needs the number of folds"),
        ("data.folds=5 data.fold=5", "from 0 to 4"),
        (f"{' '.join(TABLE)} data.folds=5 data.val_path=b.csv", "Unset one"),
        ("data=shards data.folds=5", "Folds are supported by data=table"),
    ],
)
def test_wrong_settings_are_refused(train, settings, words):
    assert words in train(*settings.split(), code=2).output


def test_other_data_validates_each_row_once_and_keeps_its_test_rows(tmp_path):
    for number in range(30):
        (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.new("L", (2, 2), number).save(tmp_path / "ab"[number % 2] / f"{number}.png")
    chats = tmp_path / "chats.jsonl"
    chats.write_text("".join(json.dumps({"prompt": f"{n}?", "completion": "yes"}) + "\n" for n in range(30)))
    sources = [
        (
            partial(conversations, str(chats), None, None, 0.1, 0.2, 0, None, None),
            lambda split: [split[row][0].tolist() for row in range(len(split))],
        ),
        (digits, lambda split: [row.numpy().tobytes() for row in split.inputs]),
        (partial(image_folder, str(tmp_path)), lambda split: list(split.files)),
    ]
    for load, rows in sources:
        plain, folds = load(), [load(folds=3, fold=number) for number in range(3)]
        rest = sorted(rows(plain["train"]) + rows(plain["val"]))
        assert sorted(row for fold in folds for row in rows(fold["val"])) == rest
        for fold in folds:
            assert sorted(rows(fold["train"]) + rows(fold["val"])) == rest and rows(fold["test"]) == rows(plain["test"])


@pytest.mark.slow
def test_a_sweep_and_compare_give_the_mean_and_spread_over_folds(command, path):
    # The folds have 108, 109 and 109 training rows, so the first takes fewer steps on another schedule.
    settings = [*TABLE, "data.test_size=40", "batch.size=54", "trainer.max_epochs=1", "scheduler=cosine", "logger=none"]
    shown = command("-m", *settings, "data.folds=3", "data.fold=range(3)", "hydra.sweep.dir=sweep").output
    summaries = [json.loads(Path(f"sweep/{job}/summary.json").read_text()) for job in range(3)]
    assert [summary["steps"] for summary in summaries] == [2, 3, 3]
    scores = [summary["metrics"]["val/accuracy"] for summary in summaries]
    expected = pytest.approx([np.mean(scores), np.std(scores, ddof=1)], rel=1e-12)  # They differ only in rounding.
    with open("sweep/means.csv") as file:
        (row,) = csv.DictReader(file)
    assert (row["over"], row["count"]) == ("folds", "3") and "Over folds" in shown
    assert [float(row[f"val/accuracy {part}"]) for part in ("mean", "std")] == expected

    # A fold of another file belongs to no family.
    shutil.copytree("sweep/0", "sweep/other")
    config = Path("sweep/other/config.yaml")
    config.write_text(config.read_text().replace("a.csv", "b.csv"))
    assert "Over folds" in command("compare", "sweep", "--json", "found.json").output
    (family,) = json.loads(Path("found.json").read_text())["folds"]
    assert (family["folds"], len(family["runs"])) == ([0, 1, 2], 3)
    assert list(family["metrics"]["val/accuracy"].values()) == expected
