"""The tables shown at the end of a sweep: its jobs and then its settings, best first."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.compare.answer import answer
from runner.compare.listing import cell
from runner.compare.results import Criterion, Results
from runner.compare.runs import ComparedRun, Typed, load
from runner.compare.text import results_text
from runner.files import ours
from runner.records.checks.facts import differing_sources, listed
from runner.records.folder import SUMMARY
from runner.records.outputs import write_table
from runner.records.terminal.console import Console
from runner.records.tracker import Tracker, run_info
from runner.sweep.jobs import NOT_STARTED, Entry, Sweep
from runner.text import program, shown_path, table

TABLE = "sweep.csv"
MEANS = "means.csv"
MAX_UNSTARTED_SHOWN = 10


def show(sweep: Sweep, console: Console) -> None:
    """Print the tables, write them to the sweep's folder, and give that of the jobs to the logger."""
    entries, folder = sweep.entries, Path(sweep.folder).absolute()
    criterion = Criterion.of([entry.summary for entry in entries])

    def rank(entry: Entry) -> tuple[bool, float, int]:
        summary = entry.summary
        cost = criterion.cost(summary.get("metrics", {}).get(criterion.metric))
        return summary.get("status") != "finished", cost, -summary.get("steps", 0) * (summary.get("status") == "pruned")

    ranked = sorted(entries, key=rank)
    header, rows = _table(ranked, criterion)
    cells = [list(map(cell, row)) for row in rows]
    started = [row for row, entry in zip(cells, ranked, strict=True) if entry.ended or entry.fault]
    if (unstarted := len(cells) - len(started)) > MAX_UNSTARTED_SHOWN:
        console.say(f"\n{table([header, *started])}\n{unstarted:,} jobs were {NOT_STARTED}.")
    else:
        console.say(f"\n{table([header, *cells])}")
    for entry in entries:
        if error := entry.summary.get("error"):
            lines = error.splitlines()
            console.say(f"Job {entry.number} failed: {lines[-1] if 'Traceback' in error else lines[0]}")
    write_table(ours(folder / TABLE), header, rows)
    if not sweep.interruption.number:
        _show_settings(sweep, folder, console)
    if files := differing_sources([entry.summary for entry in entries]):
        console.warn(
            f"Warning: the jobs ran different code, in {listed(list(files))}.\n"
            "To rank them by their settings alone, run the sweep again in a new folder."
        )
    console.say(f"The sweep is in {shown_path(folder)}. For more, give that folder to: {program()} compare")
    ended = (entry.ended for entry in ranked if entry.ended)
    if best := next((one for one in ended if "id" in one.summary and Path(one.job.folder).is_dir()), None):
        run = run_info(best.job, best.summary, Path(best.job.folder))
        tracker = Tracker(run.config["logger"], console.warn)
        if line := tracker.publish_table(run, header, rows, lambda: sweep.interruption.urgent):
            console.say(line)


def has_table(folder: Path) -> bool:
    """Whether the folder holds a sweep's table. Optuna's sweeper writes no multirun.yaml to recognise it by."""
    return (folder / TABLE).is_file() and (folder / TABLE).read_bytes().startswith(b"job,name,status,")


def _table(entries: Sequence[Entry], criterion: Criterion) -> tuple[list[str], list[list[Any]]]:
    recorded = {name for entry in entries for name in entry.summary.get("metrics", {})}
    columns = [name for name in criterion.shown if name in recorded]
    rows = []
    for entry in entries:
        summary = entry.summary
        values = [summary.get("metrics", {}).get(name) for name in columns]
        rows.append([entry.number, entry.name, summary.get("status", "failed"), *values, summary.get("fingerprint")])
    return ["job", "name", "status", *columns, "fingerprint"], rows


def _show_settings(sweep: Sweep, folder: Path, console: Console) -> None:
    """Show the results of all runs in the sweep's folder, as `compare` does. A job without a run counts as failed."""
    recorded = {entry: entry.folder for entry in sweep.entries if entry.folder and Path(entry.folder, SUMMARY).exists()}
    runs = load([*recorded.values(), *(run.path for run in sweep.folders.stored)], console.warn)
    runs += [
        ComparedRun(entry.name, folder, entry.summary, Typed(entry.overrides))
        for entry in sweep.entries
        if entry not in recorded and entry.summary.get("status") == "failed"
    ]
    if len(runs) < 2:
        return
    results = Results(runs)
    header, rows = results.table()
    named = ([setting.name, setting.over, *row] for setting, row in zip(results.settings, rows, strict=True))
    write_table(ours(folder / MEANS), ["jobs", "over", *header], named)
    adds_to_the_jobs = results.times or len(rows) != len(sweep.entries)
    console.say("\n" + (results_text(results) if adds_to_the_jobs else "\n".join(answer(results))) + "\n")
