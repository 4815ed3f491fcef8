import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torchmetrics import Metric

from runner.contracts import IGNORED_TARGET, Config, Measure
from runner.engine import Data, ask_host, on_host
from runner.errors import InputError

from .base import ConfiguredTask, logits_of, prediction_of, rows_where

WEIGHTED_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss)
BINARY_LOSSES = (nn.BCEWithLogitsLoss, nn.BCELoss)
MAX_PROBABILITY_COLUMNS = 100
FEW_TARGETS = 256
# More rows than these are read one by one only if the model asks for the number of classes.
FEW_ROWS = 4096
SAMPLED_ROWS = 256


class Classification(ConfiguredTask):
    """Outputs are logits, one per class; a single logit is that of class 1. Metrics are given probabilities.

    Targets are class numbers, one or several per row. A target of -100 is not counted.
    """

    def __init__(
        self,
        data: Data,
        loss: Config,
        metrics: Mapping[str, Config | None],
        monitor: str | None,
        class_weights: Sequence[float] | None,
    ) -> None:
        super().__init__(loss, metrics, monitor)
        self._weighted = type(self.loss) in WEIGHTED_LOSSES
        self.is_sum_over_rows |= self._weighted
        self._binary = isinstance(self.loss, BINARY_LOSSES)
        if self._weighted and data.task == "regression":
            raise InputError(
                "task=classification needs class numbers, and the data's targets are floats.\n"
                "Make the targets integers, or set task=regression."
            )
        is_small = all(split.is_read_in_bulk or split.rows <= FEW_ROWS for split in data.splits.values())
        is_declared = data.class_names or any(hasattr(data.train.dataset, name) for name in ("num_classes", "classes"))
        known = data.num_classes if is_small or is_declared else len(class_weights or ())
        self._count_classes = partial(int, known) if known else lambda: data.num_classes
        self.first_width = max(2, known or _sampled_classes(data))
        """The classes that the data is known to have. The model's output gives the metrics their width."""
        self._check_binary(self.first_width)
        self._class_names = data.class_names
        self._cross_entropy: Callable[..., Tensor] = F.cross_entropy
        self._class_weights: Tensor | None
        self.register_buffer("_class_weights", None, persistent=False)
        if class_weights is not None:
            self._set_class_weights(class_weights)
        self.metrics(self.first_width)  # A wrong metric is reported before training.

    @property
    def num_outputs(self) -> int:
        return 1 if self._binary else self._count_classes()

    def _check_binary(self, classes: int) -> None:
        if self._binary and classes > 2:
            raise InputError(
                f"task.loss is a {type(self.loss).__name__}, which takes two classes, and the data has {classes}.\n"
                "Set task.loss._target_=torch.nn.CrossEntropyLoss."
            )

    def _build_metric(self, name: str, width: int) -> Any:
        metric = super()._build_metric(name, width)
        if _is_binary(metric) and width > 2:
            raise InputError(
                f"task.metrics.{name} is a {type(metric).__name__}, and the data has {width} classes.\n"
                "Name its Multiclass form."
            )
        return metric

    def compile_loss(self) -> None:
        """Compile the loss. Over a large vocabulary, the plain one writes all logits twice more, in float32."""
        self._cross_entropy = torch.compile(F.cross_entropy, dynamic=False)

    def measure(self, output: Any, target: Tensor) -> Measure:
        if not self._weighted:
            return self._measure_counted(output, target)
        as_fetched = target
        logits, target = _by_position(logits_of(output), target.long())
        all_count = ask_host(as_fetched, partial(self._check_classes, logits.shape[1]))
        weights = self._weights(logits)
        weight: Tensor | int = len(target)
        if weights is not None or not all_count:
            target, weight = self._counted(target, weights)
        settings = {"weight": weights, "ignore_index": self.loss.ignore_index, "reduction": "sum"}
        if isinstance(self.loss, nn.NLLLoss):
            return Measure(F.nll_loss(logits, target, **settings), weight)
        return Measure(
            self._cross_entropy(logits, target, label_smoothing=self.loss.label_smoothing, **settings), weight
        )

    def _check_classes(self, width: int, target: NDArray[Any]) -> bool:
        """Refuse a class that the model has no output for. Returns whether every target is sure to count."""
        # For a small slice, NumPy's reductions would cost more than the loss itself.
        values = target.ravel().tolist() if target.size <= FEW_TARGETS else [target.min(), target.max()]
        smallest, largest = int(min(values)), int(max(values))
        if smallest >= 0 and largest < width:
            return not smallest <= self.loss.ignore_index <= largest
        counted = target * self._counts(target)
        smallest, largest = int(counted.min()), int(counted.max())
        if largest >= width:
            raise InputError(
                f"The data has the class {largest}, and the model has {width} outputs.\n"
                "Give the model an argument num_outputs, and make that many."
            )
        if smallest < 0:
            raise InputError(
                f"The data has the class {smallest}. Number the classes from 0, and give {IGNORED_TARGET} to a "
                "target that is not to be counted."
            )
        return False

    def _weights(self, logits: Tensor) -> Tensor | None:
        if self._class_weights is None:
            return self.loss.weight
        if len(self._class_weights) != logits.shape[1]:
            raise InputError(
                f"task.class_weights has {len(self._class_weights)} entries, and the model has {logits.shape[1]} "
                "outputs.\nGive one for each."
            )
        return self._class_weights.to(torch.promote_types(logits.dtype, torch.float32))

    def _counts(self, target: Any) -> Any:
        """For each target, whether it is counted."""
        return (target != IGNORED_TARGET) & (target != getattr(self.loss, "ignore_index", IGNORED_TARGET))

    def _counted(self, target: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        """The targets as the loss is to see them, and the weight of those that count."""
        counted = self._counts(target)
        weight = counted.sum() if weights is None else (weights[target * counted] * counted).sum()
        return target.masked_fill(~counted, self.loss.ignore_index), weight

    def can_score(self, prediction: Any, target: Any) -> bool:
        if not isinstance(prediction, Tensor) or not isinstance(target, Tensor):
            return False
        width, rest = divmod(prediction.numel(), target.numel())
        return not rest and (width in (1, self.first_width) or width == self.num_outputs)

    def metric_arguments(self, width: int) -> Config:
        return {"task": "multiclass", "num_classes": width}

    def update_metrics(self, output: Any, target: Tensor) -> int | None:
        if not self._nodes:
            return None
        logits, target = self._counted_positions(output, target)
        return self._feed_logits(logits, target) if len(target) else None

    def _feed_logits(self, logits: Tensor, target: Tensor) -> int:
        """Update every metric from logits of (targets, classes), and return the number of classes."""
        # Given logits, torchmetrics would guess separately for each slice whether they are probabilities.
        probabilities = self._probabilities(logits.double())
        width = probabilities.shape[1]
        for metric in self.metrics(width).values():
            self.feed(metric, probabilities, target)
        return width

    def feed(self, metric: Metric, predictions: Tensor, target: Tensor, reset: bool = True) -> None:
        super().feed(metric, predictions[:, 1] if _is_binary(metric) else predictions, target, reset)

    def targets_per_row(self, data: Data) -> int:
        return math.prod(data.target_shape or ())

    def dummy_example(self) -> tuple[int, Tensor, Tensor]:
        width = self.first_width
        return width, torch.full((1, width), 1 / width, dtype=torch.float64), torch.zeros(1, dtype=torch.int64)

    def _counted_positions(self, output: Any, target: Tensor) -> Sequence[Tensor]:
        counted = self._counts(on_host(target).long()).flatten()
        positions = _by_position(prediction_of(output), target.long())
        return positions if counted.all() else rows_where(counted, *positions)

    def predict(self, output: Any, target: Tensor) -> dict[str, list[Any]]:
        if not self._has_prediction:
            return self.plain_outputs(output)
        logits, _ = _by_position(prediction_of(output).cpu().double(), target)
        probabilities = self._probabilities(logits)
        likeliest = probabilities.max(dim=1)
        shape = (len(target), -1) if target.numel() > len(target) else (-1,)
        names = dict(enumerate(self._class_names or ()))
        columns = {"prediction": likeliest.indices, "probability": likeliest.values, "target": target}
        if probabilities.shape[1] <= MAX_PROBABILITY_COLUMNS:
            columns |= {f"probability_{names.get(number, number)}": one for number, one in enumerate(probabilities.T)}
        found = {name: column.reshape(shape).tolist() for name, column in columns.items()}
        if names and len(shape) == 1:
            found["prediction"] = [names.get(number, number) for number in found["prediction"]]
            found["target"] = [names.get(number) for number in found["target"]]
        return found

    def _probabilities(self, logits: Tensor) -> Tensor:
        if logits.shape[1] > 1:
            return F.softmax(logits, dim=1)
        positive = logits if isinstance(self.loss, nn.BCELoss) else logits.sigmoid()
        return torch.cat([1 - positive, positive], dim=1)

    def _measure_counted(self, output: Any, target: Tensor) -> Measure:
        """Apply a custom loss to the counted targets alone, since it may not ignore -100."""
        count = ask_host(target, lambda values: int((values != IGNORED_TARGET).sum()))
        if self._binary:
            self._check_binary(ask_host(target, lambda values: max(2, int(values.max()) + 1)))
        if count == 0:
            return Measure(torch.zeros((), device=target.device), 0)
        if count < target.numel() and isinstance(output, Tensor):
            output, target = rows_where((on_host(target) != IGNORED_TARGET).flatten(), *_by_position(output, target))
        if self._binary:
            target = target.view_as(output).to(output.dtype)
        return self.measure_any(output, target, count)

    def _set_class_weights(self, class_weights: Sequence[float]) -> None:
        if not self._weighted:
            raise InputError(
                "task.class_weights works with CrossEntropyLoss and NLLLoss. Weight the classes inside your own "
                "task.loss, and return the pair (sum, weight) from it."
            )
        if len(class_weights) < self.first_width:
            raise InputError(
                f"task.class_weights has {len(class_weights)} entries, and the data has {self.first_width} classes.\n"
                f"Give one for each, as in task.class_weights=[{','.join('1' * self.first_width)}]."
            )
        self._has_default_loss = False
        self._class_weights = torch.tensor(class_weights, dtype=torch.float64)


def _sampled_classes(data: Data) -> int:
    if not isinstance(data.example[1], Tensor):
        return data.num_classes  # That call raises an error for such targets.
    numbers = range(0, data.train.rows, -(-data.train.rows // SAMPLED_ROWS))
    return 1 + max(int(data.train.pair(number)[1].max()) for number in numbers)


def _by_position(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Logits of (positions, classes) and targets of (positions,). Classes lie on the last axis, or else the second."""
    if logits.ndim > 2 and logits.shape[:-1] != target.shape:
        logits = logits.movedim(1, -1)
    return logits.reshape(target.numel(), -1), target.reshape(-1)


def _is_binary(metric: nn.Module) -> bool:
    return any(kind.__name__.startswith("Binary") for kind in type(metric).__mro__)
