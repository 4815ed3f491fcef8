"""Predicting each next token."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.classification import MulticlassAccuracy

from runner.contracts import IGNORED_TARGET, Config, Measure
from runner.engine import Data
from runner.errors import InputError

from .base import logits_of, prediction_of
from .classification import Classification

MAX_PROBABILITIES_AT_ONCE = 2**22


class RoutedLogits(NamedTuple):
    """What a mixture of experts returns."""

    logits: Tensor
    routing: Tensor
    """The routers' logits, of (rows, positions, layers, experts)."""


class Perplexity(Metric):
    """From probabilities of (tokens, vocabulary), which the other metrics take too; torchmetrics' takes logits."""

    higher_is_better = False
    full_state_update = False
    surprise: Tensor
    tokens: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("surprise", torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("tokens", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, probabilities: Tensor, target: Tensor) -> None:
        self.surprise -= probabilities.gather(1, target[:, None]).log().sum()
        self.tokens += len(target)

    def compute(self) -> Tensor:
        return (self.surprise / self.tokens).exp()


class LanguageModel(Classification):
    """Logits of (rows, positions, vocabulary) meet targets of (rows, positions), which the data has already shifted.

    The loss is the mean over the batch's counted tokens. A target of -100 is not counted.
    """

    def __init__(self, data: Data, loss: Config, metrics: Mapping[str, Config | None], monitor: str | None) -> None:
        if len(data.target_shape or ()) != 1 or data.example[1].is_floating_point():
            raise InputError(
                "task=language_model needs a row of token numbers as each target, and the data has none.\n"
                "Set data=text, or task=auto."
            )
        super().__init__(data, loss, metrics, monitor, class_weights=None)
        self._decode = getattr(data.train.dataset, "decode", list)
        self._balancing_loss: Callable[[Sequence[Tensor], Tensor], Tensor] | None = None

    def add_balancing_loss(self, loss: Callable[[Sequence[Tensor], Tensor], Tensor]) -> None:
        """Add a load-balancing loss. It spans the whole batch, so the total is no longer a sum over rows."""
        self._balancing_loss, self.is_sum_over_rows = loss, False

    def measure(self, output: Any, target: Tensor) -> Measure:
        if self._weighted and (shape := logits_of(output).shape)[:-1] != target.shape:
            raise InputError(
                f"The model cannot read tokens: for {tuple(target.shape)} tokens it gave outputs of {tuple(shape)}.\n"
                "To train on text, set model=gpt, or bring a model that returns (rows, positions, vocabulary)."
            )
        measure = super().measure(output if self._balancing_loss is None else output.logits, target)
        is_count = self._weighted and self.loss.weight is None
        measure = measure._replace(tokens=measure.weight if is_count else self._counts(target).sum())
        if self._balancing_loss is None:
            return measure
        is_read = (target != IGNORED_TARGET).flip(1).cumsum(1).flip(1) > 0  # Padding follows the last target.
        layers = output.routing.flatten(0, 1).unbind(1)
        self.is_sum_over_rows = False  # A loss that returns a pair would have declared it one.
        balance = self._balancing_loss(layers, is_read) if target.ne(IGNORED_TARGET).any() else 0
        return measure._replace(loss=measure.loss + balance * measure.weight)

    def _feed_logits(self, logits: Tensor, target: Tensor) -> int:
        width = logits.shape[1]
        metrics = list(self.metrics(width).values())
        if not logits.is_cpu and all(map(_needs_one_value_per_token, metrics)):
            self.feed_by_token(metrics, logits, target)
            return width
        # In parts, since a slice's probabilities over a large vocabulary would take gigabytes.
        tokens = max(1, MAX_PROBABILITIES_AT_ONCE // width)
        for number, (part, wanted) in enumerate(zip(logits.split(tokens), target.split(tokens), strict=True)):
            probabilities = part.double().softmax(dim=1)
            for metric in metrics:
                self.feed(metric, probabilities, wanted, reset=number == 0)
        return width

    def feed_by_token(self, metrics: Sequence[Metric], logits: Tensor, target: Tensor) -> None:
        """Update metrics with one value per token. On a GPU, all probabilities would cost a whole forward pass."""
        for metric in metrics:
            if isinstance(metric, Perplexity):
                exact = logits.to(torch.promote_types(logits.dtype, torch.float32))
                surprise = F.cross_entropy(exact, target, reduction="none").double()
                self.feed(metric, (-surprise).exp()[:, None], torch.zeros_like(target))
            else:
                self.feed(metric, logits.argmax(dim=1), target)

    def predict(self, output: Any, target: Tensor) -> dict[str, list[Any]]:
        if not self._has_prediction:
            return self.plain_outputs(output)
        columns: dict[str, list[Any]] = {"prediction": [], "target": [], "tokens": [], "loss": []}
        for logits, tokens in zip(prediction_of(output), target.cpu().long(), strict=True):
            counted = tokens != IGNORED_TARGET
            logits, tokens = logits.cpu()[counted].double(), tokens[counted]
            columns["prediction"].append(self._decode(logits.argmax(dim=1).tolist()))
            columns["target"].append(self._decode(tokens.tolist()))
            columns["tokens"].append(len(tokens))
            columns["loss"].append(F.cross_entropy(logits, tokens).item())
        return columns


def _needs_one_value_per_token(metric: Metric) -> bool:
    return type(metric) is Perplexity or (type(metric) is MulticlassAccuracy and metric.top_k == 1)
