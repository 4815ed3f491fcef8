"""Formatting a comparison as sentences and tables, for the terminal, the HTML page, Markdown and LaTeX."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.compare.answer import answer, mean_and_spread
from runner.compare.comparison import run_table
from runner.compare.experiments import grouped
from runner.compare.results import Results
from runner.compare.settings import name_of, shared_labels
from runner.config.identity import REPEATS
from runner.contracts import Config
from runner.records.checks.facts import listed
from runner.records.outputs import write_output, write_table
from runner.text import counted, first_few, shown, table

Table = list[list[str]]

TABLE_SUFFIXES = (".csv", ".md", ".tex")
MAX_DETAILED_RUNS = 8
MAX_PRINTED_SETTINGS = 30
MAX_PRINTED_METRICS = 4
HEADINGS = {"name": "run", "rows_per_second": "rows/s", "speedup": "speed-up", "waiting_share": "waiting"}
RATIOS = {"speedup": "{:.2f}×", "efficiency": "{:.0%}", "waiting_share": "{:.0%}"}
SPELT = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}
LATEX = {ord(sign): f"\\text{name}{{}}" for sign, name in SPELT.items()} | {
    ord(sign): f"\\{sign}" for sign in "&%$#_{}"
}


def as_text(comparison: Config, results: Results) -> str:
    parts = [printable(comparison["headline"]), results_text(results)]
    if len(results.runs) > MAX_DETAILED_RUNS:
        lines = [*verdicts(comparison, results), "For each run's details, add --html FILE or --csv FILE."]
        return "\n\n".join([*parts, "\n".join(map(printable, lines))])
    parts.append("\n".join(printable("  " * depth + line) for depth, line in findings(comparison)))
    runs = each_run(comparison)
    # Two tables, since one would be wider than most terminals.
    split = runs[0].index(heading("rows_seen")) + 1
    tables = [
        *side_tables(comparison, results),
        ("Runs", [row[:split] for row in runs]),
        ("Results", [[row[0], *row[split:]] for row in runs]),
    ]
    return "\n\n".join(filter(None, [*parts, *(_titled(*one) for one in tables)]))


def each_run(comparison: Config) -> Table:
    header, rows = run_table(comparison)
    return [list(map(heading, header)), *(list(map(cell, row)) for row in rows)]


def results_text(results: Results) -> str:
    tables = result_tables(results, MAX_PRINTED_METRICS)
    parts = [_titled(title, rows[: MAX_PRINTED_SETTINGS + 1]) for title, rows in tables]
    if (more := len(results.settings) - MAX_PRINTED_SETTINGS) > 0:
        parts[0] += f"\n  and {counted(more, 'more setting')}"
    return "\n\n".join(["\n".join(map(printable, answer(results))), *parts])


def result_tables(results: Results, max_metrics: int | None = None) -> list[tuple[str, Table]]:
    """The results as titled tables: one of scores and, if there are any, one of times."""
    metrics, settings = results.metrics[:max_metrics], results.settings
    scores = [
        [*row.labels.values(), cell(len(row.counted)), cell(row.failed)]
        + [mean_and_spread(row.metrics.get(name)) for name in metrics]
        for row in settings
    ]
    over = max(settings, key=lambda row: len(row.counted)).over
    title = "Settings, best first" if over == "runs" else f"Over {over}: mean ± standard deviation, best first"
    tables = [(title, [[*results.keys, "count", "failed", *metrics], *scores])]
    if results.times:
        title = "Speed, against the smallest layout" if "speedup" in results.times else "Speed"
        if results.layouts and any("worker_shares" in run.summary for run in results.runs):
            title += ". A parameter server waits while its workers compute"
        if results.target:
            goal, value = results.target
            title += f". The target is {goal.metric} {'≥' if goal.higher_is_better else '≤'} {value:g}"
        times = [[*row.labels.values(), *(_time(key, row.times.get(key)) for key in results.times)] for row in settings]
        tables.append((title, [[*results.keys, *map(heading, results.times)], *times]))
    return tables


def write_results(path: Path, results: Results) -> None:
    if path.suffix == ".csv":
        return write_table(path, *results.table())
    header, rows = results.table(results.criterion.shown)  # All metrics would fit on no page.
    cells = [list(map(printable, row)) for row in (header, *(map(_for_paper, header, row) for row in rows))]
    sides = ["l"] * len(results.keys) + ["r"] * (len(header) - len(results.keys))
    if path.suffix == ".md":
        lines = [[re.sub(r"[\\|*`<>\[\]&~$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", text) for text in row] for row in cells]
        lines.insert(1, ["---" if side == "l" else "--:" for side in sides])
        return write_output(path, "".join(f"| {' | '.join(line)} |\n" for line in lines))
    top, *body = (" & ".join(map(_latex, row)) + r" \\" for row in cells)
    parts = [rf"\begin{{tabular}}{{{''.join(sides)}}}", r"\hline", top, r"\hline", *body, r"\hline", r"\end{tabular}"]
    write_output(path, "\n".join(parts) + "\n")


def _for_paper(key: str, value: Any) -> str:
    return f"{value:.3f}" if key in RATIOS and value is not None else cell(value)


def _latex(text: str) -> str:
    """Escape a cell. A leading [ or * is guarded, since the preceding line break would take it as an option."""
    return "{}" * text.startswith(("[", "*")) + text.translate(LATEX)


def verdicts(comparison: Config, results: Results) -> list[str]:
    """Whether the runs of each experiment have equal bits, in one line for each kind of cause."""
    experiments, labels = comparison["experiments"], _labels(results)
    equal = [names for experiment in experiments for names in experiment["identical"]]
    lines = []
    if equal:
        runs, sets = counted(sum(map(len, equal)), "run"), counted(len(equal), "set")
        lines.append(f"Equal bits: {runs} share their weights with others of their experiment, in {sets}.")
    causes = [
        (found["run"], cause)
        for experiment in experiments
        for found in experiment["differences"]
        for cause in found["causes"]
    ]
    explained = {run for run, cause in causes if cause["kind"] in ("staleness", "dropped_slices")}
    causes = [(run, cause) for run, cause in causes if cause["kind"] != "inexact" or run not in explained]
    for alike in grouped(causes, lambda pair: pair[1]["kind"]):
        names = list({run: None for run, _ in alike})
        shared = name_of(shared_labels([labels[name] for name in names]))
        subject = counted(len(names), "run") + (f" with {shared}" if shared else "")
        lines.append(f"Different bits in {subject}{', for example' if len(names) > 1 else ''}: {alike[0][1]['text']}")
    if files := list(comparison["sources"]):
        lines.append(f"The runs had different code, in {listed(files)}.")
    return lines or ["No two runs share an experiment, so their bits are not compared."]


def findings(comparison: Config) -> list[tuple[int, str]]:
    """The findings within each experiment, as lines with their indentation depth."""
    if comparison["verdict"] == "identical":
        return []  # The headline says it all.
    lines = []
    for experiment in comparison["experiments"]:
        label = f"{experiment['id']}: " if len(comparison["experiments"]) > 1 else ""
        lines += [
            (0, f"{label}{', '.join(same[:-1])} and {same[-1]} are identical.") for same in experiment["identical"]
        ]
        lines += [(0, label + text) for text in experiment["unfinished"]]
        for found in experiment["differences"]:
            lines += [(0, f"{label}{found['run']} against {found['against']}:"), (1, found["text"])]
            lines += [(1, cause["text"]) for cause in found["causes"] if cause["kind"] != "unfinished"]
    return lines


def side_tables(comparison: Config, results: Results) -> list[tuple[str, Table]]:
    """The settings, source files and layouts that differ, with header rows."""
    tables, labels = [], _labels(results)
    if settings := comparison["settings"]:
        names = [
            f"{one['id']}: {name_of(shared_labels([labels[run] for run in one['runs']])) or first_few(one['runs'], 3)}"
            for one in comparison["experiments"]
        ]
        tables.append(("Settings that differ, after scaling", _matrix("experiment", names, settings)))
    names = [run["name"] for run in comparison["runs"]]
    if sources := comparison["sources"]:
        hashes = {file: list(map(cell, row)) for file, row in sources.items()}
        tables.append(("Source files that differ, by their hashes", _matrix("run", names, hashes)))
    if layout := comparison["layout"]:
        tables.append(("Layout, which is not part of the experiment", _matrix("run", names, layout)))
    return tables


def heading(key: str) -> str:
    return HEADINGS.get(key, key if "/" in key else key.replace("_", " "))


def cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def printable(text: str) -> str:
    """Escape line breaks and control codes, which a name may contain."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _time(key: str, value: float | None) -> str:
    return RATIOS[key].format(value) if key in RATIOS and value is not None else cell(value)


def _labels(results: Results) -> dict[str, dict[str, str]]:
    """Each run's labels by its name, including its seed and its fold if they vary."""
    varying = [key for key in REPEATS.values() if len({run.typed[key] for run in results.runs}) > 1]
    return {
        run.name: row.labels | {key: run.typed[key] for key in varying} for row in results.settings for run in row.runs
    }


def _titled(title: str, rows: Table) -> str:
    return f"{printable(title)}\n{table([list(map(printable, row)) for row in rows], '  ')}"


def _matrix(corner: str, names: Sequence[str], values: Config) -> Table:
    """A table of values by name, transposed if needed so that its longer side runs downwards."""
    rows = [[corner, *names], *([key, *map(shown, row)] for key, row in values.items())]
    return rows if len(values) >= len(names) else [list(column) for column in zip(*rows, strict=True)]
