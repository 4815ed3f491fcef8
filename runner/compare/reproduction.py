"""Whether a run has reproduced the stored run that it repeats, and if not, why."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from runner.compare.explain import difference
from runner.compare.runs import ComparedRun, load
from runner.config.identity import Changes, change_lines
from runner.records.checks.facts import base_difference, data_difference


class Verdict(NamedTuple):
    text: str
    is_fault: bool


def verdict(stored: str | Path, repeated: str | Path, changes: Changes) -> Verdict:
    """Compare a rerun with its original. If the user asked for `changes`, different weights are not a failure."""
    first, again = load([stored, repeated])
    first.name, again.name = "the stored run", "the new run"
    ours, theirs = again.summary["fingerprint"], first.summary["fingerprint"]
    inputs = [f"Different setting: {line}." for line in change_lines(changes)]
    inputs += _other_inputs(first, again)
    if first.finished and ours == theirs:
        return Verdict(_listed(f"Reproduced: both runs have the fingerprint {ours}.", inputs), False)
    found = difference(first, again)
    is_other = first.finished or found["first_step"] is not None
    causes = [cause["text"] for cause in found["causes"] if not (inputs and cause["kind"] == "unexplained")]
    if first.finished:
        headline = f"Not reproduced: the fingerprint is {ours}, and was {theirs}."
    else:
        headline = "Not reproduced." if is_other else "The stored run did not finish, so it has no fingerprint."
    details = [*first.warnings, found["text"], *inputs, *causes]
    return Verdict(_listed(headline, details), is_other and not changes)


def _other_inputs(first: ComparedRun, again: ComparedRun) -> Iterator[str]:
    if "data" in first.summary and (text := data_difference(first.summary["data"], again.summary["data"])):
        yield f"Different data: {text} in the stored run."
    if text := base_difference(first.summary, again.summary):
        yield f"Different base model: {text} in the stored run."
    old, new = (run.summary.get("init_fingerprint") for run in (first, again))
    if old and new and old != new:
        yield f"Different initial weights: those of init_from had the fingerprint {old}, and have {new}."


def _listed(headline: str, details: list[str]) -> str:
    return "\n  ".join([headline, *details])
