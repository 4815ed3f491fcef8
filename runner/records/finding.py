"""Finding the run folders below a folder."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from runner.records.folder import CONFIG, SUMMARY


def runs_below(top: Path, unreadable: Callable[[OSError], None]) -> Iterator[Path]:
    """`top` itself if it is a run. Links are followed, and no folder is entered twice."""
    seen = set()
    for folder, children, files in os.walk(top, onerror=unreadable, followlinks=True):
        place = os.stat(folder)
        is_new = (place.st_dev, place.st_ino) not in seen
        seen.add((place.st_dev, place.st_ino))
        is_run = SUMMARY in files and CONFIG in files
        if is_new and is_run:
            yield Path(folder)
        # A virtual environment has many folders and no runs.
        entered = children if is_new and "pyvenv.cfg" not in files else []
        entered = [name for name in entered if name.startswith("fit-")] if is_run else entered  # A script's later fits.
        children[:] = sorted((name for name in entered if not name.startswith(".")), key=_in_order)


def _in_order(name: str) -> str:
    """A sweep numbers its jobs, and job 10 comes after job 9."""
    return name.zfill(12) if name.isdigit() else name
