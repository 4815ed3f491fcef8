"""A plain model and its task as what the engine trains, inside a LightningModule."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from runner.contracts import Measure, Task
from runner.engine.device.determinism import kernels
from runner.engine.lightning.effects.attributes import engine_attributes
from runner.engine.step.learner import Evaluated
from runner.engine.step.reports import Report, logged_means


class TaskModule(pl.LightningModule):
    """The strategy runs the slices, so the steps here only serve code that calls them itself."""

    def __init__(self, model: nn.Module, task: Task, optimizers: Callable[[nn.Module], Any]) -> None:
        super().__init__()
        self.model = model
        self.task = task
        self._make_optimizers = optimizers

    def forward(self, inputs: Any) -> Any:
        return self.model(inputs)

    def training_step(self, batch: Any, *_: Any) -> Tensor:
        measure = self.task.measure(self.model(batch[0]), batch[1])
        return measure.loss / measure.weight

    validation_step = test_step = training_step

    def configure_optimizers(self) -> Any:
        return self._make_optimizers(self)


class TaskLearner:
    def __init__(self, model: nn.Module, task: Task, optimizers: Callable[[nn.Module], Any]) -> None:
        self.module: pl.LightningModule = TaskModule(model, task, optimizers)
        self.model, self.task, self.summed = model, task, task.summed
        self.has_hooks = self.keeps_outputs = False
        self._measured: Measure | None = None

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
        return ({}, values) if split else (values, {})

    def state(self) -> None:
        """A task gathers nothing from step to step."""

    def restore(self, state: dict[str, Any]) -> None:
        """A task gathers nothing from step to step."""

    def measure(self, batch: Any, index: int, rows: int) -> Measure:
        inputs, target = batch
        return self.task.measure(self.model(inputs), target)

    def run_whole(self, batch: Any, index: int, rows: int) -> tuple[Tensor, Measure]:
        measure = self.measure(batch, index, rows)
        if not measure.weight:  # No row counts, so no weight gets a gradient.
            return torch.zeros((), requires_grad=True), measure
        return measure.loss if self.summed else measure.loss / measure.weight, measure

    def evaluate(self, batch: Any, index: int, rows: int, split: str) -> Evaluated:
        inputs, target = batch
        output = self.model(inputs)
        measure = self._measured = self.task.measure(output, target)
        # Asked for deterministic kernels, torchmetrics counts through a matrix of rows × bins, which can take
        # gigabytes. Counting in integers gives one result anyway.
        with kernels(deterministic=False):
            width = self.task.update_metrics(output, target)
        if width is None:
            return Evaluated(measure, {})
        return Evaluated(measure, {f"{split}/{name}": f"{width}/{name}" for name in self.task.metrics(width)})

    def predict(self, batch: Any) -> Mapping[str, Sequence[Any]]:
        inputs, target = batch
        return self.task.predict(self.model(inputs), target)

    def metric(self, key: str) -> nn.Module:
        width, _, name = key.partition("/")
        return self.task.metrics(int(width))[name]

    def roots(self) -> Mapping[str, Any]:
        return {"model": self.model, "task": self.task}

    def untracked(self, owner: Any) -> Collection[str]:
        return engine_attributes(owner)
