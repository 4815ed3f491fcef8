import csv
import json

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from runner.plugins.data.table.preparing import TableReader
from tests.support.layouts import parameter_server
from tests.support.runs import ddp, shared_data

slow = pytest.mark.slow
TABLES = {
    "penguins": ("tables/penguins.csv", "data.target=species"),
    "adult": ("tables/adult.data", "data.target=-1"),
    "wine": ("tables/winequality-red.csv", "data.target=quality"),
    "bikes": ("tables/SeoulBikeData.csv", "data.target=Rented Bike Count"),
    "population": ("tables/API_SP.POP.TOTL_DS2_en_csv_v2.csv", "data.target=2016", "data.missing_target=drop"),
    "banking": ("text/banking77/train.csv", "data.target=category"),
}


def settings(name):
    path, *others = TABLES[name]
    return ["data=table", f"data.path={shared_data(path)}", *others]


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("name", [name if name == "penguins" else pytest.param(name, marks=slow) for name in TABLES])
def test_one_fingerprint_on_every_layout(train, name):
    layouts = [[], ddp(3), parameter_server(2)]
    assert len({train(*settings(name), "trainer.max_steps=6", *layout).fingerprint for layout in layouts}) == 1


@pytest.mark.parametrize(("name", "target"), [("penguins", "species"), pytest.param("adult", -1, marks=slow)])
def test_the_default_is_near_logistic_regression(train, name, target):
    splits = (
        TableReader(target).for_training(str(shared_data(TABLES[name][0])), {}, {"val": 0.1, "test": 0.2}, 0).splits
    )
    baseline = LogisticRegression(max_iter=1000).fit(*splits["train"][:2]).score(*splits["test"][:2])
    metrics = train(*settings(name)).metrics
    assert metrics["test/samples"] == len(splits["test"].targets)
    # Two points are one of the 69 penguins, or four standard errors on the adults.
    assert metrics["test/accuracy"] >= baseline - 0.02


@slow
@pytest.mark.parametrize(("name", "least"), [("bikes", 0.55), ("population", 0.9), ("wine", 0.2)])
def test_regression_trains_at_the_default_rate(train, name, least):
    """The bars lie near what a straight line explains."""
    r2 = train(*settings(name), "task=regression").metrics["test/r2"]
    assert r2 > least


def test_a_new_file_is_predicted_with_the_saved_encoding(train, command, tmp_path):
    lines = [f"{n % 10},{'uv'[n // 10 % 2]},{'low' if n % 10 < 5 else 'high'}" for n in range(300)]
    (tmp_path / "old.csv").write_text("\n".join(["x,c,y", *lines]))
    (tmp_path / "new.csv").write_text("c;x\nv;9\nnew;0\nu;8,5\n")
    run = train("data=table", "data.path=old.csv", "data.target=y")
    assert "c: 2 categories" in run.output

    shown = command("evaluate", run.folder, "data.path=new.csv", "--predictions", "out.csv")
    found = rows_of(tmp_path / "out.csv")
    assert [(row["prediction"], row["target"]) for row in found] == [("high", ""), ("low", ""), ("high", "")]
    assert found[0]["probability_high"] == found[0]["probability"]
    assert "'new'" in shown.output and "nan" not in shown.output

    refused = command("evaluate", run.folder, "data.path=new.csv", "--predictions", "new.csv", code=2)
    assert "would overwrite the data" in refused.output


def test_regression_is_reported_in_the_targets_units(train, command, tmp_path):
    (tmp_path / "old.csv").write_text("x,y\n" + "".join(f"{n},{10**12 + 100 * n}\n" for n in range(400)))
    (tmp_path / "new.csv").write_text(f"x,y\n10,{10**12 + 1000}\n200,\n300,{10**12 + 30000}\n")
    run = train("data=table", "data.path=old.csv", "data.target=y", "model=linear")
    assert run.metrics["test/r2"] > 0.999  # The target is exactly linear.

    command("evaluate", run.folder, "data.path=new.csv", "--predictions", "out.csv", "--json", "out.json")
    found = rows_of(tmp_path / "out.csv")
    assert [row["target"] for row in found] == ["1000000001000.0", "", "1000000030000.0"]
    errors = np.array([float(row["prediction"]) - 10**12 for row in found]) - [1000, 20000, 30000]
    assert np.abs(errors).max() < 100  # The distance between two rows.
    mae = json.loads((tmp_path / "out.json").read_text())["metrics"]["test/mae"]
    assert mae == pytest.approx(np.abs(errors[[0, 2]]).mean(), abs=0.01)  # float32 targets, of a spread near 10⁴.


def test_place_and_spelling_make_no_other_experiment(train, tmp_path):
    clean = "x,y\n" + "".join(f"{n}.5,{'ab'[n % 2]}\n" for n in range(40))
    (tmp_path / "a.csv").write_text(clean)
    (tmp_path / "b.csv").write_text(clean.replace(",", ";").replace(".", ","), encoding="utf-16")
    common = ["data=table", "data.target=y", "trainer.max_steps=2", "data.allow_leakage=true"]
    one = train(*common, "data.path=a.csv", "data.test_path=a.csv")
    other = train(*common, "data.path=b.csv", "data.test_path=b.csv", "data.separator=semicolon", "data.decimal=comma")
    assert [one.summary["data"][name]["rows"] for name in ("train", "val", "test")] == [36, 4, 40]
    assert (one.fingerprint, one.summary["experiment_hash"]) == (other.fingerprint, other.summary["experiment_hash"])
