import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torchmetrics import MeanAbsoluteError, MeanSquaredError

from runner.contracts import Config, Measure
from runner.engine import Data
from runner.errors import InputError

from .base import ConfiguredTask, logits_of


class Regression(ConfiguredTask):
    """One output for each number in a row's target. Every value counts, -100 included."""

    def __init__(self, data: Data, loss: Config, metrics: Mapping[str, Config | None], monitor: str | None) -> None:
        super().__init__(loss, metrics, monitor)
        self.num_outputs = math.prod(data.target_shape or ())
        self._torch_loss = loss["_target_"].startswith("torch.")
        self.metrics(self.num_outputs)  # A wrong metric is reported before training.

    def measure(self, output: Any, target: Any) -> Measure:
        if not isinstance(target, Tensor):
            return self.measure_any(output, target, len(logits_of(output)))
        if isinstance(output, Tensor) and output.numel() == target.numel():
            # Outputs of (n, 1) against targets of (n,) would broadcast to (n, n) without an error.
            output = output.reshape(target.shape)
            target = (
                target if target.is_floating_point() else target.to(torch.promote_types(output.dtype, torch.float32))
            )
        elif self._torch_loss:
            raise InputError(
                f"The model's output has the shape {tuple(logits_of(output).shape)}, and the targets have "
                f"{tuple(target.shape)}.\nGive the model an argument num_outputs, and make that many."
            )
        return self.measure_any(output, target, len(target))

    def metric_arguments(self, width: int) -> Config:
        return {"num_outputs": width}

    def update_metrics(self, output: Any, target: Tensor) -> int | None:
        if not self._nodes:
            return None
        shape = (len(target), self.num_outputs) if self.num_outputs > 1 else (len(target),)
        predictions, target = (part.cpu().double().reshape(shape) for part in (logits_of(output), target))
        for metric in self.metrics(self.num_outputs).values():
            self.feed(metric, predictions, target)
        return self.num_outputs

    def predict(self, output: Any, target: Tensor) -> dict[str, list[Any]]:
        columns = {}
        for name, values in (("prediction", logits_of(output)), ("target", target)):
            rows = values.cpu().double().reshape(len(target), -1)
            for number, column in enumerate(rows.T):
                columns[f"{name}_{number}" if rows.shape[1] > 1 else name] = column.tolist()
        return columns

    def _build_metric(self, name: str, width: int) -> Any:
        metric = super()._build_metric(name, width)
        # With one output these two average over all columns, which gives the one number that users expect.
        return super()._build_metric(name, 1) if isinstance(metric, MeanSquaredError | MeanAbsoluteError) else metric
