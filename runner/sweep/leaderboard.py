"""The table with which a sweep ends: its jobs, best first."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from runner.contracts import Config
from runner.records.checks.facts import differing_sources, listed
from runner.records.tables import write_table
from runner.records.terminal.console import Console
from runner.records.tracker import Tracker, run_info
from runner.sweep.jobs import NOT_STARTED, Entry
from runner.sweep.means import means_table
from runner.text import number, shown_path, table

TABLE = "sweep.csv"
MEANS = "means.csv"
MOST_UNSTARTED_SHOWN = 10


def show(
    entries: Sequence[Entry],
    families: Sequence[Config],
    sweep_folder: str,
    console: Console,
    hurried: Callable[[], bool],
) -> None:
    """Print the table, write it to the sweep's folder and give it to the logger. `families` are for `means_table`."""
    metric, higher_is_better = _criterion([entry.summary for entry in entries])
    ranked = sorted(entries, key=lambda entry: _place(entry.summary, metric, higher_is_better))
    header, rows = _table(ranked, metric)
    folder = Path(sweep_folder).absolute()
    cells = [[_cell(value) for value in row] for row in rows]
    started = [row for row, entry in zip(cells, ranked, strict=True) if entry.ended or entry.fault]
    if (unstarted := len(cells) - len(started)) > MOST_UNSTARTED_SHOWN:
        console.say(f"\n{table([header, *started])}\n{unstarted:,} jobs were {NOT_STARTED}.")
    else:
        console.say(f"\n{table([header, *cells])}")
    if families:
        titles, means = means_table(families, entries, header[3:-1], higher_is_better)
        console.say(f"\n{table([titles, *([_cell(value) for value in row] for row in means)])}")
        write_table(folder / MEANS, titles, means)
    for entry in entries:
        if error := entry.summary.get("error"):
            lines = error.splitlines()
            console.say(f"Job {entry.number} failed: {lines[-1] if 'Traceback' in error else lines[0]}")
    if files := differing_sources([entry.summary for entry in entries]):
        console.warn(
            f"Warning: the jobs ran different code, in {listed(list(files))}.\n"
            "To rank them by their settings alone, run the sweep again in a new folder."
        )
    console.say(f"The sweep is in {shown_path(folder)}. For more, give that folder to: python -m runner compare")
    write_table(folder / TABLE, header, rows)
    ended = (entry.ended for entry in ranked if entry.ended)
    recorded = (one for one in ended if "id" in one.summary and Path(one.job.folder).is_dir())
    if best := next(recorded, None):
        run = run_info(best.job, best.summary, Path(best.job.folder))
        if line := Tracker(run.config["logger"], console.warn).publish_table(run, header, rows, hurried):
            console.say(line)


def _place(summary: Config, metric: str, higher_is_better: bool) -> tuple[bool, float]:
    """A key that sorts finished jobs first, and then by the metric. Those without a value come last."""
    unfinished, value = summary.get("status") != "finished", summary.get("metrics", {}).get(metric)
    if not isinstance(value, int | float) or math.isnan(value):
        return unfinished, math.inf
    return unfinished, -value if higher_is_better else value


def _table(entries: Sequence[Entry], metric: str) -> tuple[list[str], list[list[Any]]]:
    """A header and rows, with the metric and its counterpart on the test rows if any job has them."""
    recorded = {name for entry in entries for name in entry.summary.get("metrics", {})}
    columns = [name for name in dict.fromkeys([metric, metric.replace("val/", "test/")]) if name in recorded]
    rows = []
    for entry in entries:
        summary = entry.summary
        values = [summary.get("metrics", {}).get(name) for name in columns]
        status = summary.get("status", "failed")
        rows.append([entry.number, entry.name, status, *values, summary.get("fingerprint")])
    return ["job", "name", "status", *columns, "fingerprint"], rows


def _criterion(summaries: Sequence[Config]) -> tuple[str, bool]:
    """The monitored metric, or the test loss where the data has no validation rows."""
    for summary in summaries:
        if (monitor := summary.get("monitor")) and monitor["name"] in summary.get("metrics", {}):
            return monitor["name"], monitor["higher_is_better"]
    return "test/loss", False


def _cell(value: Any) -> str:
    if value is None:
        return ""
    return number(value) if isinstance(value, float) else str(value)
