"""Finding the step at which two runs of one experiment diverge, and the likely cause in their records."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from runner.compare.runs import ComparedRun
from runner.contracts import Config
from runner.records.checks.facts import changed_files, listed
from runner.runtime.instructions import described
from runner.text import number, shown

UNEXPLAINED = (
    "Nothing recorded explains it. Run `lockstep verify` with this experiment's overrides "
    "to find the first tensor that differs."
)
LOG_MORE = "Logging is too sparse to find the exact step: rerun with trainer.log_every_n_steps=1."


class Cause(NamedTuple):
    kind: str
    text: str


def difference(reference: ComparedRun, run: ComparedRun) -> Config:
    """One entry of an experiment's `differences`. It is `pinned` if the step before the first that differs agrees."""
    step, key, agreed = _first_difference(reference, run)
    both_finished = reference.finished and run.finished
    pinned = step is not None and step == (agreed or 0) + 1
    if step is not None:
        logged = (one.records[step][key] for one in (run, reference))
        values = " against ".join("nan" if value is None else repr(value) for value in logged)
        if pinned:
            where = f"The first step that differs is {step}: {key} is {values}."
        else:
            before = f"They agree at step {agreed}. " if agreed else ""
            where = f"{before}The first logged step that differs is {step}: {key} is {values}. {LOG_MORE}"
    elif agreed is None:
        where = "They logged no step in common." + (f" {LOG_MORE}" if both_finished else "")
    else:
        where = f"Every step that both logged agrees, up to step {agreed}."
        if both_finished:
            where += " The weights differ by less than the loss shows, or only after that."
    causes = [Cause("unfinished", unfinished(one)) for one in (reference, run) if not one.finished]
    if both_finished or step is not None:
        causes += list(_causes(reference, run)) or [Cause("unexplained", UNEXPLAINED)]
    return {
        "run": run.name,
        "against": reference.name,
        "first_step": step,
        "last_equal_step": agreed,
        "pinned": pinned,
        "text": where,
        "causes": [cause._asdict() for cause in causes],
    }


def unfinished(run: ComparedRun) -> str:
    total, error = run.summary.get("total_steps"), str(run.summary.get("error") or "").strip()
    text = f"{run.name} is marked {run.summary.get('status')}, at step {run.reached('step')}"
    return text + (f" of {total}" if total else "") + (f": {error.splitlines()[0]}" if error else ".")


def _first_difference(ours: ComparedRun, theirs: ComparedRun) -> tuple[int | None, str, int | None]:
    """The first step that differs, the value that shows it, and the last step before it that agrees."""
    agreed = None
    for step in sorted(ours.records.keys() & theirs.records.keys()):
        one, other = ours.records[step], theirs.records[step]
        # Validation is left out: its rounding depends on batch.eval_rows, which is not part of the experiment.
        keys = [key for key in ("train/loss", "lr", "samples") if key in one and key in other]
        for key in keys:
            if one[key] != other[key]:
                return step, key, agreed
        if "train/loss" in keys:
            agreed = step
    return None, "", agreed


def _causes(reference: ComparedRun, run: ComparedRun) -> Iterator[Cause]:
    pair = (run, reference)
    if fast := " and ".join(one.name for one in pair if one.written.get("parity") == "fast"):
        yield Cause("parity", f"parity=fast in {fast} lets the order of sums follow the layout. Use parity=exact.")
    for one in pair:
        if largest := one.summary.get("largest_staleness"):
            age = f"{number(one.summary.get('mean_staleness'))} updates old on average, {largest} at most"
            yield Cause("staleness", f"{one.name} applied stale gradients: {age}.")
        if rows := one.summary.get("dropped_rows"):
            yield Cause("dropped_slices", f"{one.name} dropped slices that came late, {rows:,} rows in all.")
    yield from _environment_differences(pair)
    if len(set(compiled := [one.written.get("trainer.compile") or False for one in pair])) > 1:
        yield Cause("compile", f"trainer.compile is {_contrast(compiled, pair)}.")
    for one in pair:
        for reason in one.summary.get("inexact_because", []):
            if not (fast and "parity=fast" in reason):
                yield Cause("inexact", f"{one.name} is not exact: {reason}.")


def _environment_differences(pair: Sequence[ComparedRun]) -> Iterator[Cause]:
    """Differences in hardware, libraries and code, where both runs recorded them."""

    def differing(section: str, key: str) -> list[Any] | None:
        values = [(one.summary.get(section) or {}).get(key) for one in pair]
        return values if None not in values and values[0] != values[1] else None

    for kind, key in (("threads", "threads"), ("processor", "device"), ("processor", "processor")):
        if values := differing("hardware", key):
            yield Cause(kind, f"Different {key}: {_contrast(values, pair)}.")
    if (levels := differing("hardware", "instructions")) and not differing("hardware", "processor"):
        yield Cause("processor", f"Different instructions: {_contrast(list(map(described, levels)), pair)}.")
    for library in pair[0].summary.get("versions", {}):
        if values := differing("versions", library):
            yield Cause("versions", f"Different {library} version: {_contrast(values, pair)}.")
    if files := changed_files(*(one.summary.get("sources", {}) for one in pair)):
        yield Cause("code", f"Different code, in {listed(files)}.")
    if commits := differing("code", "commit"):
        yield Cause("code", f"Different commit: {_contrast([str(commit)[:12] for commit in commits], pair)}.")
    ours, theirs = (one.summary.get("code") for one in pair)
    if ours and theirs and ours.get("diff_hash") != theirs.get("diff_hash"):
        yield Cause("code", "Their uncommitted changes differ: see code.diff in the run folders.")


def _contrast(values: Sequence[object], runs: Sequence[ComparedRun]) -> str:
    return " and ".join(f"{shown(value)} in {run.name}" for value, run in zip(values, runs, strict=True))
