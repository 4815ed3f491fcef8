"""The table with which a sweep ends: its jobs, best first."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.contracts import Config
from runner.records import report
from runner.records.console import Console
from runner.records.run import run_info
from runner.records.tables import write_table
from runner.records.tracker import Tracker, sweep_group
from runner.sweep.jobs import Entry

TABLE = "sweep.csv"


def show(entries: Sequence[Entry], console: Console) -> None:
    unstarted: Config = {"status": "not started"}
    summaries = {entry.number: entry.ended.summary if entry.ended else unstarted for entry in entries}
    metric, higher_is_better = _criterion(list(summaries.values()))
    columns = list(dict.fromkeys([metric, metric.replace("val/", "test/")]))
    columns = [name for name in columns if any(name in summary.get("metrics", {}) for summary in summaries.values())]

    def place(entry: Entry) -> tuple[bool, float]:
        summary = summaries[entry.number]
        value = summary.get("metrics", {}).get(metric)
        known = isinstance(value, int | float) and not math.isnan(value)
        return summary.get("status") != "finished", (-value if higher_is_better else value) if known else math.inf

    ranked = sorted(entries, key=place)
    header = ["job", "name", "status", *columns, "fingerprint"]
    rows = []
    for entry in ranked:
        summary = summaries[entry.number]
        values = [summary.get("metrics", {}).get(name) for name in columns]
        rows.append(
            [entry.number, entry.job.name, summary.get("status", "failed"), *values, summary.get("fingerprint")]
        )
    folder = Path(entries[0].job.sweep or ".").absolute()
    console.say(f"\n{report.table([header, *([_cell(value) for value in row] for row in rows)])}")
    for entry in entries:
        if error := summaries[entry.number].get("error"):
            lines = error.splitlines()
            console.say(f"Job {entry.number} failed: {lines[-1] if 'Traceback' in error else lines[0]}")
    console.say(f"The sweep is in {report.shown_path(folder)}. For more, give that folder to: python -m runner compare")
    write_table(folder / TABLE, header, rows)
    recorded = (entry for entry in ranked if "id" in summaries[entry.number] and Path(entry.job.folder).is_dir())
    if first := next(recorded, None):
        best = run_info(first.job, summaries[first.number], Path(first.job.folder))
        tracker = Tracker(best.config["logger"], console.warn)
        if line := tracker.publish_table(folder, sweep_group(folder), header, rows, run=best):
            console.say(line)


def _criterion(summaries: Sequence[Config]) -> tuple[str, bool]:
    """The monitored metric, or the test loss where the data has no validation rows."""
    for summary in summaries:
        if (monitor := summary.get("monitor")) and monitor["name"] in summary.get("metrics", {}):
            return monitor["name"], monitor["higher_is_better"]
    return "test/loss", False


def _cell(value: Any) -> str:
    return "" if value is None else report.number(value) if isinstance(value, float) else str(value)
