"""Where two runs of one experiment part, and what their records offer as the cause."""

from collections.abc import Iterator

from runner.compare.runs import ComparedRun
from runner.config.identity import shown
from runner.contracts import Config
from runner.records.report import number

UNEXPLAINED = (
    "Nothing recorded explains it. Run `python -m runner verify` with this experiment's overrides "
    "to find the first tensor that differs."
)
LOG_MORE = "Logging is too sparse to pin the step: rerun with trainer.log_every_n_steps=1."


def difference(reference: ComparedRun, run: ComparedRun) -> Config:
    step, key, agreed = _parting(reference, run)
    both_finished = reference.finished and run.finished
    pinned = step is not None and step == (agreed or 0) + 1
    if step is not None:
        values = " against ".join(repr(one.records[step][key]).replace("None", "nan") for one in (run, reference))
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
    causes = [{"kind": "unfinished", "text": unfinished(one)} for one in (reference, run) if not one.finished]
    if both_finished or step is not None:
        found = list(_causes(reference, run)) or [("unexplained", UNEXPLAINED)]
        causes += [{"kind": kind, "text": text} for kind, text in found]
    return {
        "run": run.name,
        "against": reference.name,
        "first_step": step,
        "last_equal_step": agreed,
        "pinned": pinned,
        "text": where,
        "causes": causes,
    }


def unfinished(run: ComparedRun) -> str:
    total, error = run.summary.get("total_steps"), str(run.summary.get("error") or "").strip()
    text = f"{run.name} is marked {run.summary.get('status')}, at step {run.reached('step')}"
    return text + (f" of {total}" if total else "") + (f": {error.splitlines()[0]}" if error else ".")


def _parting(ours: ComparedRun, theirs: ComparedRun) -> tuple[int | None, str, int | None]:
    """The first step that differs, the value that shows it, and the last step before it that agrees."""
    agreed = None
    for step in sorted(ours.records.keys() & theirs.records.keys()):
        one, other = ours.records[step], theirs.records[step]
        # Validation is left out: its rounding follows batch.eval_rows, which is no part of the experiment.
        keys = [key for key in ("train/loss", "lr", "samples") if key in one and key in other]
        for key in keys:
            if one[key] != other[key]:
                return step, key, agreed
        if "train/loss" in keys:
            agreed = step
    return None, "", agreed


def _causes(reference: ComparedRun, run: ComparedRun) -> Iterator[tuple[str, str]]:
    pair = (run, reference)

    def contrast(values: list[object]) -> str:
        return " and ".join(f"{shown(value)} in {one.name}" for value, one in zip(values, pair, strict=True))

    if fast := [one.name for one in pair if one.written.get("parity") == "fast"]:
        yield (
            "parity",
            f"parity=fast in {' and '.join(fast)} lets the order of sums follow the layout. Use parity=exact.",
        )
    for one in pair:
        if one.summary.get("largest_staleness"):
            mean, largest = number(one.summary.get("mean_staleness")), one.summary["largest_staleness"]
            yield "staleness", f"{one.name} applied stale gradients: {mean} updates old on average, {largest} at most."
        if rows := one.summary.get("dropped_rows"):
            yield "dropped_slices", f"{one.name} dropped slices that came late, {rows:,} rows in all."
    for kind, section, key in (
        ("threads", "hardware", "threads"),
        ("processor", "hardware", "device"),
        ("processor", "hardware", "processor"),
        *(("versions", "versions", library) for library in run.summary.get("versions", {})),
        ("code", "code", "commit"),
    ):
        values = [(one.summary.get(section) or {}).get(key) for one in pair]
        if None not in values and values[0] != values[1]:
            values = [str(value)[:12] for value in values] if key == "commit" else values
            yield kind, f"Other {key}{' version' if kind == 'versions' else ''}: {contrast(values)}."
    codes = [one.summary.get("code") or {} for one in pair]
    if all(codes) and codes[0].get("diff_hash") != codes[1].get("diff_hash"):
        yield "code", "Their uncommitted changes differ: see code.diff in the run folders."
    if len(set(compiled := [one.written.get("trainer.compile") or False for one in pair])) > 1:
        yield "compile", f"trainer.compile is {contrast(compiled)}."
    for one in pair:
        for reason in one.summary.get("inexact_because", []):
            if not (fast and "parity=fast" in reason):
                yield "inexact", f"{one.name} is not exact: {reason}."
