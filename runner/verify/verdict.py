"""Finding the first difference between two runs' traces, and explaining its likely cause and remedy."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from runner.contracts import Config
from runner.records.run import Ended
from runner.text import counted

DATA, START, PASS, UPDATE = "the data", "the starting weights", "the forward pass or gradients", "the update"
UNSEEDED = "the process id, the time or a generator without a seed"
GLOBAL_GENERATORS = "the global generators of torch, NumPy or random, which are seeded for you"
STAGES = ("split", "batch", "loss", "buffers", "gradients", "weights")


@dataclass(frozen=True)
class Difference:
    stage: str
    step: int
    """The step, or 0 before training."""
    slice: int | None
    member: str
    names: list[str]
    """The tensors that differ, in the model's order."""


def differences(reference: Ended, other: Ended) -> Iterator[Difference]:
    """The differences in the order of computation, so that the first is not a consequence of another."""
    expected: dict[tuple[float, ...], dict[str, str]] = {}
    for record in _trace(reference):
        expected.setdefault(_moment(record), dict(record["hashes"]))
    for record in _trace(other):
        ours, theirs = expected.get(_moment(record)), dict(record["hashes"])
        if ours is not None and (names := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]):
            yield Difference(record["stage"], record["step"], record["slice"], record["member"], names)


def _trace(run: Ended) -> list[Config]:
    return sorted(run.found("trace"), key=lambda record: (_moment(record), record["member"]))


def _moment(record: Config) -> tuple[float, ...]:
    """A sort key. Records of a whole step come after those of its slices."""
    index = float("inf") if record["slice"] is None else record["slice"]
    return record["step"], index, STAGES.index(record["stage"])


class Advice(NamedTuple):
    cause_on_one_layout: str
    cause_between_layouts: str
    remedy: str


ADVICE = {
    DATA: Advice(
        f"The data set depends on {UNSEEDED}, or lists its files in no fixed order.",
        "The data set reads its rank or the number of replicas, or a row depends on the rows read before it.",
        f"Build the same whole data set in every process. Seed it from a constant, or use {GLOBAL_GENERATORS}.",
    ),
    START: Advice(
        f"The model's constructor depends on {UNSEEDED}.",
        "The model's constructor reads its rank or the number of replicas.",
        f"Make the starting weights from {GLOBAL_GENERATORS}.",
    ),
    PASS: Advice(
        f"The model or the loss depends on {UNSEEDED}, or uses a kernel that is not deterministic.",
        "The model or the loss reads its rank or the number of replicas, or keeps hidden state, such as a cache.",
        f"Compute only from the batch, the parameters and the buffers. For noise, use {GLOBAL_GENERATORS}.",
    ),
    UPDATE: Advice(
        f"A callback, the optimizer or the schedule depends on {UNSEEDED}.",
        "A callback, the optimizer or the schedule reads its rank or the number of replicas.",
        "Change weights in the same way in every process. If no code of yours changes them, run the doctor command.",
    ),
}


@dataclass(frozen=True)
class Verdict:
    code: int
    brief: str
    explanation: str = ""


def judge(reference: Ended, other: Ended, repeated: bool) -> Verdict:
    """Compare `other` with the finished `reference`. `repeated` says that both ran on the same layout.

    If `other` failed after a difference appeared, the difference is reported, since it is the likely cause.
    """
    found = list(differences(reference, other))
    if not found and other.code:
        return Verdict(other.code, "failed", f"The run failed, though one device finished:\n{other.summary['error']}")
    if found:
        kind, place = _kind(found[0]), _place(found[0])
        if found[0].stage == "loss":  # The loss alone does not show which part of the model is affected.
            gradient = next((one for one in found if one.stage == "gradients"), None)
            place += f" The gradient of {gradient.names[0]} follows." if gradient else ""
        if found[0].stage == "split" and (batch := next((one for one in found if one.stage == "batch"), None)):
            place += f" In training: {_place(batch)}"
    elif (steps := other.summary["steps"]) != reference.summary["steps"]:
        kind, place = UPDATE, f"training ended after step {steps}, against step {reference.summary['steps']}."
    elif other.summary["fingerprint"] != reference.summary["fingerprint"]:
        kind, place = UPDATE, f"the final weights, which were changed after step {steps}."
    else:
        return Verdict(0, f"agrees   {other.summary['fingerprint']}")

    advice = ADVICE[kind]
    cause = advice.cause_on_one_layout if repeated else advice.cause_between_layouts
    remedy = advice.remedy
    if kind in (PASS, UPDATE) and not repeated and (reasons := other.summary["inexact_because"]):
        cause, remedy = f"The run is not exact: {'; '.join(reasons)}.", "Avoid that if you need equal bits."
    heading = "Two runs of one layout differ" if repeated else "The layouts differ"
    lines = [f"{heading} in {kind}.", f"First difference: {place}", f"Likely cause: {cause}", f"Remedy: {remedy}"]
    return Verdict(1, f"DIFFERS  in {kind}", "\n  ".join(lines))


def _kind(difference: Difference) -> str:
    if difference.stage == "weights":
        return UPDATE if difference.step else START
    return DATA if difference.stage in ("split", "batch") else PASS


def _place(difference: Difference) -> str:
    first, *others = difference.names
    what = {
        "split": f"the {first} split",
        "buffers": f"the buffer {first}",
        "gradients": f"the gradient of {first}",
        "weights": f"the tensor {first}",
    }.get(difference.stage, f"the {first}")
    if difference.slice is not None:
        when = f"step {difference.step}, slice {difference.slice}"
    else:
        when = f"after step {difference.step}" if difference.step else "before step 1"
    return f"{when}, on {difference.member}: {what}" + (f" and {counted(len(others), 'other')}." if others else ".")
