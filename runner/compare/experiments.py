"""Sorting runs into experiments, and finding the settings that tell those apart."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from runner.compare.runs import ComparedRun
from runner.config.comparable import BASE_HASH
from runner.config.identity import ABSENT, differences, is_layout
from runner.contracts import Config

Group = list[ComparedRun]


class Resolved(NamedTuple):
    """Settings that a run records only once it has loaded its experiment."""

    prefix: str
    """How their keys begin."""
    follows_from: tuple[str, ...]
    """How the written keys that decide them begin."""
    recorded: Callable[[ComparedRun], bool]


RESOLVED = (
    Resolved("data.", ("data.",), lambda run: "data" in run.summary),
    Resolved("task.", ("data.",), lambda run: "task._target_" in run.written),
    Resolved("sharding", ("sharding.",), lambda run: "plan" in run.summary),
    Resolved(
        "trainer.max_steps",
        ("trainer.max_epochs", "trainer.max_steps", "batch.size", "data."),
        lambda run: "total_steps" in run.summary,
    ),
    Resolved("batch.slicing", ("model.", "data."), lambda run: run.written.get("batch.slicing") != "auto"),
    Resolved(BASE_HASH, ("model.name",), lambda run: "base_model" in run.summary),
    Resolved("init_from", ("init_from",), lambda run: "data" in run.summary),
)


def fill_gaps(runs: Sequence[ComparedRun]) -> None:
    """What an older run, or one that failed early, did not record is no difference if another run wrote it alike."""
    for part in RESOLVED:
        donors = [run for run in runs if part.recorded(run)]
        for run in runs:
            if part.recorded(run):
                continue
            written = _under(run.written, part.follows_from)
            if donor := next((one for one in donors if _under(one.written, part.follows_from) == written), None):
                run.settings |= _under(donor.settings, (part.prefix,))
            else:
                run.settings |= {key: value for key, value in written.items() if run.settings.get(key) is None}


def _under(settings: Config, prefixes: tuple[str, ...]) -> Config:
    return {key: value for key, value in settings.items() if key.startswith(prefixes) and not is_layout(key, {})}


def grouped(runs: Sequence[ComparedRun], apart_from: tuple[str, ...] = ()) -> list[Group]:
    """Runs with the same settings, but for the keys in `apart_from`."""
    groups: list[Group] = []
    for run in runs:
        alike = (group for group in groups if set(_differences(group[0].settings, run.settings)) <= set(apart_from))
        if group := next(alike, None):
            group.append(run)
        else:
            groups.append([run])
    return groups


def _differences(ours: Config, theirs: Config) -> list[str]:
    # A setting that a later version added, and that is left unset, makes no other experiment.
    return [key for key, pair in differences(ours, theirs).items() if pair not in ((None, ABSENT), (ABSENT, None))]


def differing(settings: Sequence[Config]) -> dict[str, list[object]]:
    """Each key that tells any two apart, with its value in each."""
    keys = (
        key for index, ours in enumerate(settings) for theirs in settings[:index] for key in _differences(theirs, ours)
    )
    return {key: [one.get(key, ABSENT) for one in settings] for key in dict.fromkeys(keys)}
