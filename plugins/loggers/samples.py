"""A language model's samples as a table, for the loggers that show HTML."""

from collections.abc import Sequence
from html import escape

from runner.contracts import Config

NAME = "generated_samples"


def as_html(samples: Sequence[Config]) -> str:
    """On one line and in ASCII, so that neither Markdown nor a page's charset can change the text."""
    header = "".join(f"<th>{escape(column)}</th>" for column in samples[0])
    rows = ("".join(f"<td><pre>{escape(text)}</pre></td>" for text in sample.values()) for sample in samples)
    table = "<table>" + "".join(f"<tr>{row}</tr>" for row in (header, *rows)) + "</table>"
    return table.replace("\n", "&#10;").encode("ascii", "xmlcharrefreplace").decode()
