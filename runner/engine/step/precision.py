"""trainer.precision, with a loss scale that every layout shares."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from runner.engine.device.transfer import to_device

# The rule and the numbers of torch's GradScaler, whose own state lives on one device and with one optimizer.
FIRST_SCALE = 2.0**16
GROWTH_INTERVAL = 2000
# Far below any scale that helps, so a gradient that still overflows here is really not finite.
MIN_SCALE = 2.0**-14
TRUE_TYPES: dict[int | str, torch.dtype] = {64: torch.float64, "bf16-true": torch.bfloat16}


class Precision:
    def __init__(self, precision: int | str, device: torch.device, keeps_types: bool = False) -> None:
        """With `keeps_types`, floats are not cast to float32, as in Lightning, since a script may set its dtypes."""
        self._keeps_types = keeps_types and precision not in TRUE_TYPES
        self.name = f"{precision}-true" if isinstance(precision, int) else precision
        self.device = device
        self.dtype = TRUE_TYPES.get(precision, torch.float32)
        self.autocast_dtype = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(str(precision))
        self.scales = precision == "16-mixed"
        self.scale = FIRST_SCALE if self.scales else 1.0
        self.good_steps = 0

    def prepare(self, batch: Any) -> Any:
        """A slice's batch on the device, with its floats in the model's type."""
        if type(batch) is list and all(type(part) is Tensor for part in batch):
            return [self._prepare(part) for part in batch]
        return apply_to_collection(batch, Tensor, self._prepare)

    def _prepare(self, tensor: Tensor) -> Tensor:
        dtype = self.dtype if tensor.is_floating_point() and not self._keeps_types else tensor.dtype
        is_ready = tensor.device == self.device and dtype == tensor.dtype
        return tensor if is_ready else to_device(tensor, self.device, dtype)

    def computing(self) -> AbstractContextManager[Any]:
        if self.autocast_dtype is not None:
            return torch.autocast(self.device.type, self.autocast_dtype)
        return nullcontext() if self.dtype == torch.float32 else _by_default(self.dtype)

    @property
    def can_back_off(self) -> bool:
        return self.scales and self.scale > MIN_SCALE

    def update_scale(self, overflowed: bool) -> None:
        if not self.scales:
            return
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed:
            self.scale /= 2
        elif self.good_steps == GROWTH_INTERVAL:
            self.scale, self.good_steps = min(2 * self.scale, 2.0**126), 0


@contextmanager
def _by_default(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)
