"""model=gated: one hidden layer of gated linear units."""

import math

from torch import Tensor, nn


class Gated(nn.Module):
    def __init__(self, input_shape: tuple[int, ...], num_outputs: int, width: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(math.prod(input_shape), 2 * width)
        self.output = nn.Linear(width, num_outputs)

    def forward(self, rows: Tensor) -> Tensor:
        return self.output(nn.functional.glu(self.hidden(rows.flatten(1))))
