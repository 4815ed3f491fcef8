"""Peak memory of an epoch over data=shards, with some files and with ten times as many.

Run it from the repository's root: python -m benchmarks.shards_memory
"""

import argparse
import resource
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pytorch_lightning import Callback

from benchmarks.common import runs, show_heading, show_row, summary, verdict

COLUMNS = 16
MAX_GROWTH = 1.2


class Peak(Callback):
    """Writes the training process's peak resident memory, which includes the indexing, in MiB."""

    def __init__(self, file: str) -> None:
        self.file = Path(file)

    def on_train_end(self, *_: Any) -> None:
        unit = 2**20 if sys.platform == "darwin" else 2**10
        self.file.write_text(str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit))


def write(folder: Path, files: int, rows: int) -> None:
    for number in range(files):
        random = np.random.RandomState(number)
        columns = {f"x{column}": random.randint(-100, 100, rows) / 10 for column in range(COLUMNS)}
        table = pa.table({**columns, "kind": [f"k{row % 100}" for row in range(rows)], "y": columns["x0"] > 0})
        pq.write_table(table, folder / f"{number:04}.parquet")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=8)
    parser.add_argument("--rows", type=int, default=20_000, help="in each file")
    options = parser.parse_args()
    peaks = []
    show_heading("Files", "Rows", "All features (MiB)", "Peak memory (MiB)")
    with runs() as train, tempfile.TemporaryDirectory() as root:
        for files in (options.files, 10 * options.files):
            folder, peak = Path(root, str(files)), Path(root, "peak")
            folder.mkdir()
            write(folder, files, options.rows)
            run = train(
                *("data=shards", f"data.path='{folder}'", "data.target=y", "batch.size=2048", "trainer.max_epochs=1"),
                *("+callbacks.peak._target_=benchmarks.shards_memory.Peak", f"+callbacks.peak.file='{peak}'"),
            )
            peaks.append(float(peak.read_text()))
            rows = summary(run)["samples"]
            show_row([files, f"{rows:,}", round(rows * (COLUMNS + 100) * 4 / 2**20), round(peaks[-1])])
    growth = peaks[1] / peaks[0]
    return verdict(growth <= MAX_GROWTH, f"ten times the files take {growth:.2f}× the memory, of {MAX_GROWTH}× allowed")


if __name__ == "__main__":
    sys.exit(main())
