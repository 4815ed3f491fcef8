import csv
import json
import re

import pytest
import yaml

from tests.support.runs import REPOSITORY

STORED = REPOSITORY / "tests/fixtures/release-0.1"


def store(folder, day, overrides, accuracy, status="finished", model="mlp", nodes=1, **more):
    """A real run's records, with other values."""
    summary, config = (
        json.loads((STORED / "summary.json").read_text()),
        yaml.safe_load((STORED / "config.yaml").read_text()),
    )
    summary |= {
        "created": f"2025-01-{day:02}T12:00:00+00:00",
        "overrides": ["logger=none", *overrides],
        "status": status,
    }
    summary |= {
        "monitor": {"name": "val/accuracy", "higher_is_better": True},
        "fingerprint": accuracy and f"print{day}",
    }
    summary |= {"metrics": {"val/accuracy": accuracy, "test/loss": day} if accuracy else {}, "resumes": [], **more}
    summary["choices"]["model"], config["trainer"]["nodes"] = model, nodes
    folder.mkdir(parents=True)
    (folder / "summary.json").write_text(json.dumps(summary))
    (folder / "config.yaml").write_text(yaml.safe_dump(config))


@pytest.fixture
def listed(command, tmp_path):
    store(tmp_path / "outputs/a", 3, ["seed=1", "hydra.run.dir=outputs/a"], 0.9)
    store(tmp_path / "multirun/s/0", 1, ["model=cnn", "trainer.nodes=10"], 0.95, model="cnn", nodes=10)
    store(tmp_path / "multirun/s/1", 2, ["trainer.nodes=2"], None, status="failed", nodes=2)
    store(tmp_path / "b", 4, ["trainer.max_steps=5"], 0.5, resumes=[["trainer.max_steps=9"]])

    def listed(*arguments):
        return [line.split()[0] for line in command("runs", *arguments).stdout.splitlines()[1:-2]]

    return listed


def test_it_shows_each_run_with_the_overrides_that_differ(listed, command):
    *lines, _, last = command("runs").stdout.splitlines()
    rows = [re.split(r"\s{2,}", line) for line in lines]
    assert rows[0] == ["folder", "created", "status", "overrides", "val/accuracy", "fingerprint"]
    assert [[folder, *rest] for folder, _, *rest in rows[1:]] == [
        ["multirun/s/0", "finished", "model=cnn trainer.nodes=10", "0.95", "print1"],
        ["multirun/s/1", "failed", "trainer.nodes=2"],
        ["outputs/a", "finished", "seed=1", "0.9", "print3"],
        ["b", "finished", "trainer.max_steps=9", "0.5", "print4"],
    ]
    assert last == "4 runs in this folder, with logger=none"


@pytest.mark.parametrize(
    "arguments,expected",
    [
        ("multirun b multirun/s/0", "multirun/s/0 multirun/s/1 b"),
        ("--where status=failed", "multirun/s/1"),
        ("--where model!=cnn --where val/accuracy>=0.9", "outputs/a"),
        ("--where val/accuracy<9e-1", "b"),
        ("--where trainer.nodes=1", "outputs/a b"),  # A default, which no override names.
        ("--where created>2025-01-03", "outputs/a b"),
        ("--where status=running", ""),
        ("--sort val/accuracy", "b outputs/a multirun/s/0 multirun/s/1"),
        ("--sort val/accuracy --reverse", "multirun/s/0 outputs/a b multirun/s/1"),
        ("multirun --sort trainer.nodes", "multirun/s/1 multirun/s/0"),
    ],
)
def test_it_filters_and_sorts(listed, arguments, expected):
    assert listed(*arguments.split()) == expected.split()


def test_it_writes_what_it_lists(listed, tmp_path):
    listed("--where", "test/loss>1", "--json", "runs.json", "--csv", "runs.csv")
    first, second = json.loads((tmp_path / "runs.json").read_text())
    assert (first["folder"], first["overrides"]) == (str(tmp_path / "outputs/a"), ["logger=none", "seed=1"])
    assert second["metrics"] == {"val/accuracy": 0.5, "test/loss": 4}
    rows = list(csv.DictReader((tmp_path / "runs.csv").read_text().splitlines()))
    assert [(row["folder"], row["val/accuracy"], row["test/loss"]) for row in rows] == [
        ("outputs/a", "0.9", "3"),
        ("b", "0.5", "4"),
    ]


@pytest.mark.parametrize("text", ["{", "[]", '{"format": 1}', '{"format": 99}'])
def test_a_damaged_run_and_a_loop_of_links_hide_no_other(listed, command, tmp_path, text):
    (tmp_path / "b/summary.json").write_text(text)
    (tmp_path / "outputs/loop").symlink_to(tmp_path)
    result = command("runs")
    assert "b/summary.json cannot be read" in result.stderr and "3 runs" in result.stdout


@pytest.mark.parametrize(
    "arguments,message",
    [
        ("--where val/acuracy>0", "Did you mean val/accuracy?"),
        ("--sort trainer.node", "Did you mean trainer.nodes?"),
        ("--where failed", "is not a condition"),
        ("model=cnn", "write --where model=cnn"),
        ("nowhere", "nowhere is not a folder"),
        ("--json b/summary.json", "would overwrite a part of a run"),
    ],
)
def test_wrong_input_is_explained(listed, command, arguments, message):
    assert message in command("runs", *arguments.split(), code=2).stderr


def test_a_folder_without_runs_is_no_fault(command):
    assert command("runs").stdout == "0 runs in this folder.\n"
