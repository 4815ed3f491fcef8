"""Earlier releases stored the fixtures, from the files that are written here. Today's rules read them otherwise."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image

import runner
from runner.plugins.data.table.migration import stored_charsets
from runner.plugins.models import Linear
from tests.support.chats import json_lines
from tests.support.runs import REPOSITORY

TOWNS = ["Нижний Новгород", "Великие Луки", "Старая Русса"]
ANSWERS = ["нет", "да"]
ROWS = "number,day,town,answer\n" + "".join(
    f"{n % 7}.125,2024-02-{n + 1:02},{TOWNS[n % 3]},{ANSWERS[n % 2]}\n" for n in range(24)
)
# Notes tell files by their names alone, and that of the unmarked UTF-16 has none.
FILES = {"train/rows.csv": "cp1251", "val/rows.csv": "utf-16-be", "test/rows.csv": "koi8-r"}


def write_files():
    for name, charset in FILES.items():
        Path(name).parent.mkdir()
        Path(name).write_bytes(ROWS.encode(charset))


@pytest.fixture
def stored(command):
    """The run's summary."""
    write_files()
    shutil.copytree(REPOSITORY / "tests/fixtures/guessed-charsets", "run")
    return json.loads(Path("run/summary.json").read_text())


def evaluated(command, *arguments):
    command("evaluate", "run", *arguments, "--json", "scores.json")
    return json.loads(Path("scores.json").read_text())["data"]


def test_a_stored_run_is_evaluated_and_resumed_on_its_rows(command, stored):
    assert evaluated(command) == stored["data"]
    for steps in (3, 4):  # The second reads what the first has stored.
        summary = command("resume=run", f"trainer.max_steps={steps}", folder=Path("run")).summary
        assert (summary["steps"], summary["data"], summary["class_names"]) == (steps, stored["data"], ["да", "нет"])

    Path("new.csv").write_text(ROWS, encoding="utf-8")
    assert evaluated(command, "data.path=new.csv")["test"] == stored["data"]["train"]
    Path("train/rows.csv").rename("moved.csv")
    assert evaluated(command, "data.path=moved.csv", "--split", "train") == stored["data"]


def test_a_sweep_that_is_run_again_keeps_its_rows(command, stored):
    shutil.copytree("run", "sweep/0")
    overrides = [item.replace("max_steps=2", "max_steps=3") for item in stored["overrides"]]
    summary = command("-m", *overrides, "hydra.sweep.dir=sweep", folder=Path("sweep/0")).summary
    assert (summary["steps"], summary["data"]) == (3, stored["data"])


def test_a_named_charset_overrides_the_stored_one(command, stored):
    assert "is not utf-8 text" in command("evaluate", "run", "data.charset=utf-8", code=2).output


@pytest.mark.parametrize(
    ("content", "expected"),
    [(ROWS.encode("cp1251"), "cp1251"), (None, "cp1251"), (ROWS.encode(), None), (ROWS.encode("utf-32"), None)],
    ids=["unchanged", "on another host", "saved as utf-8", "saved with a mark"],
)
def test_a_guess_holds_unless_the_file_shows_otherwise(tmp_path, content, expected):
    data = {"path": "a.csv", "val_path": None, "test_path": None}
    if content:
        (tmp_path / "a.csv").write_bytes(content)
    notes = ["a.csv: not UTF-8, so read as cp1251; data.charset names another"]
    assert stored_charsets(data, data, notes, str(tmp_path)) == [expected, None, None]


def write_misread_files():
    """A second header, a row number, amounts, a slip and quotes that join rows; a test file, and partitions."""
    lines = ["Order\tgross\ttown\tnote\ty"]
    for n in range(60):
        note = {7: '"open', 9: 'shut"'}.get(n, "none")
        lines.append(f"{n + 1}\t${n % 25}.5M\t{'OSLO' if n == 3 else ['Oslo', 'Bern'][n % 2]}\t{note}\t{'ab'[n % 2]}")
    Path("films.tsv").write_text("\n".join(lines))
    Path("survey.csv").write_text("Q1,y\nDo you ski?,How often?\n" + "yes,often\nno,never\n" * 15)
    for year, name in [(2020, "train-0"), (2021, "train-1"), (2021, "test-0")]:
        Path(f"parts/year={year}").mkdir(parents=True, exist_ok=True)
        Path(f"parts/year={year}/{name}.jsonl").write_text('{"x": 1, "y": "a"}\n{"x": 2, "y": "b"}\n' * 4)


def linear_by_task(input_shape, configured_task):
    return Linear(input_shape, configured_task.num_outputs, None, None)


def test_a_stored_model_that_takes_the_task_is_loaded_with_its_own_classes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_misread_files()
    shutil.copytree(REPOSITORY / "tests/fixtures/released-reading/survey", "run")
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    Path("run/config.yaml").write_text(yaml.safe_dump(config | {"model": {"_target_": f"{__name__}.linear_by_task"}}))

    assert runner.load("run")(torch.zeros(1, 3)).shape == (1, 3)  # Today the second header row would be no class.


def rerun(command, stored):
    """It must give the stored bits on the same kind of processor. Another kind may round differently."""
    again = command("rerun", "run", "hydra.run.dir=again", folder=Path("again"), code=None)
    is_same_kind = again.summary["hardware"]["processor"] == stored["hardware"]["processor"]
    assert again.code == 0 or (again.code == 1 and not is_same_kind), again.output
    assert again.summary["metrics"].get("test/loss", 0) == pytest.approx(stored["metrics"].get("test/loss", 0), 1e-4)
    return again


@pytest.mark.slow
@pytest.mark.parametrize("name", ["films", "survey", "parts"])
def test_a_stored_run_keeps_the_rules_by_which_it_read_its_files(command, name):
    write_misread_files()
    shutil.copytree(REPOSITORY / "tests/fixtures/released-reading" / name, "run")
    stored = json.loads(Path("run/summary.json").read_text())
    assert rerun(command, stored).summary["data"] == stored["data"]
    if name == "films":  # The other commands migrate as rerun does, so one kind of file will do.
        assert evaluated(command, "--split", "train") == stored["data"]
        assert command("resume=run", "trainer.max_steps=3", folder=Path("run")).summary["data"] == stored["data"]
        assert command(*stored["overrides"], "hydra.run.dir=new", folder=Path("new")).summary["data"] != stored["data"]


def write_files_of_release_2():
    """Copies, an identifier, long numbers and 30 classes; sorted, uneven files; chats; a guess; white shapes."""
    rows = "".join(f"{n % 50},{10**7 + 997 * n},{n % 70}.5,{n % 30}\n" for n in range(140))
    Path("visits.csv").write_text("patient_id,views,x,y\n" + rows)
    json_lines(Path("chats.jsonl"), [{"prompt": f"{n % 20}?", "completion": "yes"} for n in range(40)])
    Path("towns.txt").write_bytes(ROWS.encode("cp1251"))
    for label, count in (("a", 90), ("b", 10)):
        Path("sorted").mkdir(exist_ok=True)
        json_lines(Path(f"sorted/{label}.jsonl"), [{"x": n + 0.5, "y": label} for n in range(count)])
        Path("shapes", label).mkdir(parents=True)
        for number in range(10):
            image = Image.new("LA", (20, 20), (0, 0))
            image.paste((255, 255), (0, 0, number // 2 + 1, count // 10))
            image.putpixel((9, count // 10), (0, 255))
            image.save(f"shapes/{label}/{number}.png")


@pytest.mark.parametrize("name", ["visits", "sorted", "chats", "towns", "shapes"])
def test_a_run_of_release_2_keeps_its_rows_and_their_order(command, name):
    write_files_of_release_2()
    shutil.copytree(REPOSITORY / "tests/fixtures/released-reading" / name, "run")
    stored = json.loads(Path("run/summary.json").read_text())
    again = rerun(command, stored)
    assert [again.summary[key] for key in ("data", "plan", "experiment_hash")] == [
        stored[key] for key in ("data", "plan", "experiment_hash")
    ]
    assert again.config["data"].get("shift", 0.05) == 0.05
    assert command("resume=again", "trainer.max_steps=3", folder=Path("again")).summary["data"] == stored["data"]
