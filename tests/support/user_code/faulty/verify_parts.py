"""Data, models and callbacks with planted faults, as a user might write them."""

import os

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from tests.support.user_code.faulty.diagnosis_parts import rank


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def built_from(source):
    inputs = torch.randn(128, 4, generator=seeded({"pid": os.getpid, "rank": rank}[source]()))
    return {"train": TensorDataset(inputs, torch.arange(128) % 3)}


class Augmented(Dataset):
    def __len__(self):
        return 128

    def __getitem__(self, row):
        return torch.randn(4, generator=seeded(os.getpid() + row)), row % 3


def fetched_by_pid():
    return {"train": Augmented()}


class Sound(nn.Module):
    def __init__(self, input_shape, num_outputs):
        super().__init__()
        self.layer = nn.Linear(torch.Size(input_shape).numel(), num_outputs)

    def forward(self, inputs):
        return self.layer(inputs.flatten(1)) * self.gain()

    def gain(self):
        return 1


class ReadsRank(Sound):
    def gain(self):
        return 1 + rank()


class AsksTorchForRank(Sound):
    def gain(self):
        return 1 + (dist.get_rank() if dist.is_initialized() else 0)


class CountsCalls(Sound):
    calls = 0

    def gain(self):
        self.calls += 1
        return 1 + self.calls / 100


class CachesItsFirstRows(Sound):
    """Outside Python's objects, as a compiled library might."""

    def forward(self, inputs):
        return super().forward(inputs) * float(os.environ.setdefault("FIRST_MEAN", str(inputs.mean().item())))


class CountsInABuffer(Sound):
    def __init__(self, input_shape, num_outputs):
        super().__init__(input_shape, num_outputs)
        self.register_buffer("calls", torch.tensor(0))

    def gain(self):
        self.calls += self.training
        return 1 + self.calls / 100


class Unrepeatable(CountsInABuffer):
    """Goes astray in its third step."""

    def gain(self):
        return super().gain() + (torch.rand((), generator=seeded(os.getpid())) if self.calls >= 3 else 0)


class StartsFromRank(Sound):
    def __init__(self, input_shape, num_outputs):
        super().__init__(input_shape, num_outputs)
        nn.init.constant_(self.layer.bias, rank())


class ScalesGradientByRank(Sound):
    def __init__(self, input_shape, num_outputs):
        super().__init__(input_shape, num_outputs)
        self.layer.bias.register_hook(lambda gradient: gradient * (1 + rank()))


class FailsOnOtherRanks(Sound):
    def gain(self):
        if rank():
            raise ValueError("only the first rank has the table")
        return 1


class Nudges(pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == 2:
            module.model.layer.bias.data += trainer.global_rank
