import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import ExplainedVariance, MeanAbsoluteError, MeanSquaredError, R2Score

from runner.contracts import Config, Measure
from runner.engine import Data, ask_host, on_host
from runner.errors import InputError

from .base import ConfiguredTask, logits_of, prediction_of, rows_where


class Regression(ConfiguredTask):
    """One output for each number in a row's target. Every value counts, -100 included.

    Where the data's encoding standardised the target, the loss is in those units, and metrics and predictions are in
    the target's own. There, NaN marks a new row whose target is unknown.
    """

    def __init__(self, data: Data, loss: Config, metrics: Mapping[str, Config | None], monitor: str | None) -> None:
        super().__init__(loss, metrics, monitor)
        self.num_outputs = math.prod(data.target_shape or ())
        encoded = (data.encoding or {}).get("target")
        self._units = (
            (encoded["mean"], encoded["scale"]) if isinstance(encoded, Mapping) and "scale" in encoded else None
        )
        self.metrics(self.num_outputs)  # A wrong metric is reported before training.

    def measure(self, output: Any, target: Any) -> Measure:
        if not isinstance(target, Tensor):
            parts = target.values() if isinstance(target, Mapping) and not isinstance(output, Tensor) else ()
            with_rows = next((one for one in parts if isinstance(one, Tensor) and one.ndim), None)
            return self.measure_any(output, target, len(prediction_of(output) if with_rows is None else with_rows))
        if isinstance(output, Tensor) and output.numel() == target.numel():
            # Outputs of (n, 1) against targets of (n,) would broadcast to (n, n) without an error.
            output = output.reshape(target.shape)
            if not target.is_floating_point():
                target = target.to(torch.promote_types(output.dtype, torch.float32))
            elif self._units and ask_host(target, lambda values: bool(np.isnan(values).any())):
                if not (known := ~on_host(target).isnan()).any():
                    return Measure(torch.zeros((), device=target.device), 0)
                output, target = rows_where(known.flatten(), output.flatten(), target.flatten())
        elif not self.takes_any_output:
            raise InputError(
                f"The model's output has the shape {tuple(logits_of(output).shape)}, and the targets have "
                f"{tuple(target.shape)}.\nGive the model an argument num_outputs, and make that many."
            )
        return self.measure_any(output, target, len(target))

    def metric_arguments(self, width: int) -> Config:
        return {"num_outputs": width}

    def dummy_example(self) -> tuple[int, Tensor, Tensor]:
        values = torch.ones((1, self.num_outputs) if self.num_outputs > 1 else 1, dtype=torch.float64)
        return self.num_outputs, values, values

    def update_metrics(self, output: Any, target: Tensor) -> int | None:
        if not self._nodes:
            return None
        shape = (len(target), self.num_outputs) if self.num_outputs > 1 else (len(target),)
        known = ~on_host(target).isnan().flatten() if self._units else None
        predictions, target = (part.double().reshape(shape) for part in (prediction_of(output), target))
        if known is not None:
            if not known.any():
                return None
            predictions, target = rows_where(known, predictions.flatten(), target.flatten())
        for metric in self.metrics(self.num_outputs).values():
            # These two have no unit, and their sums of squares cancel when the mean dwarfs the spread.
            if isinstance(metric, R2Score | ExplainedVariance):
                self.feed(metric, predictions, target)
            else:
                self.feed(metric, self._in_own_units(predictions), self._in_own_units(target))
        return self.num_outputs

    def predict(self, output: Any, target: Tensor) -> dict[str, list[Any]]:
        if not self._has_prediction:
            return self.plain_outputs(output)
        columns: dict[str, list[Any]] = {}
        for name, values in (("prediction", prediction_of(output)), ("target", target)):
            rows = self._in_own_units(values.cpu()).reshape(len(target), -1)
            for number, column in enumerate(rows.T):
                columns[f"{name}_{number}" if rows.shape[1] > 1 else name] = column.tolist()
        if self._units:
            columns["target"] = [_shortest_equivalent(value, *self._units) for value in columns["target"]]
        return columns

    def _in_own_units(self, values: Tensor) -> Tensor:
        values = values.double()
        return values * self._units[1] + self._units[0] if self._units else values

    def _build_metric(self, name: str, width: int) -> Any:
        metric = super()._build_metric(name, width)
        # With one output these two average over all columns, which gives the one number that users expect.
        return super()._build_metric(name, 1) if isinstance(metric, MeanSquaredError | MeanAbsoluteError) else metric


def _shortest_equivalent(value: float, mean: float, scale: float) -> float | None:
    """The shortest number within the rounding of a standardised float32, so that 254 does not return as 253.99999."""
    if math.isnan(value):
        return None
    slack = abs(value - mean) * 2**-24 + scale * 2**-50
    shorter = (0.0, *(float(f"{value:.{digits}g}") for digits in range(1, 17)))
    return next((number for number in shorter if abs(number - value) <= slack), value)
