"""Peak memory of each process while a run trains, and while it is resumed.

Run it from the repository's root: python -m benchmarks.resume_memory
"""

import argparse
import math
import os
import shutil
import sys
import tempfile
from pathlib import Path

from torch import nn

from benchmarks.common import runs, show_heading, show_row, verdict
from benchmarks.peers.peak_memory import watch

LAYOUTS = {"one device": [], "DDP": ["strategy=ddp", "trainer.nodes=2"]}
# The allocator's own variation between two runs of one experiment.
MAX_GROWTH = 1.05


class Watched(nn.Sequential):
    """An MLP that has its process note its peak memory in the folder `peaks`."""

    def __init__(self, input_shape: tuple[int, ...], num_outputs: int, width: int, layers: int, peaks: str) -> None:
        hidden = (nn.Sequential(nn.ReLU(), nn.Linear(width, width)) for _ in range(layers))
        super().__init__(nn.Flatten(), nn.Linear(math.prod(input_shape), width), *hidden, nn.Linear(width, num_outputs))
        watch(Path(peaks, os.environ["RANK"]))


def taken(peaks: Path) -> list[float]:
    """Each replica's peak resident memory in MiB. The folder is left empty."""
    found = []
    for file in sorted(peaks.iterdir()):
        found.append(int(file.read_text().split()[-1]) / 2**20)
        file.unlink()
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--slices", type=int, default=2, help="more of them make training itself take more")
    options = parser.parse_args()
    ratios = []
    show_heading("Layout", "Replica", "Checkpoint (MiB)", "Training (MiB)", "Resumed (MiB)", "Ratio")
    with runs() as train, tempfile.TemporaryDirectory() as peaks:
        experiment = [
            "model._target_=benchmarks.resume_memory.Watched",
            *(f"+model.width={options.width}", f"+model.layers={options.layers}", f"+model.peaks='{peaks}'"),
            *("optimizer=adam", f"batch.slices={options.slices}", "debug.eval_slices=1", "trainer.max_steps=3"),
        ]
        for name, layout in LAYOUTS.items():
            folder = train(*experiment, *layout)
            trained, size = taken(Path(peaks)), (folder / "checkpoints/best.ckpt").stat().st_size / 2**20
            train(f"resume='{folder}'", "trainer.max_steps=6")
            for rank, (first, resumed) in enumerate(zip(trained, taken(Path(peaks)), strict=True)):
                ratios.append(resumed / first)
                show_row([name, rank, round(size), round(first), round(resumed), f"{ratios[-1]:.2f}"])
            shutil.rmtree(folder)
    most = max(ratios)
    return verdict(most <= MAX_GROWTH, f"a resume takes {most:.2f}× the memory of training, of {MAX_GROWTH}× allowed")


if __name__ == "__main__":
    sys.exit(main())
