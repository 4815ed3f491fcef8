"""The scaling rules at work on MNIST: python -m benchmarks.scaling_rules [--mnist FOLDER] [--picture FILE.png]"""

import argparse
from pathlib import Path
from statistics import mean

from matplotlib.figure import Figure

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


def plot(found: Accuracies) -> Figure:
    figure = Figure((8, 4.8), layout="constrained")
    title = f"MNIST under each scaling rule: mean and range of {len(SEEDS)} seeds"
    axes = figure.add_subplot(title=title, xlabel="Scaling factor", ylabel="Test accuracy (%)", xscale="log")
    for rule, by_factor in reversed(found.items()):
        seeds = by_factor.values()
        ranges = [[abs(end(points) - mean(points)) for points in seeds] for end in (min, max)]
        axes.errorbar(list(by_factor), list(map(mean, seeds)), ranges, marker="o", color=COLOURS[rule], label=rule)
    axes.set_xticks(FACTORS, map(str, FACTORS))
    axes.legend(title="scaling")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, metavar="FOLDER", help="the four IDX files; downloaded if not given")
    parser.add_argument("--picture", type=Path, metavar="FILE.png", help="where to draw the plot")
    given = parser.parse_args()
    if given.picture and (given.picture.suffix != ".png" or not given.picture.parent.is_dir()):
        parser.error(f"--picture {given.picture} cannot be written. Name a .png file in a folder that exists.")
    found = measure([f"data.root='{given.mnist.resolve()}'"] if given.mnist else [])
    if given.picture:
        plot(found).savefig(given.picture)


if __name__ == "__main__":
    main()
