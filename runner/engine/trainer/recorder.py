"""Gathering each step's numbers into metrics.jsonl, and into what callbacks monitor."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from runner.contracts import Member
from runner.engine.assembly.experiment import Experiment
from runner.engine.data.accumulation import StepPosition
from runner.engine.data.splits import kind_of
from runner.engine.lightning.logging.logger import RunLogger
from runner.engine.lightning.optimizers import rate_of
from runner.engine.step import logger_calls, reports
from runner.engine.step.reports import Report
from runner.engine.trainer.health import Health, Norms, gradient_norm
from runner.records.folder import METRICS
from runner.records.metrics import add_line, cut_back

BAR_SECONDS = 0.1


class Recorder(RunLogger):
    """Writes metrics.jsonl, on the leader. It is also the Trainer's logger, so callbacks' values join each line."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._split = experiment, "val"
        self._process, self._precision = experiment.process, experiment.precision
        self._every = experiment.config["trainer"]["log_every_n_steps"]
        self.batch_rows = 1
        """Those of the batch that hooks are being given."""
        self.health = Health(experiment.device)
        self._unwritten: tuple[dict[str, Any], list[Norms]] | None = None
        """A line whose norm is still on the GPU. It arrives with the next step's one wait."""
        self.samples = 0
        self.replica_rows: Counter[int] = Counter()
        self.totals: Counter[str] = Counter()
        """A strategy's own counts, for the summary."""
        self.results: dict[str, dict[str, Any]] = {}
        """The metrics of the current weights, by split."""
        self.step_values: dict[str, Any] = {}
        """Written if this step is logged."""
        self._due: dict[str, Any] = {}
        self._reports: Sequence[Report] = ()
        self.borrowed_folder: str | None = None
        """Stands for `save_dir` in a replica that cannot ask the leader for it."""
        self._shown = 0.0
        self._members: list[Member] = []
        """Those that trained at the last step. A step at which they change is always logged."""
        self._start_clock(0.0)

    @property
    def save_dir(self) -> str:
        return self.borrowed_folder or super().save_dir

    def _start_clock(self, seconds: float) -> None:
        now = time.monotonic()
        self._began = now - seconds
        self._last_line = now, self.replica_rows.total(), self._process.waited

    def progress(self) -> dict[str, Any]:
        """The counters that checkpoints lack, and that another replica needs to take over as the leader."""
        return {"seconds": time.monotonic() - self._began, "rows": list(self.replica_rows.items())}

    def carry_on(self, progress: Mapping[str, Any]) -> None:
        self.replica_rows = Counter(dict(progress["rows"]))
        self._start_clock(progress["seconds"])

    def _add_pace(self, record: dict[str, Any]) -> None:
        """The time so far, and how the time since the last line was spent."""
        then, rows_then, waited_then = self._last_line
        now, rows, waited = self._last_line = time.monotonic(), self.replica_rows.total(), self._process.waited
        span = max(now - then, 1e-9)
        record |= {
            "seconds": now - self._began,
            "samples_per_second": (rows - rows_then) / span,
            "waiting_share": (waited - waited_then) / span,
        }
        _add_new(record, self.health.since_last_line(span))

    def add_batch(self, trainer: pl.Trainer, batch_reports: Sequence[Report], position: StepPosition) -> Tensor:
        """Returns the batch's mean loss."""
        self.flush()
        self.health.add_batch(batch_reports)
        begins_step, is_last = (
            position.begins_step,
            position.ends_step and position.step == self._experiment.total_steps,
        )
        ends_epoch = is_last or position.batch_idx + 1 == self._experiment.accumulation_schedule.batches_per_epoch
        self.results, self._reports = {}, batch_reports if begins_step else [*self._reports, *batch_reports]
        for report in batch_reports:
            self.samples += report.rows
            self.replica_rows[report.replica] += report.rows
        loss = reports.mean_loss(self._reports)
        values, closing = map(_scalars, self._experiment.learner.merge_reports(None, batch_reports, ends_epoch))
        self._due |= closing
        self.add_calls(logger_calls.carried_by(batch_reports))
        _monitor(trainer, values | closing)
        self.step_values |= {"lr": rate_of(trainer.optimizers), "train/loss": loss, **values}
        if self._precision.scales:
            self.step_values["loss_scale"] = self._precision.scale
        mean = torch.tensor(loss or 0.0, dtype=torch.float64)
        is_the_users = any("train/loss" in report.extra.get("how", ()) for report in batch_reports)
        if loss is not None and not is_the_users:
            trainer.callback_metrics["train/loss"] = mean
        return mean if begins_step else mean_loss(batch_reports)

    @property
    def validation(self) -> dict[str, Any]:
        """The latest results of all validation loaders."""
        return {k: v for split, results in self.results.items() if kind_of(split) == "val" for k, v in results.items()}

    def add_results(self, trainer: pl.Trainer, split: str, results: dict[str, Any]) -> None:
        if trainer.sanity_checking:
            return _monitor(trainer, _scalars(results))
        self.results[split] = results
        self._split, scalars = split, _scalars(results)
        _monitor(trainer, scalars)
        if trainer.state.fn == "fit":
            self._due |= scalars

    def add_numbers(self, numbers: Mapping[str, float]) -> None:
        values = {name: value for name, value in numbers.items() if name != "epoch"}
        self._due |= values
        if self._experiment.module.trainer.evaluating and self._split in self.results:  # From a hook at its end.
            self.results[self._split] |= values

    def finalize(self, status: str) -> None:
        """Pass on what hooks have logged since the last line."""
        due, self._due = self._due, {}
        self.pass_on({k: v for k, v in due.items() if not any(k in one for one in self.results.values())})

    def end_step(self, step: int, last: bool, more: Callable[[], Mapping[str, float]]) -> None:
        due, self._due = self._due, {}
        values, self.step_values = self.step_values, {}
        process, members, norms = self._process, self._process.assignment.members, self.health.take_norms()
        is_full_start = step == 1 and len(members) == self._experiment.batching.replicas
        is_changed = process.assignment.logs_replicas and members != self._members and not is_full_start
        self._members, logged = members, last or due or step % self._every == 0 or is_changed
        is_shown = process.is_leader and (logged or time.monotonic() - self._shown > BAR_SECONDS)
        # Where any replica may come to lead, each sends every line, and the supervisor writes one.
        if not (is_shown or (logged and process.regroups)):
            return
        self._shown = time.monotonic()
        record = {
            "step": step,
            "samples": self.samples,
            "epoch": self._experiment.accumulation_schedule.epoch_of(step),
            **values,
        }
        _add_new(record, due)
        by_replica = attrgetter("replica")
        for replica, its_reports in groupby(sorted(self._reports, key=by_replica), by_replica):
            loss = reports.mean_loss(list(its_reports))
            if loss is not None and math.isfinite(loss):
                record[f"replica/{replica}/loss"] = loss
        self.flush()  # After a step that a hook has skipped.
        if not logged:
            return process.emit("step", record=record)
        record |= more()
        self._add_pace(record)
        if process.assignment.logs_replicas:
            record["replicas"] = len(members)
        self._unwritten = record, norms
        if last or all(part.has_arrived for part in norms):
            self.flush()

    def flush(self, may_wait: bool = True) -> None:
        if self._unwritten:
            (record, norms), self._unwritten = self._unwritten, None
            if may_wait or all(part.has_arrived for part in norms):
                _add_new(record, gradient_norm(norms))
            if not self._process.regroups:
                add_line(Path(self.save_dir) / METRICS, record)
            self._process.emit("record", record=record)

    def forget_after(self, step: int) -> None:
        self._start_clock(cut_back(Path(self.save_dir) / METRICS, step, self._process.note))


def mean_loss(batch_reports: Sequence[Report]) -> Tensor:
    return torch.tensor(reports.mean_loss(batch_reports) or 0.0, dtype=torch.float64)


def _add_new(record: dict[str, Any], values: Mapping[str, Any]) -> None:
    record |= {name: value for name, value in values.items() if name not in record}


def _scalars(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if isinstance(value, int | float)}


def _monitor(trainer: pl.Trainer, values: Mapping[str, float]) -> None:
    for name, value in values.items():
        # Lightning lets a value that is logged both ways be monitored under its plain name.
        for alias in {name, name.removesuffix("_epoch").removesuffix("_step")}:
            trainer.callback_metrics[alias] = torch.tensor(value, dtype=torch.float64)
