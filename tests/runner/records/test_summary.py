"""A data module whose `setup` splits at random each time that it is called."""

import json

import pytest

from runner.records.summary import changed_inputs
from tests.support.resume_parts import resume
from tests.support.user_code import zoo
from tests.support.user_code.parts import Plain, own

FIRST = {"train": {"rows": 64, "hash": "a"}, "test": {"rows": 21, "hash": "b"}}


@pytest.mark.parametrize(
    ("stored", "was_split_again", "changed", "is_refused"),
    [
        pytest.param({}, True, "test", False, id="release 0.1 split twice"),
        pytest.param({}, True, "train", True, id="but the training rows must stay"),
        pytest.param({}, False, "test", True, id="data that is split once"),
        pytest.param({"settings": {}}, True, "test", True, id="a later release"),
    ],
)
def test_only_test_rows_that_overlapped_may_change(stored, was_split_again, changed, is_refused):
    data = {**FIRST, changed: {**FIRST[changed], "hash": "other"}}
    facts = {"data": data, "init_fingerprint": None, "was_split_again": was_split_again}
    refusal = changed_inputs({"data": FIRST, **stored}, facts, {"data": {}})
    assert f"its {changed} split" in refusal if is_refused else refusal is None


def test_a_resume_and_an_evaluation_find_the_same_split_and_a_released_run_is_told(train, command):
    run = train(own("model", Plain), own("data", zoo.SplitsAtRandom), "batch.size=16", "trainer.max_steps=2")
    data = run.summary["data"]
    assert "rows are not those" not in command("evaluate", run.folder).stderr
    assert "overlapped" not in resume(command, run, "trainer.max_steps=3").stderr

    released = {key: value for key, value in run.summary.items() if key not in ("settings", "experiment_hash")}
    released["data"] = {**data, "test": FIRST["test"]}
    (run.folder / "summary.json").write_text(json.dumps(released))
    assert "earlier test rows overlapped" in resume(command, run, "trainer.max_steps=4").stderr
    assert run.summary["data"] == data
