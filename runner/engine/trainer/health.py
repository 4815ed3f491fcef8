"""The tokens, the memory and the gradient's norm of a run, gathered without a wait for the device."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from runner.engine.device.memory import peak_memory
from runner.engine.device.transfer import Readback
from runner.engine.state.optimizers import parameters_of
from runner.engine.step import reports
from runner.engine.step.gradients import device_norms
from runner.engine.step.reports import Report

Norms = Readback[Any]
"""Of each tensor, as a list or as a tensor."""


class Health:
    def __init__(self, device: torch.device) -> None:
        self._device, self._peak, self._tokens = device, 0, 0
        self.wants_norm = False
        """Whether this step's is worth a pass over the gradients."""
        self._norms: dict[Hashable, Norms] = {}

    def add_batch(self, batch_reports: Sequence[Report]) -> None:
        for report in batch_reports:
            self._tokens += report.tokens
            self._peak = max(self._peak, report.peak_memory)

    def add_norms(self, known: dict[str, float] | None, read: Callable[[], Norms]) -> None:
        """Record the gradients' norms. If an optimizer makes several passes, the first counts, as for the loss."""
        if not self._norms and (known is not None or self.wants_norm):
            self._norms[None] = read() if known is None else Readback(list(known.values()))

    def add_optimizer(self, optimizer: Optimizer, scale: float) -> None:
        """Record the norms of an optimizer's gradients before its update, while still multiplied by `scale`."""
        if self.wants_norm and optimizer not in self._norms:
            held = [one.grad for one in parameters_of(optimizer) if one.grad is not None]
            norms = device_norms({str(number): _stored_values(one.detach()) for number, one in enumerate(held)})
            self._norms[optimizer] = Readback(norms if scale == 1 else norms / scale)

    def take_norms(self) -> list[Norms]:
        norms, self._norms = self._norms, {}
        return list(norms.values())

    def since_last_line(self, seconds: float) -> dict[str, float]:
        tokens, self._tokens, self._peak = self._tokens, 0, max(self._peak, peak_memory(self._device))
        return {"peak_memory": self._peak, **({"tokens_per_second": tokens / seconds} if tokens else {})}


def gradient_norm(norms: Sequence[Norms]) -> dict[str, float]:
    """The total gradient norm, or nothing for a step that made no update, as after an overflow in float16."""
    arrived = (part.wait() for part in norms)
    values = [value for part in arrived for value in (part.tolist() if isinstance(part, Tensor) else part)]
    norm = math.sqrt(reports.total(value * value for value in values))
    return {"train/gradient_norm": norm} if values and math.isfinite(norm) else {}


def _stored_values(gradient: Tensor) -> Tensor:
    return gradient if gradient.layout == torch.strided else gradient.to_sparse().coalesce().values()
