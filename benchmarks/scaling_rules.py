"""The scaling rules at work on MNIST: python -m benchmarks.scaling_rules [--mnist FOLDER] [--picture FILE.png]"""

import argparse
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from statistics import mean

import plotly.graph_objects as go

from benchmarks.common import runs, show_heading, show_row, summary

EXPERIMENT = [
    "data=mnist",
    "model=mlp",
    "optimizer.lr=0.05",
    "batch.size=64",
    "batch.slices=1",
    "trainer.max_epochs=2",
]
# The warm-up must end well inside the shortest run, which has 108 steps.
RULES = {"batch_only": [], "sqrt": [], "linear": ["scaling.warmup_steps=20"]}
COLOURS = {"batch_only": "#d55e00", "sqrt": "#009e73", "linear": "#0072b2"}
FACTORS = (1, 4, 16)
SEEDS = (0, 1, 2)
WIDTH, HEIGHT = 800, 480

# By rule and factor, each seed's test accuracy in percent.
Accuracies = dict[str, dict[int, list[float]]]


def measure(overrides: list[str]) -> Accuracies:
    found: Accuracies = {}
    show_heading("Rule", *(f"Factor {factor}" for factor in FACTORS))
    with runs() as train:

        def each_seed(*scaling: str) -> list[float]:
            folders = (train(*EXPERIMENT, *scaling, f"seed={seed}", *overrides) for seed in SEEDS)
            return [100 * summary(folder)["metrics"]["test/accuracy"] for folder in folders]

        unscaled = each_seed()  # Factor 1 is one experiment under every rule.
        for rule, settings in RULES.items():
            found[rule] = {
                factor: unscaled if factor == 1 else each_seed(f"scaling={rule}", f"scaling.factor={factor}", *settings)
                for factor in FACTORS
            }
            cells = (f"{mean(seeds):.2f} ({min(seeds):.2f}–{max(seeds):.2f})" for seeds in found[rule].values())
            show_row([f"`{rule}`", *cells])
    return found


def plot(found: Accuracies) -> go.Figure:
    figure = go.Figure()
    for rule, by_factor in found.items():
        seeds = by_factor.values()
        figure.add_scatter(
            name=rule,
            x=list(by_factor),
            y=[mean(points) for points in seeds],
            error_y={
                "array": [max(points) - mean(points) for points in seeds],
                "arrayminus": [mean(points) - min(points) for points in seeds],
            },
            mode="lines+markers",
            line_color=COLOURS[rule],
        )
    return figure.update_layout(
        title=f"MNIST under each scaling rule: mean and range of {len(SEEDS)} seeds",
        xaxis={"title": "Scaling factor", "type": "log", "tickvals": FACTORS},
        yaxis={"title": "Test accuracy (%)"},
        legend={"title": "scaling", "traceorder": "reversed"},
        template="plotly_white",
        font_size=14,
        margin={"t": 60, "b": 60},
        width=WIDTH,
        height=HEIGHT,
    )


def save(figure: go.Figure, picture: Path) -> None:
    """Chromium takes the picture, since plotly needs a further package to write one."""
    with tempfile.TemporaryDirectory(prefix="lockstep-plot-") as folder:
        page = Path(folder, "plot.html")
        chart = figure.to_html(full_html=False, config={"staticPlot": True})
        page.write_text(f'<!doctype html><meta charset="utf-8"><body style="margin:0">{chart}', encoding="utf-8")
        flags = [
            "--headless",
            "--disable-gpu",
            "--disable-background-networking",
            "--disable-component-update",
            "--hide-scrollbars",
            f"--user-data-dir={folder}/profile",
            f"--window-size={WIDTH},{HEIGHT}",
            f"--screenshot={picture.resolve()}",
            *(["--no-sandbox"] if os.geteuid() == 0 else []),  # Chromium has no sandbox for root.
        ]
        subprocess.run(["chromium", *flags, page.as_uri()], check=True, capture_output=True, timeout=60)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, metavar="FOLDER", help="the four IDX files; downloaded if not given")
    parser.add_argument("--picture", type=Path, metavar="FILE.png", help="where to draw the plot; needs chromium")
    given = parser.parse_args()
    if given.picture and not shutil.which("chromium"):
        parser.error("--picture needs chromium on PATH. Install it, or leave the option out for the table alone.")
    if given.picture and (given.picture.suffix != ".png" or not given.picture.parent.is_dir()):
        parser.error(f"--picture {given.picture} cannot be written. Name a .png file in a folder that exists.")
    found = measure([f"data.root='{given.mnist.resolve()}'"] if given.mnist else [])
    if given.picture:
        save(plot(found), given.picture)


if __name__ == "__main__":
    main()
