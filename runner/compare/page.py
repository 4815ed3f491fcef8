"""The comparison as one HTML file that needs no network."""

from importlib.resources import files

from jinja2 import Environment

from runner.compare import charts, text
from runner.compare.results import Results
from runner.contracts import Config

WIDE, NARROW = (9.0, 2.9), (5.0, 2.4)
MAX_OTHER_CURVES = 6


def as_page(comparison: Config, results: Results) -> str:
    metric, axis = charts.default_view(results)
    logged = {key: None for record in results.settings[0].runs[0].records.values() for key in record}
    others = [key for key in ("train/loss", "lr", *results.metrics) if key in logged and key != metric]
    views = dict.fromkeys([(metric, axis), *((metric, one) for one in charts.AXES)])
    views |= dict.fromkeys((key, axis) for key in others[:MAX_OTHER_CURVES])
    against = filter(None, (charts.against_key(results, key) for key in results.keys))
    widest = max(results.runs, key=lambda run: run.summary.get("replicas", 1))
    assets = files("runner.compare")
    template = Environment(autoescape=True, trim_blocks=True).from_string((assets / "page.html").read_text("utf-8"))
    return template.render(
        comparison,
        style=(assets / "page.css").read_text("utf-8"),
        result_tables=text.result_tables(results),
        curves={f"{y} by {charts.AXES[x]}": _svg(charts.curves(results, y, x), WIDE) for y, x in views},
        against={f"{chart.y_label} against {chart.x_label}": _svg(chart, NARROW) for chart in against},
        replicas=widest.summary.get("replicas", 1) > 1 and (widest.name, _svg(charts.replica_losses(widest), WIDE)),
        verdicts=text.verdicts(comparison, results),
        findings=text.findings(comparison),
        side_tables=text.side_tables(comparison, results),
        run_table=text.each_run(comparison),
    )


def _svg(chart: charts.Chart, inches: tuple[float, float]) -> str:
    """matplotlib escapes the text in it."""
    document = charts.drawn(chart, "svg", inches).decode()
    return document[document.index("<svg") :]
