"""Predicting each next token."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric

from runner.contracts import IGNORED_TARGET, Config, Measure
from runner.engine import Data
from runner.errors import InputError

from .base import logits_of
from .classification import Classification

MOST_PROBABILITIES_AT_ONCE = 2**22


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

    def measure(self, output: Any, target: Tensor) -> Measure:
        if self._weighted and (shape := logits_of(output).shape)[:-1] != target.shape:
            raise InputError(
                f"The model cannot read tokens: for {tuple(target.shape)} tokens it gave outputs of {tuple(shape)}.\n"
                "To train on text, set model=gpt, or bring a model that returns (rows, positions, vocabulary)."
            )
        return super().measure(output, target)

    def update_metrics(self, output: Any, target: Tensor) -> int | None:
        counted = self._counts(target)
        if not self._nodes or not counted.any():
            return None
        logits, target = logits_of(output).flatten(0, 1), target.flatten()
        width = logits.shape[1]
        metrics = self.metrics(width).values()
        # In parts, since a slice's probabilities over a large vocabulary would take gigabytes.
        parts = counted.flatten().nonzero()[:, 0].split(max(1, MOST_PROBABILITIES_AT_ONCE // width))
        with torch.autocast("cpu", enabled=False):
            for number, part in enumerate(parts):
                seen = logits[part].cpu().double().softmax(dim=1), target[part].cpu().long()
                for metric in metrics:
                    if number == 0:
                        self.feed(metric, *seen)
                    else:
                        metric.update(*seen)
        return width

    def predict(self, output: Any, target: Tensor) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {"prediction": [], "target": [], "tokens": [], "loss": []}
        for logits, tokens in zip(logits_of(output), target.cpu().long(), strict=True):
            counted = tokens != IGNORED_TARGET
            logits, tokens = logits.cpu()[counted].double(), tokens[counted]
            columns["prediction"].append(self._decode(logits.argmax(dim=1).tolist()))
            columns["target"].append(self._decode(tokens.tolist()))
            columns["tokens"].append(len(tokens))
            columns["loss"].append(F.cross_entropy(logits, tokens).item())
        return columns
