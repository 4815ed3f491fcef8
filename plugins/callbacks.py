"""Lightning callbacks with safer defaults."""

from functools import partial
from typing import Any

from pytorch_lightning.callbacks import EMAWeightAveraging, WeightAveraging
from torch import Tensor


class EMA(EMAWeightAveraging):
    """Lightning's EMA with TensorFlow's warm-up of the decay. Without it, the initial weights dominate a short run."""

    def __init__(self, decay: float = 0.999, device: Any = None, use_buffers: bool = True, **schedule: Any) -> None:
        super().__init__(device, use_buffers, decay, **schedule)
        WeightAveraging.__init__(self, device, use_buffers, avg_fn=partial(_average, decay))


def _average(most: float, average: Tensor, weight: Tensor, updates: Tensor) -> Tensor:
    decay = ((1 + updates.double()) / (10 + updates)).clamp(max=most)
    return decay * average + (1 - decay) * weight
