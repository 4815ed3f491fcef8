"""The charts for --html and --figure."""

import io
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from runner.compare.answer import keys_without_effect, tie_name
from runner.compare.experiments import grouped
from runner.compare.results import Results, Row
from runner.compare.runs import ComparedRun, meaning
from runner.compare.settings import name_of
from runner.compare.text import printable

AXES = {"step": "step", "samples": "rows seen", "seconds": "seconds"}
# Okabe and Ito's palette, which readers with any kind of colour blindness can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
MAX_POINTS = 400
STYLE: Any = {
    "text.parse_math": False,  # A user's $ stays text.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e9edf1",
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "svg.fonttype": "none",
    "svg.hashsalt": "lockstep",
}


class Line(NamedTuple):
    label: str
    x: Sequence[float]
    mean: Sequence[float]
    std: Sequence[float]


class Chart(NamedTuple):
    x_label: str
    y_label: str
    lines: list[Line]
    note: str = ""
    is_of_key: bool = False
    """Whether x is a swept key, whose values are marked and may need a logarithmic scale."""


def default_view(results: Results) -> tuple[str, str]:
    """The default metric and x-axis: the ranking metric by step, or by rows seen if batch sizes differ."""
    metric = results.criterion.metric
    sizes = {run.summary.get("global_batch") for run in results.runs}
    is_logged = any(run.history(metric) for run in results.runs)
    return metric if is_logged else "train/loss", "step" if len(sizes) == 1 else "samples"


def curves(results: Results, metric: str, axis: str) -> Chart:
    """The best settings' mean curves. Settings with the same weights share a curve, unless the axis is time."""
    ties = grouped(results.settings, lambda row: row if axis == "seconds" else row.outcome)
    inert, best = [] if axis == "seconds" else keys_without_effect(results), ties[: len(COLOURS)]
    lines = [_mean_curve(tie_name(tie, inert), tie[0].counted or tie[0].runs, metric, axis) for tie in best]
    return Chart(AXES[axis], metric, [line for line in lines if line], _note(len(ties)))


def replica_losses(run: ComparedRun) -> Chart:
    keys = {key: None for record in run.records.values() for key in record if key.startswith("replica/")}
    lines = [_mean_curve(key.rpartition("/")[0].replace("/", " "), [run], key, "step") for key in keys]
    lines = [_mean_curve("whole batch", [run], "train/loss", "step"), *lines[: len(COLOURS) - 1]]
    return Chart("step", "loss", [line for line in lines if line])


def against_key(results: Results, key: str) -> Chart | None:
    """The score by a numeric key, with a line for each of the best values of the other keys."""
    rows = [row for row in results.scored if row.labels[key]]
    values = {row: value for row in rows if not isinstance(value := meaning(row.labels[key]), str)}
    if len(set(values.values())) < 2:
        return None

    def others(row: Row) -> str:
        return name_of(row.labels | {key: ""})

    def line(label: str, members: list[Row]) -> Line:
        scores = [(values[row], results.score(row)) for row in sorted(members, key=values.__getitem__)]
        return Line(label, *zip(*((x, score["mean"], score["std"] or 0) for x, score in scores), strict=True))

    families = grouped(values, others)
    if len(families) > len(values) / 2:  # As in a random search, where few settings share the other keys' values.
        return Chart(key, results.criterion.metric, [line("", list(values))], is_of_key=True)
    lines = [line(others(family[0]) or "all", family) for family in families[: len(COLOURS)]]
    return Chart(key, results.criterion.metric, lines, _note(len(families)), is_of_key=True)


def drawn(chart: Chart, kind: str, inches: tuple[float, float]) -> bytes:
    """Render a chart as svg, pdf or png. A line without a label is drawn as points."""
    with rc_context(STYLE), warnings.catch_warnings():
        if kind == "svg":  # The viewer supplies the fonts.
            warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(inches)
        axes = figure.add_axes((0, 0, 1, 1), xlabel=printable(chart.x_label), ylabel=printable(chart.y_label))
        handles = []
        for place, (line, colour) in enumerate(zip(chart.lines, COLOURS, strict=False)):
            mean, std = np.array(line.mean), np.array(line.std)
            # The best lies on top.
            style: Any = {
                "color": colour,
                "zorder": 20 - place,
                "linestyle": "-" if line.label else "",
                "markersize": 4,
            }
            handles += axes.plot(line.x, mean, marker="o" if chart.is_of_key or len(mean) < 12 else "", **style)
            if chart.is_of_key:
                axes.vlines(line.x, mean - std, mean + std, color=colour, linewidth=1)
            else:
                axes.fill_between(line.x, mean - std, mean + std, color=colour, alpha=0.15, linewidth=0)
        if chart.is_of_key:
            _mark_values(axes, sorted({x for line in chart.lines for x in line.x}))
        if (labels := [printable(line.label) for line in chart.lines]) not in ([], [""], ["all"]):
            axes.legend(handles, labels, title=chart.note, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)
        file = io.BytesIO()
        figure.savefig(file, format=kind, dpi=200, bbox_inches="tight")
    return file.getvalue()


def _mark_values(axes: Any, values: list[float]) -> None:
    if values[0] > 0 and values[-1] / values[0] >= 8:
        axes.set_xscale("log")
        axes.minorticks_off()
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if values[-1] / values[0] < 100 else (1,)))
    # Randomly sampled values would overlap.
    if len(values) <= 10 and all(float(f"{value:.4g}") == value for value in values):
        axes.set_xticks(values)
    axes.xaxis.set_major_formatter("{x:g}")


def _mean_curve(label: str, runs: Sequence[ComparedRun], metric: str, axis: str) -> Line | None:
    """The mean over the steps that all runs cover.

    A run that logged at different steps, as a fold may, is interpolated.
    """
    logs = [[(one["step"], one[axis], one[metric]) for one in run.history(metric) if axis in one] for run in runs]
    if not (tables := [np.array(log, dtype=float).T for log in logs if log]):
        return None
    first, last = max(table[0, 0] for table in tables), min(table[0, -1] for table in tables)
    steps = [step for step in tables[0][0] if first <= step <= last] or [first]
    steps = steps[:: -(len(steps) // MAX_POINTS + 1)][::-1]
    xs, ys = (np.array([np.interp(steps, table[0], table[row]) for table in tables]) for row in (1, 2))
    return Line(label, xs.mean(0), ys.mean(0), ys.std(0, ddof=min(1, len(ys) - 1)))


def _note(count: int) -> str:
    return f"The best {len(COLOURS)} of {count:,}" if count > len(COLOURS) else ""
