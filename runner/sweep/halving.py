"""Successive halving (Jamieson and Talwalkar 2016): all jobs train a little, and only the best continue.

A job keeps its full length and pauses at each rung, so the winner trains exactly as it would without pauses.
"""

import math
from collections.abc import Callable, Sequence
from statistics import fmean

from runner.compare.experiments import grouped
from runner.compare.results import Criterion
from runner.compare.runs import load
from runner.config.identity import REPEATS
from runner.config.job import Job
from runner.contracts import Config
from runner.errors import RunError
from runner.records.folder import read_summary
from runner.records.remote.folder import open_folder
from runner.records.run import Ended
from runner.records.terminal.console import Console
from runner.resume.edits import planned_steps
from runner.sweep.jobs import Entry


def halve(entries: Sequence[Entry], factor: int, train: Callable[[Sequence[Entry], float | None], None]) -> None:
    """Run the rungs. `train` runs jobs up to a fraction of their steps, or for None to their end.

    Decisions depend only on the runs' records, so a sweep that is continued makes the same ones.
    """
    # A setting's seeds continue or stop together, since the mean of only its lucky seeds would flatter it.
    rivals = grouped(entries, lambda entry: str(entry.labels | dict.fromkeys(REPEATS.values())))
    rivals = rivals if len(rivals) > 1 else [[entry] for entry in entries]
    cuts = _cuts(len(rivals), factor)
    # With several seeds more jobs reach the end, and the rungs lie earlier to make up for that.
    first = min(cuts + 1, _cuts(len(entries), factor))
    for rung in range(cuts):
        share, jobs = factor ** (rung - first), [entry for rival in rivals for entry in rival]
        train(jobs, share)
        criterion = Criterion.of([entry.summary for entry in jobs])
        costs = {entry: _cost(entry, share, criterion) for entry in jobs}
        if min(costs.values()) == math.inf:
            raise RunError(
                f"hydra.launcher.halving cannot rank the jobs: none has a finite task.monitor at rung {rung + 1}.\n"
                "Check that they train and validate, or continue the sweep without halving."
            )
        rivals = _best(rivals, costs, math.ceil(len(rivals) / factor))
        Console().say(
            f"\nRung {rung + 1} of {cuts}, at {share:.1%} of the steps: "
            f"{sum(map(len, rivals))} of {len(jobs)} jobs go on, by their {criterion.metric}."
        )
    train([entry for rival in rivals for entry in rival], None)


def already_past_rung(job: Job) -> Ended | None:
    """The job's outcome, if an earlier command has trained it to its rung. A signal may have stopped it just there."""
    if not (job.earlier and job.mode.pause_at and _has_passed(job, job.earlier, job.mode.pause_at)):
        return None
    if job.earlier["status"] in ("interrupted", "running"):
        job.earlier["status"], folder = "pruned", open_folder(job, Console().warn, resumes=True)
        try:
            folder.write_summary(read_summary(folder.path) | {"status": "pruned"})
            folder.commit()
        finally:
            folder.unlock()
    return Ended(job, 0, job.earlier)


def _has_passed(job: Job, summary: Config, share: float) -> bool:
    return "total_steps" in summary and summary["steps"] >= _rung_step(job, summary, share)


def _rung_step(job: Job, summary: Config, share: float) -> int:
    return math.ceil(share * (planned_steps(job.config, summary) or summary["total_steps"]))


def _best(rivals: list[list[Entry]], costs: dict[Entry, float], count: int) -> list[list[Entry]]:
    return sorted(rivals, key=lambda rival: fmean(map(costs.__getitem__, rival)))[:count]


def _cuts(count: int, factor: int) -> int:
    return 0 if count == 1 else 1 + _cuts(math.ceil(count / factor), factor)


def _cost(entry: Entry, share: float, criterion: Criterion) -> float:
    """The job's cost at the rung's validation, or at the nearest one if the run passed the rung without pausing."""
    summary = entry.summary
    if not (entry.ended and (summary["status"] == "finished" or _has_passed(entry.ended.job, summary, share))):
        return math.inf
    step, (run,) = _rung_step(entry.ended.job, summary, share), load([entry.ended.job.folder])
    validated = [record for record in run.records.values() if criterion.metric in record]
    nearest: Config = min(validated, key=lambda record: abs(record["step"] - step), default={})
    return criterion.cost(nearest.get(criterion.metric))
