"""Naming the slice behind a loss or a gradient that is not finite."""

import math
from collections.abc import Mapping, Sequence
from typing import NoReturn

from torch import Tensor

from runner.engine.data.loader import Work
from runner.engine.step.gradients import norms, not_finite
from runner.engine.step.reports import Report
from runner.engine.step.slice_runner import Executor, SliceRunner
from runner.errors import RunError

MAX_ROWS_SHOWN = 64
REMEDY = "Check those rows, or lower optimizer.lr, or set trainer.gradient_clip_val."
ADVICE = f"{REMEDY} No weight was updated with it."


def check_losses(step: int, work: Work, reports: Sequence[Report]) -> None:
    for report in reports:
        for name, value in (("loss", report.loss), ("loss's weight", report.weight)):
            if not math.isfinite(value):
                raise RunError(
                    f"The {name} is not finite ({value}) at step {step}, {_slice_and_rows(work, report)}.\n{ADVICE}"
                )


def blame_gradient(step: int, work: Work, reports: Sequence[Report], name: str, slice_runner: SliceRunner) -> NoReturn:
    """Raise an error that names the slice with a non-finite gradient, found by computing the slices again."""
    for report in reports:
        (part,) = slice_runner.contribute(work, range(report.slice, report.slice + 1), executor=Executor()).values()
        for culprit in not_finite(norms(part.gradients)):
            tensor = culprit.removeprefix("model.")
            raise RunError(
                f"The gradient of {tensor} is not finite at step {step}, {_slice_and_rows(work, report)}.\n{ADVICE}"
            )
    raise RunError(
        f"The gradient of {name.removeprefix('model.')} is not finite at step {step}, although no slice's is when "
        f"computed again. {_batch(work)}\n{ADVICE}"
    )


def check_weights(step: int, work: Work, loss: float, weights: Mapping[str, Tensor]) -> None:
    """Raise if a whole step's non-finite loss has reached the weights. The user's code may have prevented that."""
    if not_finite(norms({name: weight.detach() for name, weight in weights.items()})):
        raise RunError(
            f"The loss is not finite ({loss}) at step {step}. {_batch(work)}\n{REMEDY} No checkpoint holds this step."
        )


def _batch(work: Work) -> str:
    return f"The batch has the training rows {_rows([row for rows in work.slices for row in rows])}."


def _slice_and_rows(work: Work, report: Report) -> str:
    rows = _rows(list(work.slices[report.slice]))
    return f"in slice {report.slice} on replica {report.replica}, which has the training rows {rows}"


def _rows(rows: Sequence[int]) -> str:
    more = f" and {len(rows) - MAX_ROWS_SHOWN} more" if len(rows) > MAX_ROWS_SHOWN else ""
    return ", ".join(map(str, rows[:MAX_ROWS_SHOWN])) + more
