from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from .inputs import Shape, as_features, features


class MLP(nn.Module):
    def __init__(
        self, input_shape: Shape, num_outputs: int, hidden: Sequence[int], dropout: float, batch_norm: bool
    ) -> None:
        super().__init__()
        widths = [features(input_shape), *hidden]
        self.hidden = nn.Sequential()
        for before, after in pairwise(widths):
            self.hidden.append(nn.Linear(before, after))
            if batch_norm:
                self.hidden.append(nn.BatchNorm1d(after))
            self.hidden.append(nn.ReLU())
            if dropout:
                self.hidden.append(nn.Dropout(dropout))
        self.output = nn.Linear(widths[-1], num_outputs)

    def forward(self, rows: Tensor) -> Tensor:
        return self.output(self.hidden(as_features(rows, self.output.weight)))
