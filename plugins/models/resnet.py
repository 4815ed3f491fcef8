from collections.abc import Sequence

from torch import Tensor, nn

from .inputs import Shape, as_floats, image_shape


class ResNet(nn.Module):
    """The residual network for small images of He et al. 2016. Each stage after the first halves the image."""

    def __init__(self, input_shape: Shape, num_outputs: int, channels: Sequence[int], blocks: int) -> None:
        super().__init__()
        self.shape = image_shape(input_shape, "resnet")
        depth = channels[0]
        self.body = nn.Sequential(_convolution(self.shape[0], depth, 3, 1), nn.ReLU())
        for stage, width in enumerate(channels):
            for block in range(blocks):
                self.body.append(_Block(depth, width, stride=2 if stage and not block else 1))
                depth = width
        self.output = nn.Linear(depth, num_outputs)

    def forward(self, images: Tensor) -> Tensor:
        images = as_floats(images, self.output.weight)
        # A mean, because adaptive pooling has no deterministic backward pass on a GPU.
        return self.output(self.body(images.reshape(-1, *self.shape)).mean((2, 3)))


class _Block(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            _convolution(before, after, 3, stride), nn.ReLU(), _convolution(after, after, 3, 1)
        )
        self.shortcut = nn.Identity() if (before, stride) == (after, 1) else _convolution(before, after, 1, stride)

    def forward(self, images: Tensor) -> Tensor:
        return (self.residual(images) + self.shortcut(images)).relu()


def _convolution(before: int, after: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after))
