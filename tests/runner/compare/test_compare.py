import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from runner.compare.experiments import differing
from tests.support.runs import DEADLINE, REPOSITORY, shared_data

OLD = REPOSITORY / "tests/fixtures/format-1"
OTHER = {"fingerprint": "0" * 12}


@pytest.fixture
def compare(command):
    def compare(*runs):
        result = command("compare", *(getattr(run, "folder", run) for run in runs), "--json", "out.json")
        found = json.loads(Path("out.json").read_text())
        assert result.stdout.splitlines()[0] == found["headline"]
        return found | {"text": result.stdout}

    return compare


@pytest.fixture
def copy(made, tmp_path):
    def copy(name, summary=(), config=(), source=None):
        folder = Path(shutil.copytree(source or made["single"].folder, tmp_path / name))
        for file, changes in (("summary.json", summary), ("config.yaml", config)):
            read, write = (json.loads, json.dumps) if file.endswith("json") else (yaml.safe_load, yaml.safe_dump)
            (folder / file).write_text(write(read((folder / file).read_text()) | dict(changes)))
        return folder

    return copy


def only_difference(found):
    assert found["verdict"] == "other_result"
    (difference,) = found["experiments"][0]["differences"]
    return difference | {"kinds": [cause["kind"] for cause in difference["causes"]]}


def test_layout_and_spelling_make_no_other_experiment(compare, made):
    found = compare(made["single"], made["ddp"], made["scaled"])
    assert (found["verdict"], found["settings"]) == ("identical", {})
    assert found["layout"]["strategy"] == ["single", "ddp", "single"]
    assert {(run["batch"], run["updates"], run["rows_seen"]) for run in found["runs"]} == {(64, 12, 64 * 12)}


def test_parity_explains_the_first_step_that_differs(compare, made):
    pairs = zip(made["single"].records, made["fast"].records, strict=True)
    expected = next(one["step"] for one, other in pairs if one["train/loss"] != other["train/loss"])
    found = only_difference(compare(made["single"], made["fast"]))
    assert (found["first_step"], found["pinned"], found["kinds"][0]) == (expected, True, "parity")


def test_sparse_logs_only_bound_the_step(compare, made, copy):
    folder = copy("sparse", OTHER)
    records = made["single"].records
    lines = [records[3], records[7] | {"train/loss": 9.0}]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 1')
    found = only_difference(compare(made["single"], folder))
    assert (found["last_equal_step"], found["first_step"], found["pinned"]) == (4, 8, False)
    assert "trainer.log_every_n_steps=1" in found["text"]


@pytest.mark.parametrize(
    ("kind", "ours", "theirs"),
    [
        ("threads", {"hardware": {"threads": 1}}, {"hardware": {"threads": 4}}),
        ("processor", {"hardware": {"processor": "a"}}, {"hardware": {"processor": "b"}}),
        ("versions", {"versions": {"torch": "2.1"}}, {"versions": {"torch": "2.2"}}),
        ("code", {"code": {"commit": "a", "diff_hash": None}}, {"code": {"commit": "b", "diff_hash": None}}),
        ("code", {"code": {"commit": "a", "diff_hash": None}}, {"code": {"commit": "a", "diff_hash": "c"}}),
        ("staleness", {}, {"mean_staleness": 0.5, "largest_staleness": 2}),
        ("dropped_slices", {}, {"dropped_rows": 16}),
        ("unexplained", {"code": None}, {"code": {"commit": "a", "diff_hash": None}}),
    ],
)
def test_causes(compare, copy, kind, ours, theirs):
    found = compare(copy("a", ours), copy("b", theirs | OTHER))
    assert only_difference(found)["kinds"] == [kind]
    assert ("lockstep verify" in found["text"]) == (kind == "unexplained")


def test_other_data_is_another_experiment(compare, made, copy):
    data = made["single"].summary["data"] | {"train": {"rows": 1, "hash": "other"}}
    assert list(compare(made["single"], copy("b", {"data": data}))["settings"]) == ["data.train (hash)"]


def test_a_nested_sweep_is_grouped_and_each_seed_counts_once(compare, made, copy):
    for place, name in {"a/2": "single", "a/10": "ddp", "b/c/0": "seed"}.items():
        copy(f"sweep/{place}", source=made[name].folder)
    found = compare("sweep", "sweep/a/2")
    assert (found["verdict"], found["settings"]) == ("different_experiments", {"seed": [0, 1]})
    assert "E1: a/2 and a/10 are identical." in found["text"]
    one, other = (made[name].metrics["test/loss"] for name in ("single", "seed"))
    expected = {"mean": (one + other) / 2, "std": abs(one - other) / 2**0.5}
    # The two formulas differ only in rounding.
    assert found["seeds"][0]["metrics"]["test/loss"] == pytest.approx(expected, rel=1e-12)


def test_inexact_runs_have_a_mean_of_their_own(compare, made, copy):
    stale = {"exact": False, "inexact_because": ["stale gradients"], **OTHER}
    compared = [copy("a"), copy("b", source=made["seed"].folder), copy("c", stale)]
    found = compare(*compared, copy("d", stale, source=made["seed"].folder))
    assert [family["runs"] for family in found["seeds"]] == [["a", "b"], ["c", "d"]]


@pytest.mark.parametrize("status", ["running", "interrupted", "failed"])
def test_an_unfinished_run_is_never_identical(compare, made, copy, status):
    assert only_difference(compare(made["single"], copy("b", {"status": status})))["kinds"] == ["unfinished"]


def test_a_job_that_failed_before_it_loaded_joins_its_experiment(compare, command, train):
    recipe = ["data=mnist", "trainer.max_steps=1", "logger=none", "trainer.accelerator=cpu"]
    Path("empty").mkdir()
    command("-m", *recipe, "data.root=empty", "hydra.sweep.dir=sweep", code=1)
    found = compare(train(*recipe, f"data.root={shared_data('mnist')}"), "sweep")
    assert found["settings"] == {}
    assert only_difference(found)["kinds"] == ["unfinished"]


def test_format_1(compare, copy):
    found = compare(OLD, copy("again", source=OLD), copy("newer", {"plan": "data"}, source=OLD))
    assert (found["verdict"], found["settings"]) == ("other_result", {})
    assert "interrupted, at step 3 of 6" in found["text"]


def test_it_needs_neither_torch_nor_the_plugins_of_a_run(made, copy):
    gone = copy("gone", config={"strategy": {"_target_": "gone.Ring"}, "scaling": {"_target_": "gone.Rule"}})
    script = "import sys; from runner.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    arguments = [sys.executable, "-c", script, "compare", gone, made["ddp"].folder, "--html", gone / "page.html"]
    output = subprocess.run(arguments, capture_output=True, text=True, timeout=DEADLINE, check=True).stdout
    assert output.startswith("Identical")


def test_names_stay_text_in_the_csv(command, copy):
    command("compare", copy("=1+1"), copy("b", config={"logger": {"name": "@SUM(A1)"}}), "--csv", "out/runs.csv")
    rows = csv.DictReader(Path("out/runs.csv").read_text().splitlines())
    assert [(row["name"], row["verdict"]) for row in rows] == [("'=1+1", "identical"), ("'@SUM(A1)", "identical")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a"], "only run"),
        (["a", "nowhere"], "does not exist"),
        (["a", "a/logs"], "has no summary.json"),
        (["a", "b", "--json", "a/summary.json"], "would overwrite"),
        (["a", "b", "--json", "a/encoding.json"], "would overwrite"),
        (["a", "b", "--csv", "b/checkpoints/best.ckpt"], "among a run's checkpoints"),
        (["a", "b", "--json", "x", "--csv", "x"], "would overwrite"),
        (["a", "b", "--html", "a"], "not a regular file"),
        (["a", "b", "--table", "t.xlsx"], ".csv, .md, .tex"),
        (["a", "b", "--figure", "f.jpg"], ".svg, .pdf, .png"),
        (["a", "b", "--target", "0.9"], "val/accuracy=0.9"),
        (["a", "b", "--target", "val/acuracy=0.9"], "val/accuracy"),
        (["a", "b", "--target", "val/f1=0.9"], "val/f1>=0.9"),
    ],
)
def test_bad_input(command, copy, arguments, message):
    copy("a"), copy("b")
    assert message in command("compare", *arguments, code=2).stderr


@pytest.mark.slow
def test_single_vs_ddp(train, compare):
    recipe = ["experiment=single_vs_ddp", f"data.root={shared_data('mnist')}", "trainer.max_steps=10"]
    single, ddp = train(*recipe), train(*recipe, "strategy=ddp")
    assert compare(single, ddp)["verdict"] == "identical"
    found = compare(single, train(*recipe, "strategy=ddp", "batch.size=192"))
    assert (found["verdict"], found["settings"]) == ("different_experiments", {"batch.size": [64, 192]})
    assert "batch.size" in found["headline"]


@pytest.mark.parametrize("content", ['{"format": 2, "sta', "[]", '{"format": 2}'])
def test_an_unreadable_summary_is_named_and_the_others_are_compared(command, copy, content):
    copy("sweep/0"), copy("sweep/1")
    (copy("sweep/2") / "summary.json").write_text(content)
    result = command("compare", "sweep")
    assert result.stdout.startswith("Identical: 2 runs") and "sweep/2" in result.stderr


@pytest.mark.parametrize("file", ["a.json", "a.csv", "a.html", "table.csv", "figure.svg"])
def test_a_users_file_is_replaced_only_with_force(command, made, file):
    stem, kind = file.split(".")
    arguments = ["compare", made["single"].folder, made["seed"].folder, f"--{kind if stem == 'a' else stem}", file]
    Path(file).write_text("mine")
    assert "--force" in command(*arguments, code=2).stderr and Path(file).read_text() == "mine"
    command(*arguments, "--force")
    assert Path(file).read_text() != "mine"


def test_a_groups_other_keys_differ_only_under_one_target():
    one, two = {"model._target_": "A", "model.width": 1, "seed": 0}, {"model._target_": "B", "seed": 0, "new": None}
    assert list(differing([one, two])) == ["model._target_"]
    assert differing([one, two, one | {"model.width": 2}])["model.width"] == [1, "(not set)", 2]


def test_a_sharding_plugins_settings_make_another_experiment_whatever_its_plan_is_named(compare, copy):
    one = copy("a", config={"sharding": {"_target_": "mine.Strided", "offset": 0}})
    other = copy("b", OTHER, config={"sharding": {"_target_": "mine.Strided", "offset": 1}})
    found = compare(one, other)
    assert (len(found["experiments"]), found["settings"]) == (2, {"sharding.offset": [0, 1]})
