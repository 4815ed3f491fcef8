"""The second table of a sweep: the mean and the spread of jobs that differ only by their seed or their fold."""

from collections.abc import Sequence
from typing import Any

from runner.contracts import Config
from runner.sweep.jobs import Entry

# What `compare` calls the repeats, and the key that tells them apart.
REPEATS = {"seeds": "seed", "folds": "data.fold"}


def means_table(
    families: Sequence[Config], entries: Sequence[Entry], metrics: Sequence[str], higher_is_better: bool
) -> tuple[list[str], list[list[Any]]]:
    """A header and rows, best first by the first metric. A family's "runs" are its jobs' numbers, as text."""
    names = {str(entry.number): entry.name.split(" ") for entry in entries}
    rows: list[list[Any]] = []
    for family in families:
        over = next(name for name in REPEATS if name in family)
        first, *others = (names[run] for run in family["runs"])
        shared = " ".join(word for word in first if all(word in other for other in others))
        found = [family["metrics"].get(metric, {}).get(part) for metric in metrics for part in ("mean", "std")]
        rows.append([shared or "all", over, len(family[over]), *found])
    sign = -1 if higher_is_better else 1
    if metrics:
        rows.sort(key=lambda row: (row[1], row[3] is None, sign * (row[3] or 0)))
    return ["jobs", "over", "count", *(f"{metric} {part}" for metric in metrics for part in ("mean", "std"))], rows
