"""Writing and reading metrics.jsonl.

A crash may have truncated its last line, and a disk error may have damaged any.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from runner.contracts import Config
from runner.errors import unwritable
from runner.files import append, ours, replacing, to_json
from runner.text import first_few

# A damaged line break joins two lines, and the second is still whole.
JOINT = re.compile(rb'(?<=[^\n])(?=\{"step": )')

Place = tuple[int, int | None]
"""The steps done and the rows seen."""


class Line(NamedTuple):
    number: int
    text: bytes
    record: Config | None
    """None if the line is damaged."""


def lines(path: Path) -> Iterator[Line]:
    """The file's lines in step order. A missing file has none."""
    # If a hook ends an epoch before its first step, a position is logged twice, or (0, 0) is logged.
    places = dict.fromkeys(_place(line.record) for line in _parsed(path) if line.record)
    misplaced = _misplaced([place for place in places if place != (0, 0)])
    for line in _parsed(path):
        yield line._replace(record=None) if line.record and _place(line.record) in misplaced else line


def add_line(path: Path, record: Config) -> None:
    try:
        append(ours(path), to_json(record))
    except OSError as error:
        raise unwritable(path, error) from error


def cut_back(path: Path, step: int, warn: Callable[[str], None]) -> float:
    """Drop the lines after `step`, so that no step appears twice. Returns the seconds of the last remaining line."""
    kept, lost, seconds = [], [], 0.0
    for line in lines(path):
        if line.record is None:
            lost.append(line.number)
        elif line.record["step"] <= step:
            kept.append(line.text)
            seconds = line.record.get("seconds", seconds)
    try:
        if lost:
            warn(damage(path, lost))
            with replacing(ours(path)) as file:
                file.writelines(kept)
        elif path.exists():
            os.truncate(ours(path), sum(map(len, kept)))
    except OSError as error:
        raise unwritable(path, error) from error
    return seconds


def damage(path: Path, numbers: list[int]) -> str:
    listed = first_few([str(number) for number in dict.fromkeys(numbers)])
    return f"{path} is damaged in line {listed}. The other lines are kept."


def _place(record: Config) -> Place:
    return record["step"], record.get("samples")


def _misplaced(places: list[Place]) -> set[Place]:
    """Find lines with a damaged digit, which are still valid JSON.

    Of two lines that are out of order, the one that leaves the wider gap is taken to be damaged.
    """
    found, steps, reached = set(), [step for step, _ in places], 0
    for index, step in enumerate(steps):
        ahead = steps[index + 1 : index + 3]
        if step <= reached or (ahead and reached < ahead[0] <= step and step - reached > ahead[-1] - ahead[0]):
            found.add(places[index])
        else:
            reached = step
    return found


def _parsed(path: Path) -> Iterator[Line]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        for number, joined in enumerate(file, 1):
            *cut, last = JOINT.split(joined)
            yield from (Line(number, text, None) for text in cut)
            if last.endswith(b"\n"):  # Otherwise the line is still being written, which is not damage.
                yield Line(number, last, _record(last))


def _record(text: bytes) -> Config | None:
    with suppress(ValueError, KeyError, TypeError):
        record: Config = json.loads(text)
        if type(record["step"]) is int:
            return record
    return None
