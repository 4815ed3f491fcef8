"""Which jobs a sweep's arguments make. Each is composed and checked, and none is trained."""

from functools import reduce
from itertools import product

import pytest

from runner.sweep.jobs import Sweep
from runner.sweep.submitit import array_size

SIZES = "batch={size:16},{size:32}"


@pytest.fixture
def jobs(command, monkeypatch):
    """The name and config of each job."""
    found = []

    def stop_before_training(sweep, entries, _):
        found.extend((entry.name, sweep.check(entry)[1].config) for entry in entries)
        raise KeyboardInterrupt

    monkeypatch.setattr(Sweep, "add", stop_before_training)
    return lambda *arguments: command("-m", *arguments, code=130) and found


@pytest.mark.parametrize(
    ("arguments", "key", "values"),
    [
        (["optimizer={lr:0.1},{lr:0.2}"], "optimizer.lr", [0.1, 0.2]),
        (["+mine=choice({a:{b:1}},{a:{b:2}})"], "mine.a.b", [1, 2]),
        (["batch={slices:1},{slices:2}"], "batch.slices", [1, 2]),
        (["callbacks={s:{_target_:a.B}},{s:{_target_:a.C}}"], "callbacks.s._target_", ["a.B", "a.C"]),
        (["callbacks=[{_target_:a.B}],[{_target_:a.C}]"], "callbacks.0._target_", ["a.B", "a.C"]),
        (["batch={slices:2}"], "batch.slices", [2]),
        (["seed=1,2", "seed=3,4"], "seed", [3, 4]),
    ],
)
def test_mappings_are_crossed_like_other_values(jobs, arguments, key, values):
    made = jobs(SIZES, *arguments)
    found = [(config["batch"]["size"], reduce(dict.get, key.split("."), config)) for _, config in made]

    assert found == list(product([16, 32], values))
    assert len({name for name, _ in made}) == len(made)


def test_a_mapping_keeps_the_choice_of_its_group(jobs):
    made = [config["optimizer"] for _, config in jobs("optimizer=adam", "optimizer={lr:0.1},{lr:0.2}")]

    assert [(node["_target_"].endswith("Adam"), node["lr"]) for node in made] == [(True, 0.1), (True, 0.2)]


def test_a_key_applies_to_the_jobs_that_have_it(jobs):
    made = jobs("strategy=single,parameter_server", "strategy.mode=sync,async", "seed=0,0")

    assert [(name, config["strategy"].get("mode")) for name, config in made] == [
        ("strategy=single seed=0", None),
        ("strategy=parameter_server strategy.mode=sync seed=0", "sync"),
        ("strategy=parameter_server strategy.mode=async seed=0", "async"),
    ]


def test_a_key_that_is_not_swept_does_too(jobs):
    made = jobs("scaling=linear,sqrt", "scaling.warmup_steps=7")

    assert [config["scaling"].get("warmup_steps") for _, config in made] == [7, None]


def test_a_key_that_no_job_has_is_refused(command):
    assert "strategy.mode is not a setting" in command("-m", "strategy=single,ddp", "strategy.mode=sync", code=2).stderr


@pytest.mark.parametrize(
    ("shown", "size"),
    [("MaxArraySize = 4", 4), ("MaxArraySize = 0", 1), ("MaxArraySize = 9 max_array_tasks=5", 5), ("", 1001)],
)
def test_the_size_of_slurms_arrays(tmp_path, monkeypatch, shown, size):
    (tmp_path / "scontrol").write_text(f"#!/bin/sh\necho '{shown}'\n")
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))

    assert array_size() == size
