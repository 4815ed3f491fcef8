"""The mean and the sample standard deviation of each metric, over runs that differ only by their seed or their fold."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean, stdev

from runner.compare.experiments import Group, grouped
from runner.compare.runs import ComparedRun
from runner.config.identity import LENGTH
from runner.contracts import Config

FOLD = "data.fold"


def over_seeds(runs: Sequence[ComparedRun]) -> list[Config]:
    return [
        _means("seeds", "seed", family, by_seed)
        for family in _families(runs, "seed", lambda run: run.settings)
        if len(by_seed := grouped(family)) > 1
    ]


def over_folds(runs: Sequence[ComparedRun]) -> list[Config]:
    found = []
    for family in _families([run for run in runs if run.settings.get(FOLD) is not None], FOLD, _shared_by_folds):
        by_fold = grouped(family)
        # Two experiments with one fold's number show that a file has changed in between.
        if len(by_fold) == len({repr(run.settings[FOLD]) for run in family}) > 1:
            found.append(_means("folds", FOLD, family, by_fold))
    return found


def _shared_by_folds(run: ComparedRun) -> Config:
    """Each fold has rows of its own, and so its own hashes and steps. The written paths and length stand for those."""
    settings = {key: value for key, value in run.settings.items() if not key.endswith(" (hash)")}
    if settings.get("scheduler.total_steps") == settings["trainer.max_steps"]:
        settings.pop("scheduler.total_steps", None)
    return settings | {key: value for key, value in run.written.items() if key in LENGTH or key.startswith("data.")}


def _families(runs: Sequence[ComparedRun], key: str, settings: Callable[[ComparedRun], Config]) -> Iterator[Group]:
    """The finished runs whose `settings` are the same but for `key`."""
    originals = {replace(run, settings=settings(run)): run for run in runs if run.finished}
    by_layout: dict[str | None, Group] = {}
    for run in originals:
        by_layout.setdefault(_layout_if_inexact(run), []).append(run)
    for alike in by_layout.values():
        for family in grouped(alike, apart_from=(key,)):
            yield [originals[run] for run in family]


def _means(name: str, key: str, family: Group, repeats: Sequence[Group]) -> Config:
    values = [group[0].settings[key] for group in repeats]
    return {"runs": [run.name for run in family], name: values, "metrics": _statistics(repeats)}


def _layout_if_inexact(run: ComparedRun) -> str | None:
    """Where a run is not exact its layout shapes the result, so it is no mere repeat of the others."""
    if run.summary.get("exact"):
        return None
    strategy = sorted((key, value) for key, value in run.written.items() if key.startswith("strategy."))
    return str([run.summary.get("replicas"), run.summary.get("inexact_because"), run.written.get("parity"), strategy])


def _statistics(repeats: Sequence[Group]) -> Config:
    """For each metric that all of the runs have."""
    runs = [run for group in repeats for run in group]
    metrics: Config = {}
    for key in runs[0].metrics:
        if key.endswith("/samples") or any(key not in run.metrics for run in runs):
            continue
        if any(run.metrics[key] is None for run in runs):
            metrics[key] = {"mean": None, "std": None}  # Leaving out one that diverged would flatter the rest.
            continue
        # A seed or a fold counts once, on however many layouts it ran.
        values = [fmean(run.metrics[key] for run in group) for group in repeats]
        metrics[key] = {"mean": fmean(values), "std": stdev(values)}
    return metrics
