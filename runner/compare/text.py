"""The comparison in words and tables, for the terminal and for the page."""

from collections.abc import Sequence
from typing import Any

from runner.compare.comparison import run_table
from runner.contracts import Config
from runner.text import shown, table

Table = list[list[str]]


def as_text(comparison: Config) -> str:
    lines = [_printable("  " * depth + line) for depth, line in findings(comparison)]
    parts = [_printable(comparison["headline"]), "\n".join(lines)]
    header, rows = run_table(comparison)
    runs = [[heading(key) for key in header], *([cell(value) for value in row] for row in rows)]
    # Two tables, since one would be wider than most terminals.
    split = header.index("rows_seen") + 1
    tables = [
        *side_tables(comparison),
        ("Runs", [row[:split] for row in runs]),
        ("Results", [[row[0], *row[split:]] for row in runs]),
    ]
    parts += [f"{title}\n{table([list(map(_printable, row)) for row in rows], '  ')}" for title, rows in tables]
    return "\n\n".join(filter(None, parts))


def findings(comparison: Config) -> list[tuple[int, str]]:
    """What there is to say within each experiment, as lines with their depth."""
    if comparison["verdict"] == "identical":
        return []  # The headline says it all.
    lines = []
    for experiment in comparison["experiments"]:
        label = f"{experiment['id']}: " if len(comparison["experiments"]) > 1 else ""
        lines += [(0, f"{label}{_listed(names)} are identical.") for names in experiment["identical"]]
        lines += [(0, label + text) for text in experiment["unfinished"]]
        for found in experiment["differences"]:
            lines += [(0, f"{label}{found['run']} against {found['against']}:"), (1, found["text"])]
            lines += [(1, cause["text"]) for cause in found["causes"] if cause["kind"] != "unfinished"]
    return lines


def side_tables(comparison: Config) -> list[tuple[str, Table]]:
    """The settings, source files and layouts that differ, and the means over seeds and folds, with header rows."""
    tables = []
    if settings := comparison["settings"]:
        names = [f"{experiment['id']}: {_few(experiment['runs'])}" for experiment in comparison["experiments"]]
        tables.append(("Settings that differ, after scaling", _matrix("experiment", names, settings)))
    names = [run["name"] for run in comparison["runs"]]
    if sources := comparison["sources"]:
        hashes = {file: list(map(cell, row)) for file, row in sources.items()}
        tables.append(("Source files that differ, by their hashes", _matrix("run", names, hashes)))
    if layout := comparison["layout"]:
        tables.append(("Layout, which is no part of the experiment", _matrix("run", names, layout)))
    for over in filter(comparison.get, ("seeds", "folds")):
        families = comparison[over]
        keys = list(dict.fromkeys(key for family in families for key in family["metrics"]))
        rows = [
            [_few(family["runs"]), shown(family[over]), *(_spread(family["metrics"].get(key)) for key in keys)]
            for family in families
        ]
        tables.append((f"Over {over}: mean ± standard deviation", [["runs", over, *keys], *rows]))
    return tables


def heading(key: str) -> str:
    return {"name": "run", "rows_seen": "rows seen", "rows_per_second": "rows/s"}.get(key, key)


def cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _matrix(corner: str, names: list[str], values: Config) -> Table:
    """With the longer side downwards."""
    rows = [[corner, *names], *([key, *map(shown, row)] for key, row in values.items())]
    return rows if len(values) >= len(names) else [list(column) for column in zip(*rows, strict=True)]


def _spread(metric: Config | None) -> str:
    if metric is None:
        return "-"
    return "nan" if metric["mean"] is None else f"{cell(metric['mean'])} ± {metric['std']:.2g}"


def _listed(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}"


def _few(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{names[0]}, {names[1]} and {len(names) - 2} more"


def _printable(text: str) -> str:
    """A name may hold a line break or a terminal's control codes."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
