"""What the logger plugins share, so that they all show a run under the same names."""

import json
from collections.abc import Sequence
from contextlib import suppress
from html import escape
from importlib.util import find_spec
from pathlib import Path

from runner.contracts import Config
from runner.errors import InputError

SAMPLES_KEY = "generated_samples"


def require_package(name: str) -> None:
    """Check that a logger's package is installed, without the slow import."""
    if find_spec(name) is None:
        raise InputError(
            f"logger={name} needs the {name} package, which is not installed.\n"
            f"Install Lockstep's {name} extra, or run: pip install {name}. Or set logger=none."
        )


def read_json(path: Path) -> Config:
    """The mapping in a file, or an empty one if the file is missing or damaged."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def scores_on_test_split(summary: Config) -> Config:
    """The final metrics that a logger still lacks. The last line of metrics.jsonl had the validation metrics."""
    return {name: value for name, value in summary["metrics"].items() if name.startswith("test/")}


def best_score(summary: Config) -> Config:
    best = summary.get("best")
    return {f"best/{best['metric']}": best["value"], "best/step": best["step"]} if best else {}


def as_html(samples: Sequence[Config]) -> str:
    """The samples as an HTML table, on one line and in ASCII, so that Markdown and charsets cannot change them."""
    header = "".join(f"<th>{escape(column)}</th>" for column in samples[0])
    rows = ("".join(f"<td><pre>{escape(text)}</pre></td>" for text in sample.values()) for sample in samples)
    table = "<table>" + "".join(f"<tr>{row}</tr>" for row in (header, *rows)) + "</table>"
    return table.replace("\n", "&#10;").encode("ascii", "xmlcharrefreplace").decode()
