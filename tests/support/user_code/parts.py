"""Models, data and losses as a user would write them: none imports from runner."""

import random
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import yaml
from torch import nn
from torch.utils.data import Dataset, TensorDataset


def choice(group, content):
    """Add a choice to the working folder's conf/, and return the override that picks it."""
    assert not Path("pyproject.toml").exists(), "Call this in a test that has the command fixture, not on import."
    folder = Path("conf", group)
    folder.mkdir(parents=True, exist_ok=True)
    name = f"own_{len(list(folder.iterdir()))}"
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(content))
    return f"{group}={name}"


def own(group, target, **arguments):
    return choice(group, {"_target_": f"{target.__module__}.{target.__name__}", **arguments})


def callbacks(**settings):
    """callbacks(EarlyStopping={...}) picks Lightning's own callbacks by their class names."""
    nodes = {name: {"_target_": f"pytorch_lightning.callbacks.{name}", **node} for name, node in settings.items()}
    return choice("callbacks", nodes)


def listed(**splits):
    """Each split is a pair of lists: inputs and targets."""
    return {
        name: TensorDataset(torch.tensor(inputs, dtype=torch.float64), torch.tensor(targets))
        for name, (inputs, targets) in splits.items()
    }


def points(rows=37, spread=None):
    """Four features and three classes, or with `spread` a number to predict."""
    generator = torch.Generator().manual_seed(7)

    def split(count):
        inputs = torch.randn(count, 4, generator=generator)
        targets = inputs[:, :3].argmax(1) if spread is None else spread * inputs.sum(1, keepdim=True)
        return TensorDataset(inputs, targets)

    return {"train": split(rows), "val": split(11), "test": split(13)}


class Noisy(Dataset):
    """Draws from all three global generators, as augmentation does."""

    def __len__(self):
        return 22

    def __getitem__(self, row):
        return torch.randn(4) + float(np.random.rand()) + random.random(), row % 3


def noisy():
    return {"train": Noisy(), "test": Noisy()}


class Echo(nn.Module):
    """Its inputs are its logits, so a test chooses each row's loss."""

    def __init__(self):
        super().__init__()
        self.idle = nn.Parameter(torch.zeros(()))

    def forward(self, inputs):
        return inputs + 0 * self.idle


class Scripted(Echo):
    """A row lists its logits after the first update, after the second, and so on."""

    def __init__(self):
        super().__init__()
        self.register_buffer("updates", torch.tensor(0))

    def forward(self, inputs):
        self.updates += self.training
        return super().forward(inputs[:, int(self.updates) - 1])


class Plain(nn.Sequential):
    def __init__(self, num_outputs=3):
        super().__init__(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, num_outputs))


class Awkward(nn.Module):
    """Tied, frozen, sparse and unused parameters, and one that only some slices and some steps use."""

    def __init__(self, sparse=True):
        super().__init__()
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.first, self.tied, self.unused, self.rare = (nn.Linear(4, 4) for _ in range(4))
        self.tied.weight = self.first.weight
        self.table = nn.Embedding(6, 4, sparse=sparse)
        self.lookup = nn.Parameter(torch.randn(6, 4))
        self.output = nn.Linear(4, 3)
        self.sparse = sparse

    def forward(self, inputs):
        index = inputs.argmin(1)
        hidden = self.frozen(inputs) + self.table(index) + F.embedding(index, self.lookup, sparse=self.sparse)
        if (picked := inputs[:, :1] > 1.5).any():
            hidden = hidden + picked * self.rare(inputs)
        return self.output(self.tied(self.first(hidden).tanh()))


class Buffered(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.output = nn.BatchNorm1d(4), nn.Linear(4, 3)
        self.register_buffer("constant", torch.tensor([0.1, 1 / 3, 1e-7], dtype=torch.float64))
        self.register_buffer("first_class", torch.tensor(-1))
        self.register_buffer("peak", torch.zeros(()))

    def forward(self, inputs):
        if self.training:
            self.first_class = inputs[0, :3].argmax()
            if inputs.max() > 2:
                self.peak.copy_(inputs.max())
        return self.output(self.norm(inputs))


class Observing(Plain):
    """Tracks its inputs' size in evaluation mode too, as quantisation's observers do."""

    def __init__(self):
        super().__init__()
        self.register_buffer("size", torch.ones(()))

    def forward(self, inputs):
        self.size.lerp_(inputs.abs().max(), 0.5)
        return super().forward(inputs / self.size)


class Renormed(nn.Embedding):
    def __init__(self):
        super().__init__(4, 3, max_norm=1.0)

    def forward(self, inputs):
        return super().forward(inputs.argmax(1))


def loss_with_a_constant(output, target):
    return {"loss": F.cross_entropy(output, target), "constant": 1.0, "ones": target.double().mean()}
