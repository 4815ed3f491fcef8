"""Grouping runs into settings. Here a setting is a set of runs that differ only in their seed or their fold."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from runner.compare.experiments import Group, differing, frozen, grouped, layout
from runner.compare.runs import ComparedRun, meaning
from runner.config.identity import ARITHMETIC_KEYS, LENGTH, REPEATS, is_setting_key
from runner.contracts import Config
from runner.records.checks.facts import differing_sources
from runner.text import shown

DEPEND_ON_ROW_COUNT = ("scheduler.total_steps", "scaling.warmup_steps")


@dataclass(eq=False)
class Setting:
    labels: dict[str, str]
    """Its value of each swept key, as typed. That is empty for a key that it does not have."""
    runs: Group

    @property
    def name(self) -> str:
        return name_of(self.labels) or "all"


def name_of(labels: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in labels.items() if value)


def shared_labels(all_labels: Sequence[dict[str, str]]) -> dict[str, str]:
    return {key: value for key, value in all_labels[0].items() if all(one.get(key) == value for one in all_labels)}


def settings_of(runs: Sequence[ComparedRun]) -> list[Setting]:
    """Group runs by their typed values. If those do not distinguish two settings, keys that do are added as labels."""
    fullest_first = sorted(runs, key=lambda run: -len(run.typed.values))
    typed = {key: None for run in fullest_first for key in run.typed.values}
    keys = [key for key in filter(is_setting_key, typed) if _varies(key, runs)]
    found: list[tuple[Group, Config]] = []
    more: Config = {}
    for alike in grouped(runs, lambda run: tuple(meaning(run.typed[key]) for key in keys)):
        parts = _split(alike)
        more |= differing([values for _, values in parts]) if len(parts) > 1 else {}
        found += parts
    return [
        Setting(
            {key: group[0].typed[key] for key in keys}
            | {key: shown(values[key]) if key in values else "" for key in more if key not in keys},
            group,
        )
        for group, values in found
    ]


def _varies(key: str, runs: Sequence[ComparedRun]) -> bool:
    """Whether a key varies among the runs that have it.

    A key that only inexact runs have also counts, since it may be why they differ, as with strategy.mode=async.
    """
    values = {meaning(run.typed[key]) for run in runs}
    if len(values) == 2 and "" in values:
        return {run.summary.get("exact") for run in runs if run.typed[key] and run.finished} == {False}
    return len(values) > 1


def _split(alike: Group) -> list[tuple[Group, Config]]:
    """Split runs with equal overrides by their data, code or cluster. Each part comes with its values."""
    loaded = [run for run in alike if "data" in run.summary] or alike[:1]
    repeated = _repeated_keys(loaded)
    is_split_anew = any(key.startswith("data.") for key in repeated)

    sources = differing_sources([run.summary for run in loaded])
    code = {  # A run that failed before it imported a file does not count as different.
        run: {f"{file} (hash)": hashes[at] or next(filter(None, hashes)) for file, hashes in sources.items()}
        for at, run in enumerate(loaded)
    }

    def values(run: ComparedRun, same_rows: bool) -> Config:
        found = run.settings if same_rows else _settings_apart_from_rows(run)
        found = found | layout(run) | {key: run.written.get(key) for key in (*ARITHMETIC_KEYS, "trainer.accelerator")}
        return {key: value for key, value in found.items() if key not in repeated} | code[run]

    # The user's own data is built under the seed, and so may be drawn or split by it.
    same_rows = not is_split_anew and all(str(run.written.get("data._target_")).startswith("runner.") for run in loaded)
    parts = grouped(loaded, lambda run: frozen(values(run, same_rows)))
    if not same_rows and any(map(_has_changed_rows, parts)):
        same_rows, parts = True, grouped(loaded, lambda run: frozen(values(run, True)))
    parts[0] += [run for run in alike if "data" not in run.summary and run is not loaded[0]]  # They failed early.
    return [(part, values(part[0], same_rows)) for part in parts]


def _repeated_keys(runs: Group) -> set[str]:
    """The seed and the fold where they vary, and the keys that follow them, as in data.split_seed=${seed}."""
    found: set[str] = set()
    for repeat in REPEATS.values():
        if len({run.settings.get(repeat) for run in runs}) > 1:
            found |= {key for key, text in runs[0].typed.values.items() if f"${{{repeat}}}" in text}
            candidates = [key for key, value in runs[0].settings.items() if value == runs[0].settings.get(repeat)]
            found |= {
                key for key in candidates if all(run.settings.get(key) == run.settings.get(repeat) for run in runs)
            }
    return found


def _settings_apart_from_rows(run: ComparedRun) -> Config:
    """The settings without those that vary by fold, such as hashes and steps. The configured values stand in."""
    written = {key: value for key, value in run.written.items() if key in LENGTH or key.startswith("data.")}
    hashes = [key for key in run.settings if key.startswith("data.") and key.endswith(" (hash)")]
    return run.settings | dict.fromkeys([*DEPEND_ON_ROW_COUNT, *hashes]) | written


def _has_changed_rows(runs: Group) -> bool:
    """Whether a data file changed between runs, which shows as two experiments with the same seed and fold."""
    repeats = {tuple(map(run.settings.get, REPEATS.values())) for run in runs}
    return len(repeats) < len({frozen(run.settings) for run in runs})


def spread(values: Sequence[float | None]) -> Config:
    """The mean and the sample standard deviation. Leaving out a value that is not finite would flatter the rest."""
    numbers = [value for value in values if value is not None and math.isfinite(value)]
    if not numbers or len(numbers) < len(values):
        return {"mean": None, "std": None}
    return {"mean": fmean(numbers), "std": stdev(numbers) if len(numbers) > 1 else None}


def metric_names(scores: Iterable[Config]) -> list[str]:
    return [name for name in {name: None for metrics in scores for name in metrics} if not name.endswith("/samples")]


def families(runs: Sequence[ComparedRun], over: str) -> list[Config]:
    """The sets of finished runs that differ only in "seeds" or "folds". A repeat on several layouts counts once."""
    key, found = REPEATS[over], []

    def family_of(run: ComparedRun) -> tuple[object, object]:
        settings = run.settings if over == "seeds" else _settings_apart_from_rows(run)
        # An inexact run's result depends on its layout, so it only repeats runs with the same layout.
        inexact = None if run.summary.get("exact") else (frozen(layout(run)), str(run.summary.get("inexact_because")))
        return frozen(settings | {key: None}), inexact

    for family in grouped((run for run in runs if run.finished and run.settings.get(key) is not None), family_of):
        repeats = grouped(family, lambda run: run.settings[key])
        if len(repeats) > 1 and not _has_changed_rows(family):
            names = [name for name in metric_names([family[0].metrics]) if all(name in run.metrics for run in family)]
            metrics = {
                name: spread([spread([run.metrics[name] for run in group])["mean"] for group in repeats])
                for name in names
            }
            values = [group[0].settings[key] for group in repeats]
            found.append({"runs": [run.name for run in family], over: values, "metrics": metrics})
    return found
