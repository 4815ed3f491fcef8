"""Rank the settings of a sweep, and say whether runs differ, and why."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from runner.compare.comparison import compare, run_table
from runner.compare.results import Results
from runner.compare.runs import load
from runner.compare.text import MAX_DETAILED_RUNS, TABLE_SUFFIXES, as_text, write_results
from runner.contracts import Config
from runner.errors import InputError
from runner.files import to_json
from runner.records.outputs import add_outputs, claimed_outputs, output_file, write_output, write_table
from runner.records.terminal.console import Console
from runner.text import program

SUFFIXES = {"table": TABLE_SUFFIXES, "figure": (".svg", ".pdf", ".png")}
FIGURE_INCHES = (5.0, 3.0)


def main(arguments: Sequence[str]) -> int:
    options, console = _parse(arguments), Console()
    runs = load(options.folders, console.warn)
    if len(runs) < 2:
        found = f"{runs[0].path} is the only run that can be compared" if runs else "No run can be read"
        raise InputError(f"{found}. Name another run folder, or a sweep's folder.")
    with claimed_outputs(options, [run.path for run in runs]) as paths:
        results = Results(runs, options.weights, options.target)
        comparison = compare(results)
        console.say(as_text(comparison, results))
        _write(options, comparison, results)
    for run in runs:
        if len(runs) <= MAX_DETAILED_RUNS:  # Of many runs, only the logs that were needed are checked.
            _ = run.records
        for text in run.warnings:
            console.warn(f"Warning: {text}")
    if paths:
        console.say(f"\nWrote {', '.join(map(str, paths))}.")
    return 0


def _parse(arguments: Sequence[str]) -> Namespace:
    parser = ArgumentParser(f"{program()} compare", description=__doc__)
    parser.add_argument("folders", nargs="+", help="run folders, or sweep folders that hold runs at any depth")
    parser.add_argument("--weights", choices=("final", "best"), default="final", help="which weights score a run")
    parser.add_argument("--target", metavar="METRIC=VALUE", help="show the steps and seconds to reach this score")
    add_outputs(
        parser,
        table="one row for each setting, as .csv, .md or .tex",
        figure="the settings' mean curves, as .svg, .pdf or .png",
        html="a page that works offline",
        csv="one row for each run",
        json="the whole comparison",
    )
    options = parser.parse_intermixed_args(arguments)
    for kind, suffixes in SUFFIXES.items():
        if (path := getattr(options, kind)) and path.suffix not in suffixes:
            raise InputError(f"--{kind} {path} has an unknown format. Use one of {', '.join(suffixes)}.")
    return options


def _write(options: Namespace, comparison: Config, results: Results) -> None:
    if options.json:
        write_output(options.json, to_json(comparison, indent=2))
    if options.csv:
        header, rows = run_table(comparison, with_settings=True)
        write_table(options.csv, [*header, "verdict"], ([*row, comparison["verdict"]] for row in rows))
    if options.table:
        write_results(options.table, results)
    if options.figure or options.html:
        from runner.compare import charts, page  # Only now, since importing matplotlib takes longer than comparing.
    if options.figure:
        chart = charts.curves(results, *charts.default_view(results))
        with output_file(options.figure) as file:
            file.write(charts.drawn(chart, options.figure.suffix[1:], FIGURE_INCHES))
    if options.html:
        write_output(options.html, page.as_page(comparison, results))
