"""The built-in choices as conf/ lists them, and parts that a user might write."""

from pathlib import Path

import torch
import yaml
from torch import nn
from torch.utils.data import TensorDataset

from runner.plugins.data.download import download
from tests.support.runs import REPOSITORY

CONF = REPOSITORY / "conf"


def choices(group):
    """The group's files that name a target, by name."""
    nodes = {path.stem: yaml.safe_load(path.read_text()) or {} for path in sorted((CONF / group).glob("*.yaml"))}
    return {name: node for name, node in nodes.items() if "_target_" in node}


def pointing(group, name, **settings):
    """Overrides that point a group at a part of this module."""
    return [f"{group}._target_={__name__}.{name}", *(f"+{group}.{key}={value}" for key, value in settings.items())]


def blobs(classes=3, absent=None):
    """Overlapping classes. The test split lacks the class `absent`."""
    generator = torch.Generator().manual_seed(0)
    targets = torch.arange(201) % classes
    inputs = torch.randn(201, 4, generator=generator) + 1.5 * torch.eye(4)[targets]
    test = [row for row in range(100, 201) if targets[row] != absent]
    return {"train": TensorDataset(inputs[:100], targets[:100]), "test": TensorDataset(inputs[test], targets[test])}


def lines(outputs=1):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(165, 4, generator=generator)
    targets = inputs @ torch.randn(4, outputs, generator=generator) + torch.randn(165, outputs, generator=generator)
    targets = targets.squeeze(1)
    return {"train": TensorDataset(inputs[:100], targets[:100]), "test": TensorDataset(inputs[100:], targets[100:])}


class PowerLoss(nn.Module):
    def __init__(self, power):
        super().__init__()
        self.power = power

    def forward(self, output, target):
        return power_loss(output, target, self.power)


def power_loss(output, target, power):
    return (output - target).abs().pow(power).mean()


def downloaded(path, mirror, md5):
    download(Path(path), [mirror], md5)
    return blobs()
