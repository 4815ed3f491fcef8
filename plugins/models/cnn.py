from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from runner.errors import InputError

from .inputs import Shape, as_floats, image_shape


class CNN(nn.Module):
    """Blocks of a 3×3 convolution, a ReLU and a 2×2 max-pool, then two dense layers."""

    def __init__(
        self,
        input_shape: Shape,
        num_outputs: int,
        channels: Sequence[int],
        padding: int,
        hidden: int,
        batch_norm: bool,
        dropout: float,
    ) -> None:
        super().__init__()
        self.shape = depth, height, width = image_shape(input_shape, "cnn")
        self.blocks = nn.Sequential()
        for before, after in pairwise([depth, *channels]):
            self.blocks.append(nn.Conv2d(before, after, 3, padding=padding, bias=not batch_norm))
            if batch_norm:
                self.blocks.append(nn.BatchNorm2d(after))
            self.blocks.extend([nn.ReLU(), nn.MaxPool2d(2)])
            height, width = ((side + 2 * padding - 2) // 2 for side in (height, width))
            if min(height, width) < 1:
                raise InputError(
                    f"model.channels={list(channels)} halves images of {self.shape[1]}×{self.shape[2]} to nothing.\n"
                    "List fewer channels, or raise model.padding."
                )
        self.head = nn.Sequential(
            nn.Flatten(),
            nn.Linear(channels[-1] * height * width, hidden),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(hidden, num_outputs),
        )

    def forward(self, images: Tensor) -> Tensor:
        images = as_floats(images, next(self.parameters()))
        return self.head(self.blocks(images.reshape(-1, *self.shape)))
