from torch import Tensor, nn

from .inputs import Shape, as_features, features


class Linear(nn.Linear):
    """Softmax or least-squares regression. `weight` and `bias` are constants to start from, or None for random ones."""

    def __init__(self, input_shape: Shape, num_outputs: int, weight: float | None, bias: float | None) -> None:
        super().__init__(features(input_shape), num_outputs)
        for parameter, value in ((self.weight, weight), (self.bias, bias)):
            if value is not None:
                nn.init.constant_(parameter, value)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(as_features(input, self.weight))
