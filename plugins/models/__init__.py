from .cnn import CNN
from .linear import Linear
from .mlp import MLP
from .resnet import ResNet

__all__ = ["CNN", "MLP", "Linear", "ResNet"]
