"""The `Learner` for a plain model and its task, which it wraps in a LightningModule."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from runner.contracts import Measure, Task
from runner.engine.data.rows import forward
from runner.engine.device.determinism import kernels
from runner.engine.device.randomness import own_randomness
from runner.engine.evaluation.joining import in_order
from runner.engine.evaluation.metric_calls import Call, Journal, replay, results, same_randomness
from runner.engine.evaluation.metric_states import find
from runner.engine.lightning.effects.attributes import engine_attributes
from runner.engine.step.reports import Report, logged_means
from runner.errors import InputError
from runner.internals.torch import default_group
from runner.internals.torchmetrics import count_classes_linearly
from runner.progress import warn


class TaskModule(pl.LightningModule):
    """Wraps a plain model. The strategy runs the slices, so these steps only serve code that calls them directly."""

    def __init__(self, model: nn.Module, task: Task, optimizers: Callable[[nn.Module], Any]) -> None:
        super().__init__()
        self.model = model
        self.task = task
        self._make_optimizers = optimizers

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return self.model(*inputs, **named)

    def measure(self, output: Any, target: Any, rows: int) -> Measure:
        task: Any = self.task
        return (
            task.models_loss(output, rows)
            if getattr(task, "takes_models_loss", False)
            else task.measure(output, target)
        )

    def training_step(self, batch: Any, *_: Any) -> Tensor:
        measure = self.measure(*forward(self.model, batch), rows=1)
        return measure.loss / measure.weight

    validation_step = test_step = training_step

    def configure_optimizers(self) -> Any:
        return self._make_optimizers(self)


class TaskLearner:
    def __init__(self, model: nn.Module, task: Task, optimizers: Callable[[nn.Module], Any]) -> None:
        self.module = TaskModule(model, task, optimizers)
        self.model, self.task, self.summed = model, task, task.summed
        self.has_hooks = self.keeps_outputs = self.evaluates_in_order = False
        self._measured: Measure | None = None
        self._width: int | None = None
        count_classes_linearly()

    @property
    def output(self) -> Tensor | None:
        return None if self._measured is None else self._measured.loss / self._measured.weight

    def can_score(self, split: str) -> bool:
        return True

    def backward(self, loss: Tensor, gradient: Tensor) -> None:
        loss.backward(gradient)

    def transferred(self, batch: Any, split: str) -> Any:
        return batch

    def merge_reports(
        self, split: str | None, reports: Sequence[Report], ends_epoch: bool = True
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        values = {f"{split or 'train'}/{name}": value for name, value in logged_means(reports).items()}
        return ({}, values | self._scores(split, reports)) if split else (values, {})

    def state(self) -> None:
        """A task gathers nothing from step to step."""

    def restore(self, state: dict[str, Any]) -> None:
        """A task gathers nothing from step to step."""

    def measure(self, batch: Any, index: int, rows: int) -> Measure:
        return self.module.measure(*forward(self.model, batch), rows)

    def run_whole(self, batch: Any, index: int, rows: int) -> tuple[Tensor, Measure]:
        measure = self.measure(batch, index, rows)
        if not measure.weight:  # No row counts, so no weight gets a gradient.
            return torch.zeros((), requires_grad=True), measure
        return measure.loss if self.summed else measure.loss / measure.weight, measure

    def evaluate(self, batch: Any, index: int, rows: int, split: str) -> Measure:
        output, target = forward(self.model, batch)
        measure = self._measured = self.module.measure(output, target, rows)
        width, calls = self._update_metrics(output, target)
        return measure if width is None else measure._replace(extra={**measure.extra, "calls": calls, "width": width})

    def _update_metrics(self, output: Any, target: Any) -> tuple[int | None, list[Call]]:
        journal = Journal(self._metrics(self._width) if self._width else {}, training=False)
        # Asked for deterministic kernels, torchmetrics counts through a matrix of rows × bins, which can take
        # gigabytes. Counting in integers gives one result anyway.
        with kernels(deterministic=False), journal.recording(), own_randomness():
            width = self.task.update_metrics(output, target)
        if width not in (None, self._width):  # Only now is it known which metrics to record.
            self._width = width
            return self._update_metrics(output, target)
        return width, [call for call in journal.calls if call.method != "reset"]

    def _metrics(self, width: int) -> dict[str, Metric]:
        named = self.task.metrics(width).items()
        return {path: one for name, metric in named for path, one in find(metric, f"task.metrics.{name}").items()}

    def _scores(self, split: str, reports: Sequence[Report]) -> dict[str, Any]:
        scores: dict[str, Any] = {}
        widths = sorted({report.extra["width"] for report in reports if "width" in report.extra})
        if len(widths) > 1:
            raise InputError(
                f"The model gives {widths[0]} outputs for some {split} rows and {widths[-1]} for others, which no "
                "metric can add up.\nSet each of task.metrics to null."
            )
        for width in widths:
            for metric in self.task.metrics(width).values():
                metric.cpu().reset()
            by_path = self._metrics(width)
            # Every replica has all slices' calls, so no metric is to sync.
            with kernels(deterministic=False), default_group(None), same_randomness():
                for piece in in_order(reports):
                    replay(by_path[piece.call.path], piece.call)
                for name, metric in self.task.metrics(width).items():
                    try:
                        scores |= results(f"{split}/{name}", metric)
                    except ValueError as error:  # Such as R² of a single row.
                        warn(f"{split}/{name} cannot be computed: {error}")
                        scores[f"{split}/{name}"] = math.nan
                    metric.reset()
        return scores

    def predict(self, batch: Any) -> Mapping[str, Sequence[Any]]:
        return self.task.predict(*forward(self.model, batch))

    def roots(self) -> Mapping[str, Any]:
        return {"model": self.model, "task": self.task}

    def untracked(self, owner: Any) -> Collection[str]:
        return engine_attributes(owner)
