"""What stale gradients cost the MNIST MLP: python -m benchmarks.async_accuracy [data.root=FOLDER]"""

import sys
from statistics import mean

from benchmarks.common import runs, show_heading, show_row, summary, verdict

# Slices change only this model's rounding, and one is quickest.
EXPERIMENT = ["data=mnist", "model=mlp", "trainer.max_epochs=2", "batch.slices=1"]
LAYOUTS = {
    "sync": ["strategy=single"],  # It has the bits of any synchronous layout.
    "async": ["strategy=parameter_server", "strategy.mode=async", "trainer.nodes=3"],
}
SEEDS = (0, 1, 2)
LARGEST_GAP = 1.0


def main(overrides: list[str]) -> int:
    means = {}
    show_heading("Mode", *(f"Seed {seed}" for seed in SEEDS), "Mean", "Mean staleness")
    with runs() as train:
        for mode, layout in LAYOUTS.items():
            found = [summary(train(*EXPERIMENT, *layout, f"seed={seed}", *overrides)) for seed in SEEDS]
            points = [100 * one["metrics"]["test/accuracy"] for one in found]
            means[mode] = mean(points)
            staleness = mean(one.get("mean_staleness", 0) for one in found)
            show_row([mode, *(f"{value:.2f}" for value in (*points, means[mode], staleness))])
    gap = abs(means["sync"] - means["async"])
    return verdict(gap <= LARGEST_GAP, f"the means are {gap:.2f} points apart, and may be {LARGEST_GAP:g}")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
