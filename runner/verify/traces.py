"""Finding where the traces of two runs part."""

from collections.abc import Iterator
from dataclasses import dataclass

from runner.contracts import Config
from runner.records.run import Ended

STAGES = ("split", "batch", "loss", "buffers", "gradients", "weights")


@dataclass(frozen=True)
class Difference:
    stage: str
    step: int
    """0 is before training."""
    slice: int | None
    member: str
    names: list[str]
    """Those that differ, in the model's order."""


def differences(reference: Ended, other: Ended) -> Iterator[Difference]:
    """In the order in which one device computes, so that the first is no consequence of another."""
    expected: dict[tuple[float, ...], dict[str, str]] = {}
    for record in _trace(reference):
        expected.setdefault(_moment(record), dict(record["hashes"]))
    for record in _trace(other):
        ours, theirs = expected.get(_moment(record)), dict(record["hashes"])
        if ours is not None and (names := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]):
            yield Difference(record["stage"], record["step"], record["slice"], record["member"], names)


def changed_attributes(*runs: Ended) -> list[str]:
    """The model's plain attributes that a slice changed."""
    found = (one["names"] for run in runs for one in run.findings if one["topic"] == "attributes")
    return list(dict.fromkeys(name for names in found for name in names))


def _trace(run: Ended) -> list[Config]:
    records = [one for one in run.findings if one["topic"] == "trace"]
    return sorted(records, key=lambda record: (_moment(record), record["member"]))


def _moment(record: Config) -> tuple[float, ...]:
    index = float("inf") if record["slice"] is None else record["slice"]
    return record["step"], index, STAGES.index(record["stage"])
