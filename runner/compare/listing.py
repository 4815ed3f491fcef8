"""The table of the `runs` command, with filtering and sorting. It is built from summaries, which are quick to read."""

import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from runner.config.identity import flattened
from runner.contracts import Config
from runner.errors import InputError, suggest
from runner.records.folder import FORMAT, read_config, read_summary
from runner.records.summary import overrides_in_force
from runner.text import number, shown, shown_path

FACTS = ("created", "status", "fingerprint", "id", "experiment_hash", "exact", "steps", "seconds", "replicas")
TESTS: dict[str, Callable[[Any, Any], bool]] = {
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}
CONDITION = re.compile(rf"\s*([^=!<>]+?)\s*({'|'.join(TESTS)})=?\s*(.*)")
MISSING: Any = object()


class ListedRun:
    """One run in the table. The constructor raises OSError, TypeError or ValueError if the summary is unreadable."""

    def __init__(self, path: Path) -> None:
        self.path, summary = path, read_summary(path)
        try:
            if summary["format"] > FORMAT:
                raise ValueError(f"its format {summary['format']} needs a newer Lockstep")
            self.overrides = overrides_in_force(summary)
            self.metrics = {name: value for name, value in summary["metrics"].items() if not isinstance(value, list)}
            monitor = (summary.get("monitor") or {}).get("name")
            self.monitor = next((name for name in (monitor, "test/loss") if name in self.metrics), None)
            facts = {"folder": shown_path(path), **{key: summary.get(key) for key in FACTS}}
            self.values: Config = {**summary.get("settings", {}), **summary["choices"], **self.metrics, **facts}
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"it is not a run's summary ({error!r})") from error

    def value(self, key: str) -> Any:
        """A fact, a metric, a group's choice or a setting, or else MISSING."""
        if key in self.values or "/" in key:
            return self.values.get(key, MISSING)
        return self.config.get(key, MISSING)

    @cached_property
    def config(self) -> Config:
        """YAML is slow to parse, so this is read only for a key that the summary lacks."""
        with suppress(OSError, TypeError, ValueError, yaml.YAMLError):
            return flattened(read_config(self.path))
        return {}


def selected(runs: Sequence[ListedRun], conditions: Sequence[str]) -> list[ListedRun]:
    """The runs that meet all conditions. A run that lacks a key meets only != on it."""
    kept = list(runs)
    for condition in conditions:
        if not (match := CONDITION.fullmatch(condition)):
            raise InputError(f"--where {condition} is not a condition. Write it like model=cnn or 'val/accuracy>0.9'.")
        key, sign, wanted = match.groups()
        _check_key(runs, key, f"--where {condition}")
        kept = [run for run in kept if _meets(run.value(key), sign, wanted)]
    return kept


def _meets(value: Any, sign: str, wanted: str) -> bool:
    if value is MISSING or (value is None and sign not in ("=", "!=")):
        return sign == "!="
    if _is_number(value):
        with suppress(ValueError):  # An integer is kept whole, since a float cannot hold every seed.
            return TESTS[sign](value, int(wanted) if wanted.isdigit() else float(wanted))
    return TESTS[sign](shown(value), wanted)


def ordered(runs: Sequence[ListedRun], key: str, reverse: bool, among: Sequence[ListedRun]) -> list[ListedRun]:
    """Sort by `key`, with runs that lack it last in either direction. Some run in `among` must have the key."""
    _check_key(among, key, f"--sort {key}")

    def place(run: ListedRun) -> tuple[bool, Any]:
        value = run.value(key)
        return (False, value) if _is_number(value) else (True, shown(value))

    known = [run for run in runs if run.value(key) not in (MISSING, None)]
    return sorted(known, key=place, reverse=reverse) + [run for run in runs if run.value(key) in (MISSING, None)]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _check_key(runs: Sequence[ListedRun], key: str, option: str) -> None:
    if all(run.value(key) is MISSING for run in runs):
        keys = {name for run in runs for name in run.values} | runs[0].config.keys()
        raise InputError(f"{option}: no run has {key}. {suggest(key, (one for one in keys if '_target_' not in one))}")


def shared_overrides(runs: Sequence[ListedRun]) -> list[str]:
    return [item for item in runs[0].overrides if all(item in run.overrides for run in runs)] if runs else []


def run_table(runs: Sequence[ListedRun], keys: Sequence[str]) -> tuple[list[str], list[list[Any]]]:
    """A header and a row for each run. The metrics among `keys` are shown beside the monitored ones."""
    shared = shared_overrides(runs)
    metrics = list(dict.fromkeys([*(run.monitor for run in runs if run.monitor), *(k for k in keys if "/" in k)]))
    rows = [
        [
            *(run.values[key] for key in ("folder", "created", "status")),
            " ".join(item for item in run.overrides if item not in shared),
            *(run.metrics.get(name) for name in metrics),
            run.values["fingerprint"],
        ]
        for run in runs
    ]
    return ["folder", "created", "status", "overrides", *metrics, "fingerprint"], rows


def cell(value: Any) -> str:
    if value is None:
        return ""
    return number(value) if isinstance(value, float) else str(value)


def as_data(run: ListedRun) -> Config:
    facts = {key: run.values[key] for key in FACTS}
    more = {"overrides": run.overrides, "monitor": run.monitor, "metrics": run.metrics}
    return {"folder": str(run.path.absolute()), **facts, **more}


def key_in(condition: str) -> str:
    return match[1] if (match := CONDITION.fullmatch(condition)) else condition
