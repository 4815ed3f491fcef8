"""Finding the runs in run and sweep folders, and reading them."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path

from runner.config.identity import flattened, key_of, resolved_experiment
from runner.contracts import Config
from runner.errors import InputError
from runner.records.folder import CONFIG, METRICS, SUMMARY, StoredRun, runs_below
from runner.records.metrics import damage, lines
from runner.records.remote.fetching import fetched
from runner.records.summary import overrides_in_force
from runner.text import shown, url_of


@dataclass
class Typed:
    """A run's or a job's values, as the user typed them."""

    overrides: Sequence[str]
    choices: Config = field(default_factory=dict)
    config: Config = field(default_factory=dict)

    @cached_property
    def values(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for item in self.overrides:
            key, text = key_of(item), "null" if item.startswith("~") else item.partition("=")[2]
            text = text.lower() if text in ("True", "False") else text  # As Hydra's sweepers spell them.
            found[key] = f"{found[key]} {text}" if key in found and text.startswith("{") else text
        return found

    def __getitem__(self, key: str) -> str:
        """The typed text for a key, or else its config value as it would be typed. Empty if there is no such key."""
        if key in self.values or self.choices.get(key):
            return self.values.get(key) or self.choices.get(key) or ""
        node = self.config
        for name in key.split("."):
            if not isinstance(node, dict) or name not in node:
                return ""
            node = node[name]
        return shown(node or None) if isinstance(node, dict) else shown(node)

    def differs_from(self, other: "Typed") -> list[str]:
        """The keys that were typed for either of the two, and whose values differ."""
        return [key for key in self.values | other.values if meaning(self[key]) != meaning(other[key])]


def meaning(text: str) -> int | float | str:
    """Parse typed text, so that two spellings of one value, such as 1e-3 and 0.001, are equal."""
    try:
        return int(text) if text.isdigit() else float(text) if text[-1:].isdigit() else text.strip("'\"")
    except ValueError:
        return text


@dataclass(eq=False)
class ComparedRun:
    """A stored run, with the views of it that a comparison needs."""

    name: str
    path: Path
    summary: Config
    typed: Typed
    written: Config = field(default_factory=dict)
    """The config, by dotted key."""
    settings: Config = field(default_factory=dict)
    """The experiment in resolved values, by dotted key."""
    metrics: Config = field(default_factory=dict)
    """Its scores. One that is not finite is None."""
    warnings: list[str] = field(default_factory=list)
    """Complete once `records` has been read."""

    @property
    def finished(self) -> bool:
        return self.summary.get("status") == "finished" and bool(self.summary.get("fingerprint"))

    @cached_property
    def records(self) -> dict[int, Config]:
        """The lines of metrics.jsonl, by step. They are most of a run's bytes, and so are read only when needed."""
        path = self.path / METRICS
        try:
            logged = list(lines(path))
        except OSError as error:
            self.warnings.append(f"{path} cannot be read: {error.strerror}.")
            return {}
        if lost := [line.number for line in logged if not line.record]:
            self.warnings.append(damage(path, lost))
        return {line.record["step"]: line.record for line in logged if line.record}

    def history(self, key: str) -> list[Config]:
        """The records in which `key` is a number."""
        return [record for record in self.records.values() if type(record.get(key)) in (int, float)]

    def reached(self, key: str) -> int:
        """The last "step" or "samples". The summary of a running or killed run lags behind its log."""
        logged = self.records[max(self.records)].get(key, 0) if not self.finished and self.records else 0
        return max(logged, self.summary.get("steps" if key == "step" else key, 0))


def load(folders: Sequence[str | Path], warn: Callable[[str], None] | None = None) -> list[ComparedRun]:
    """Read each run once, in the order given, and give each a unique name.

    With `warn`, a run that cannot be read is skipped with a warning. Without it, that is an error.
    """

    def leave_out(reason: object) -> None:
        if not warn:
            raise InputError(str(reason))
        warn(f"Warning: a run is left out. {str(reason).splitlines()[0]}")

    paths: dict[str, Path] = {}
    for folder in folders:
        top = fetched(folder, "compare")
        is_parent = os.path.isdir(top) and not os.path.isfile(top / SUMMARY)
        for path in (list(runs_below(top, leave_out)) if is_parent else []) or [top]:
            paths.setdefault(os.path.realpath(path), path)
    runs = []
    for path in paths.values():
        try:
            runs.append(_read(StoredRun(path, url_of(path) or str(path))))
        except InputError as error:
            if not os.path.isfile(path / SUMMARY):  # It is not a run at all.
                raise
            leave_out(error)
    for run, name in zip(runs, _names(runs) if runs else (), strict=True):
        run.name = name
    return runs


def _names(runs: Sequence[ComparedRun]) -> list[str]:
    shared = len(Path(os.path.commonpath({run.path.parent for run in runs})).parts)
    paths = [run.path.parts[shared:] for run in runs]
    # A folder and its parent say enough, unless it takes more to tell the runs apart.
    depth = next(depth for depth in count(2) if len({parts[-depth:] for parts in paths}) == len(paths))
    places = ["/".join(parts[-depth:]) for parts in paths]
    places = [f"job {place}" if place.isdigit() else place for place in places]
    chosen = [str(run.written.get("logger.name") or place) for run, place in zip(runs, places, strict=True)]
    uses = Counter(chosen)
    return [name if uses[name] == 1 else f"{name} ({place})" for name, place in zip(chosen, places, strict=True)]


def _read(run: StoredRun) -> ComparedRun:
    summary, config = run.summary, run.config
    try:
        typed = Typed(overrides_in_force(summary), dict(summary["choices"]), config)
        metrics = {key: value for key, value in summary["metrics"].items() if isinstance(value, int | float | None)}
        settings = resolved_experiment(config, summary)
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"The {SUMMARY} or {CONFIG} of {run.shown} is incomplete: {error!r}.\nRestore it.") from error
    return ComparedRun(run.shown, run.path, summary, typed, flattened(config), settings, metrics)
