import json
import shutil

import pytest

from tests.support.runs import REPOSITORY, ddp

SHORT = ["trainer.max_steps=4", "trainer.log_every_n_steps=1"]
MODEL = """
from torch import nn

def net():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.Tanh(), nn.Linear(8, 10))
"""


@pytest.fixture
def rerun(command, tmp_path):
    def rerun(folder, *overrides, code=0):
        new = tmp_path / f"again-{len(list(tmp_path.glob('again-*')))}"
        return command("rerun", folder, *overrides, f"hydra.run.dir={new}", code=code, folder=new)

    return rerun


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_another_layout_reproduces_a_run_whose_batch_followed_its_layout(train, rerun):
    run = train(*SHORT, "seed=3", "scheduler=cosine", "scheduler.floor=0.5", "scaling=linear", *ddp(2))
    before = contents(run.folder)
    again = rerun(run.folder, "strategy=single", "trainer.nodes=1")
    assert f"Reproduced: both runs have the fingerprint {run.fingerprint}." in again.stdout
    assert (again.fingerprint, again.summary["replicas"], again.summary["global_batch"]) == (run.fingerprint, 1, 128)
    assert again.summary["id"] != run.summary["id"] and contents(run.folder) == before
    overrides = set(again.summary["overrides"])
    assert {"seed=3", "strategy=single"} <= overrides and "strategy=ddp" not in overrides

    longer = rerun(again.folder, "trainer.max_steps=6")
    assert "Not reproduced" in longer.stdout and "trainer.max_steps was 4, and is 6" in longer.stdout
    assert longer.config["scheduler"]["total_steps"] == 6 and "Nothing recorded" not in longer.stdout


@pytest.mark.parametrize("is_recorded", [True, False], ids=["this release", "an earlier one"])
def test_an_override_reaches_the_settings_that_interpolated_its_key(train, rerun, command, is_recorded):
    reading = [*SHORT, "+inner=${width}", "model.hidden=[${inner}]", "+drop=0.1", "model.dropout=${..drop}"]
    run, wider = train(*reading, "+width=8"), train(*reading, "+width=16")
    if not is_recorded:
        summary = {key: value for key, value in run.summary.items() if key != "interpolations"}
        (run.folder / "summary.json").write_text(json.dumps(summary))

    again = rerun(rerun(run.folder).folder, "width=16")

    assert again.fingerprint == wider.fingerprint and "model.hidden was [8], and is [16]" in again.stdout
    assert rerun(run.folder, "width=16", "model.hidden=[8]", "drop=0.2").config["model"]["dropout"] == 0.2
    assert "shape" in command("evaluate", run.folder, "width=16", code=2).stderr


def test_changed_code_and_versions_are_named_with_the_step(train, rerun, tmp_path):
    (tmp_path / "repeated_net.py").write_text(MODEL)
    run = train(*SHORT, "model._target_=repeated_net.net")
    assert "Reproduced" in rerun(run.folder).stdout
    (tmp_path / "repeated_net.py").write_text(MODEL.replace("Tanh", "Sigmoid"))
    summary = run.summary
    summary["versions"]["torch"], summary["hardware"]["processor"] = "1.0", "Z80"
    (run.folder / "summary.json").write_text(json.dumps(summary))
    text = rerun(run.folder, code=1).stdout
    for part in ("Not reproduced", "first step that differs is 1:", "code, in repeated_net.py", "torch version", "Z80"):
        assert part in text


@pytest.mark.slow
def test_changed_data_is_named(train, rerun, tmp_path):
    def write(slope):
        (tmp_path / "line.csv").write_text("x,y\n" + "".join(f"{x / 7},{x**slope / 3}\n" for x in range(100)))

    write(1)
    run = train(*SHORT, "data=table", "data.path=line.csv", "data.target=y")
    assert "Reproduced" in rerun(run.folder).stdout
    write(2)
    assert "Different data: its train split" in rerun(run.folder, code=1).stdout


@pytest.mark.slow
def test_an_unfinished_run_is_compared_as_far_as_it_got(train, rerun):
    run = train(*SHORT)
    (run.folder / "summary.json").write_text(json.dumps(run.summary | {"status": "interrupted", "fingerprint": None}))
    text = rerun(run.folder).stdout
    assert "has no fingerprint" in text and "agrees, up to step 4" in text


@pytest.mark.slow
def test_a_run_of_the_first_release_is_repeated(train, rerun, tmp_path):
    old = shutil.copytree(REPOSITORY / "tests/fixtures/release-0.1", tmp_path / "old")
    summary = json.loads((old / "summary.json").read_text())
    overrides = [item for item in summary["overrides"] + summary["resumes"][0] if "hydra." not in item]
    # Its stored fingerprint is that of the processor on which it was made.
    assert rerun(old, code=None).fingerprint == train(*overrides).fingerprint


def test_an_edited_config_and_a_resume_are_refused(rerun, tmp_path):
    old = shutil.copytree(REPOSITORY / "tests/fixtures/release-0.1", tmp_path / "old")
    assert "without rerun" in rerun(old, f"resume={old}", code=2).stderr
    assert "is not a run folder" in rerun(tmp_path, code=2).stderr
    (old / "config.yaml").write_text((old / "config.yaml").read_text().replace("shuffle: true", "shuffle: false"))
    assert "has been edited" in rerun(old, code=2).stderr


def test_a_saved_config_can_be_the_primary_one(train, command, tmp_path):
    run = train(*SHORT, "model=linear", "optimizer=adam")
    for number, flags in enumerate([("-cd", run.folder, "-cn", "config"), ("-cn", run.folder / "config.yaml")]):
        folder = tmp_path / str(number)
        again = command(*flags, f"hydra.run.dir={folder}", folder=folder)
        assert again.fingerprint == run.fingerprint
        for group in ("model", "data", "task", "optimizer", "strategy", "logger"):
            assert again.summary["choices"][group] == run.summary["choices"][group]
