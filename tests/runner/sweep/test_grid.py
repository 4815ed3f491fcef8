"""Which jobs a sweep's arguments make. Each is composed and checked, and none is trained."""

from functools import reduce
from itertools import product

import pytest

from runner.sweep.jobs import Sweep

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
