"""Published results, on 1 and 3 nodes: python -m benchmarks.published [--mnist FOLDER] [--fashion FOLDER]"""

import argparse
import sys
from pathlib import Path

from benchmarks.common import runs, show_heading, show_row, summary, verdict

# Each experiment's data set, and its published test accuracy in percent.
PUBLISHED = {
    "mnist_softmax": ("mnist", 92.0),
    "mnist_mlp": ("mnist", 96.95),
    "fashion_mlp": ("fashion", 88.33),
}
LAYOUTS = {"1 node": ["strategy=single"], "3 nodes": ["strategy=ddp", "cluster=local", "trainer.nodes=3"]}
LARGEST_SHORTFALL = 0.7


def main(folders: dict[str, Path | None]) -> int:
    met = True
    show_heading("Experiment", "Published", *LAYOUTS, "Difference", "Fingerprints")
    with runs() as train:
        for name, (data, published) in PUBLISHED.items():
            root = [f"data.root='{folder.resolve()}'"] if (folder := folders[data]) else []
            found = [summary(train(f"experiment={name}", *layout, *root)) for layout in LAYOUTS.values()]
            points = [100 * one["metrics"]["test/accuracy"] for one in found]
            difference = round(min(points) - published, 2)
            fingerprints = [one["fingerprint"] for one in found]
            met &= difference >= -LARGEST_SHORTFALL and len(set(fingerprints)) == 1
            figures = (f"{value:.2f}" for value in (published, *points))
            show_row([f"`{name}`", *figures, f"{difference:+.2f}", ", ".join(f"`{one}`" for one in fingerprints)])
    return verdict(met, f"equal fingerprints, and at most {LARGEST_SHORTFALL:g} points below each published figure")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("--mnist", "--fashion"):
        parser.add_argument(option, type=Path, metavar="FOLDER", help="the four IDX files; downloaded if not given")
    sys.exit(main(vars(parser.parse_args())))
