"""The comparison as plain data, from which the text, the JSON, the CSV and the page are all made."""

from collections.abc import Sequence
from typing import Any

from runner.compare.answer import answer
from runner.compare.experiments import Group, differing, frozen, grouped, layout
from runner.compare.explain import difference, unfinished
from runner.compare.results import TO_TARGET, Results
from runner.compare.runs import ComparedRun
from runner.compare.settings import families, metric_names
from runner.contracts import Config
from runner.records.checks.facts import differing_sources
from runner.text import counted, first_few, shown


def compare(results: Results) -> Config:
    """Compare two or more runs. The result is what --json writes."""
    runs = results.runs
    groups = grouped(runs, lambda run: frozen(run.settings))
    experiments = [_experiment(f"E{number}", group) for number, group in enumerate(groups, 1)]
    settings = differing([group[0].settings for group in groups])
    ids = {run: experiment["id"] for experiment, group in zip(experiments, groups, strict=True) for run in group}
    names = {run: setting.name for setting in results.settings for run in setting.runs}
    header, rows = results.table()
    verdict = "different_experiments" if len(groups) > 1 else experiments[0]["verdict"]
    return {
        "verdict": verdict,
        "headline": _headline(verdict, runs, experiments, list(settings)),
        "answer": answer(results),
        "results": [dict(zip(header, row, strict=True)) for row in rows],
        "settings": settings,
        "layout": differing([layout(run) for run in runs]),
        "sources": differing_sources([run.summary for run in runs]),
        "experiments": experiments,
        "seeds": families(runs, "seeds"),
        "folds": families(runs, "folds"),
        "runs": [_row(run, ids[run]) | {"setting": names[run], **results.to_target(run)} for run in runs],
    }


def _experiment(name: str, group: Group) -> Config:
    """Explain each distinct result of an experiment against one reference run: finished and exact, if possible."""
    reference = min(group, key=lambda run: (not run.finished, not run.summary.get("exact")))
    ordered = sorted(group, key=lambda run: run is not reference)
    # Each unfinished run is a group of its own.
    results = grouped(ordered, lambda run: run.summary["fingerprint"] if run.finished else run)
    verdict = "identical" if len(results) == 1 else "other_result"
    return {
        "id": name,
        "runs": [run.name for run in group],
        "verdict": verdict if len(group) > 1 else None,
        "identical": [[run.name for run in same] for same in results if len(same) > 1],
        "differences": [difference(reference, same[0]) for same in results[1:]],
        "unfinished": [unfinished(run) for run in group if not run.finished],
    }


def _headline(verdict: str, runs: Sequence[ComparedRun], experiments: list[Config], keys: list[str]) -> str:
    if verdict == "different_experiments":
        subject = f"{len(runs)} runs of {len(experiments)} experiments" if len(runs) > len(experiments) else "the runs"
        return f"Different experiments: {subject} differ in {first_few(keys)}."
    if verdict == "identical":
        return f"Identical: {len(runs)} runs of one experiment have the same weights, {runs[0].summary['fingerprint']}."
    parts = []
    if (results := len({run.summary["fingerprint"] for run in runs if run.finished})) > 1:
        parts.append(f"{results} different sets of weights")
    if pending := sum(not run.finished for run in runs):
        parts.append(f"{counted(pending, 'run')} of {len(runs)} did not finish")
    return f"Same experiment, different result: {', and '.join(parts)}."


def _row(run: ComparedRun, experiment: str) -> Config:
    summary, samples = run.summary, run.reached("samples")
    seconds = summary.get("seconds") or None
    return {
        "name": run.name,
        "folder": str(run.path),
        "experiment": experiment,
        "status": summary.get("status"),
        "strategy": layout(run)["strategy"],
        "replicas": summary.get("replicas"),
        "batch": summary["global_batch"],
        "rate": summary["lr"],
        "updates": run.reached("step"),
        "rows_seen": samples,
        "metrics": run.metrics,
        "seconds": seconds,
        "rows_per_second": samples / seconds if seconds else None,
        "fingerprint": summary.get("fingerprint"),
    }


def run_table(comparison: Config, with_settings: bool = False) -> tuple[list[str], list[list[Any]]]:
    """A header and one row for each run. A value that a run lacks is None."""
    runs = comparison["runs"]
    before = ["name", "experiment", "status", "strategy", "replicas", "batch", "rate", "updates", "rows_seen"]
    metrics = metric_names(run["metrics"] for run in runs)
    after = ["seconds", "rows_per_second", "fingerprint", "setting"]
    after += [key for key in TO_TARGET if key in runs[0]]
    settings = comparison["settings"] if with_settings else {}
    position = {experiment["id"]: index for index, experiment in enumerate(comparison["experiments"])}
    rows = [
        [
            *(run[key] for key in before),
            *(run["metrics"].get(key) for key in metrics),
            *(run[key] for key in after),
            *(shown(values[position[run["experiment"]]]) for values in settings.values()),
        ]
        for run in runs
    ]
    return [*before, *metrics, *after, *settings], rows
