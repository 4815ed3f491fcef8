"""The results table, with one row for each setting. Both `compare` and the end of a sweep show it."""

import math
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

from runner.compare.experiments import fill_gaps, grouped
from runner.compare.runs import ComparedRun
from runner.compare.settings import Setting, metric_names, settings_of, spread
from runner.config.identity import ARITHMETIC_KEYS, REPEATS, is_layout
from runner.contracts import Config
from runner.errors import InputError, suggest

TO_TARGET = ("steps_to_target", "seconds_to_target")
TARGET = re.compile(r"(.+?)([<>]?)=([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)")


class Criterion(NamedTuple):
    """The metric by which runs are ranked, and its direction."""

    metric: str
    higher_is_better: bool

    @classmethod
    def of(cls, summaries: Sequence[Config]) -> "Criterion":
        """The monitored metric, or the test loss where the data has no validation rows."""
        for summary in sorted(summaries, key=lambda summary: not summary.get("metrics")):
            monitor = summary.get("monitor") or {}
            if monitor.get("name") in (summary.get("metrics") or [(summary.get("best") or {}).get("metric", "")]):
                return cls(monitor["name"], monitor["higher_is_better"])
        return cls("test/loss", False)

    @property
    def shown(self) -> list[str]:
        """The metric, and its counterpart on the test rows."""
        return list(dict.fromkeys([self.metric, self.metric.replace("val/", "test/")]))

    def cost(self, value: float | None) -> float:
        """A sort key for a score: lower is better, and a missing or non-finite value is worst."""
        if value is None or not math.isfinite(value):
            return math.inf
        return -value if self.higher_is_better else value


@dataclass(eq=False)
class Row(Setting):
    counted: list[ComparedRun]
    """Its finished runs with a finite score. Runs with the same fingerprint count once."""
    failed: int
    metrics: dict[str, Config]
    """The "mean" and "std" of each metric."""
    times: Config = field(default_factory=dict)

    @property
    def failed_share(self) -> float:
        return self.failed / len(self.runs)

    @property
    def over(self) -> str:
        """What its runs vary in: seeds, folds, both, or just "runs"."""
        varying = [name for name, key in REPEATS.items() if len({run.settings.get(key) for run in self.counted}) > 1]
        return " and ".join(varying) or "runs"

    @cached_property
    def outcome(self) -> object:
        """Equal for settings that gave the same weights and scores."""
        results = frozenset((run.summary["fingerprint"], str(run.metrics)) for run in self.counted)
        return (results, self.failed) if results else self


class Results:
    def __init__(self, runs: Sequence[ComparedRun], weights: str = "final", target: str | None = None) -> None:
        """With `weights="best"`, each run's metrics are replaced by those of its best validation."""
        self.runs, self.weights = runs, weights
        self.criterion = Criterion.of([run.summary for run in runs])
        fill_gaps([run for run in runs if run.written])
        if weights == "best":
            _score_at_best(runs)
        rows = [self._row(setting) for setting in settings_of(runs)]
        self.settings = sorted(rows, key=self._rank)
        self.scored = [row for row in self.settings if self.score(row)["mean"] is not None]
        self.keys = list(rows[0].labels)
        names = metric_names(run.metrics for row in rows for run in row.counted)
        self.metrics = sorted(names, key=lambda name: (name != self.criterion.metric, name not in self.criterion.shown))
        self.target = self._parse_target(target) if target else None
        self.layouts = self._add_speeds()
        if self.target:
            for row in rows:
                reached = [found for found in map(self.to_target, row.counted) if found[TO_TARGET[0]] is not None]
                row.times["reached"] = len(reached)
                row.times |= {key: spread([found[key] for found in reached])["mean"] for key in TO_TARGET}
        self.times = list({key: None for row in rows for key in row.times})

    def table(self, metrics: Container[str] | None = None) -> tuple[list[str], list[list[Any]]]:
        """A header and rows, best first. A value that a setting lacks is None."""
        parts = [(name, part) for name in self.metrics if not metrics or name in metrics for part in ("mean", "std")]
        rows = [
            [
                *row.labels.values(),
                len(row.counted),
                row.failed,
                *(row.metrics.get(name, {}).get(part) for name, part in parts),
                *map(row.times.get, self.times),
            ]
            for row in self.settings
        ]
        return [*self.keys, "count", "failed", *map(" ".join, parts), *self.times], rows

    def score(self, row: Row) -> Config:
        return row.metrics.get(self.criterion.metric, spread([]))

    def to_target(self, run: ComparedRun) -> Config:
        """The step and the seconds at which the run first met the target."""
        if not self.target:
            return {}
        goal, value = self.target
        met = (record for record in run.history(goal.metric) if goal.cost(record[goal.metric]) <= goal.cost(value))
        return dict(zip(TO_TARGET, map(next(met, {}).get, ("step", "seconds")), strict=True))

    def _row(self, setting: Setting) -> Row:
        finished = [run for run in setting.runs if run.finished]
        scored = [run for run in finished if self.criterion.cost(run.metrics.get(self.criterion.metric, 0)) < math.inf]
        failed = len(finished) - len(scored) + sum(run.summary.get("status") == "failed" for run in setting.runs)
        distinct = grouped(scored, lambda run: (run.summary["fingerprint"], run.settings.get(REPEATS["folds"])))
        counted = [same[0] for same in distinct]
        scores = [run.metrics for run in counted]
        metrics = {name: spread([one.get(name) for one in scores]) for name in metric_names(scores)}
        return Row(setting.labels, setting.runs, counted, failed, metrics)

    def _rank(self, row: Row) -> tuple[float, ...]:
        """Rank by failures before the mean, since the mean of the survivors flatters.

        Among pruned settings, the longest wins.
        """
        cost = self.criterion.cost(self.score(row)["mean"])
        done = max(run.summary.get("steps", 0) / (run.summary.get("total_steps") or 1) for run in row.runs)
        return cost == math.inf, row.failed_share, cost, 0 if row.counted else -done

    def _add_speeds(self) -> list[list[Row]]:
        """Add speeds to settings that differ only in layout.

        Returns those sets, each with its smallest layout first.
        """
        trained = [key for key in self.keys if not is_placement(key)]
        timed = {row: [run for run in row.runs if run.finished and run.summary.get("seconds")] for row in self.settings}
        alike = grouped(filter(timed.get, timed), lambda row: tuple(row.labels[key] for key in trained))
        for rows in (layouts := [rows for rows in alike if len(rows) > 1]):
            speeds = {row: fmean(run.summary["samples"] / run.summary["seconds"] for run in timed[row]) for row in rows}
            replicas = {row: timed[row][0].summary["replicas"] for row in rows}
            rows.sort(key=lambda row: (replicas[row], row.runs[0].typed["strategy"] != "single", row.name))
            base = rows[0]
            for row in rows:
                speedup = speeds[row] / speeds[base] if speeds[base] else None
                row.times = {
                    "replicas": replicas[row],
                    "rows_per_second": speeds[row],
                    "speedup": speedup,
                    "efficiency": speedup and speedup * replicas[base] / replicas[row],
                    "waiting_share": spread(list(map(_waiting_share, timed[row])))["mean"],
                }
        return layouts

    def _parse_target(self, typed: str) -> tuple[Criterion, float]:
        if not (match := TARGET.fullmatch(typed)):
            raise InputError(f"--target {typed} is not valid. Give a metric and a number, as in val/accuracy=0.9.")
        metric, sign, value = match.groups()
        if not any(run.history(metric) for run in self.runs):
            logged = {key for run in self.runs for record in run.records.values() for key in record}
            raise InputError(f"--target {typed}: no run has logged {metric}. {suggest(metric, logged)}")
        if sign or metric in ("train/loss", "val/loss"):
            return Criterion(metric, sign == ">"), float(value)
        if metric == self.criterion.metric:
            return self.criterion, float(value)
        # Assume that the best setting has improved it.
        histories = [run.history(metric) for run in self.settings[0].runs]
        changes = {history[-1][metric] > history[0][metric] for history in histories if len(history) > 1}
        if len(changes) != 1:
            raise InputError(
                f"--target {typed}: the runs do not show whether {metric} should rise or fall.\n"
                f"Write '{metric}>={value}' or '{metric}<={value}'."
            )
        return Criterion(metric, changes.pop()), float(value)


def is_placement(key: str) -> bool:
    """Whether a key says how a run is computed. The data's paths are layout too, but may name other data."""
    return key in ARITHMETIC_KEYS or (is_layout(key, {}) and not key.startswith("data."))


def _score_at_best(runs: Sequence[ComparedRun]) -> None:
    """Score each run at its best validation. Test metrics are dropped, since only the final weights are tested."""
    if not any(run.summary.get("best") for run in runs):
        raise InputError("--weights best needs runs that have validated, and these have not. Leave it out.")
    for run in (run for run in runs if run.finished):
        best = run.summary.get("best") or {}
        record = run.records.get(best.get("step", 0), {})
        run.metrics = {name: record[name] for name in run.metrics if name in record}
        if monitor := best.get("metric") or (run.summary.get("monitor") or {}).get("name"):
            run.metrics[monitor] = best.get("value")


def _waiting_share(run: ComparedRun) -> float | None:
    """The run's mean waiting share, with each record weighted by the time since the previous one."""
    records = [{"seconds": 0.0}, *run.history("waiting_share")]
    waited = sum(now["waiting_share"] * (now["seconds"] - then["seconds"]) for then, now in pairwise(records))
    return waited / records[-1]["seconds"] if records[-1]["seconds"] else None
