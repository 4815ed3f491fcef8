"""Sorting runs into experiments, and finding the settings that tell those apart."""

from collections.abc import Callable, Sequence
from statistics import fmean, stdev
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


def over_seeds(runs: Sequence[ComparedRun]) -> list[Config]:
    """The mean and the sample standard deviation of each metric, for finished runs that differ only by seed."""
    by_layout: dict[str | None, Group] = {}
    for run in runs:
        if run.finished:
            by_layout.setdefault(_layout_if_inexact(run), []).append(run)
    found = []
    for alike in by_layout.values():
        for family in grouped(alike, apart_from=("seed",)):
            if len(by_seed := grouped(family)) > 1:
                seeds = [group[0].settings["seed"] for group in by_seed]
                found.append({"runs": [run.name for run in family], "seeds": seeds, "metrics": _statistics(by_seed)})
    return found


def _layout_if_inexact(run: ComparedRun) -> str | None:
    """Where a run is not exact its layout shapes the result, so it differs from the others by more than its seed."""
    if run.summary.get("exact"):
        return None
    strategy = sorted((key, value) for key, value in run.written.items() if key.startswith("strategy."))
    return str([run.summary.get("replicas"), run.summary.get("inexact_because"), run.written.get("parity"), strategy])


def _statistics(by_seed: Sequence[Group]) -> Config:
    """For each metric that all of the runs have."""
    runs = [run for group in by_seed for run in group]
    metrics: Config = {}
    for key in runs[0].metrics:
        if key.endswith("/samples") or any(key not in run.metrics for run in runs):
            continue
        if any(run.metrics[key] is None for run in runs):
            metrics[key] = {"mean": None, "std": None}  # Leaving out a seed that diverged would flatter the rest.
            continue
        # A seed counts once, on however many layouts it ran.
        values = [fmean(run.metrics[key] for run in group) for group in by_seed]
        metrics[key] = {"mean": fmean(values), "std": stdev(values)}
    return metrics
