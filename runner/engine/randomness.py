"""Seeding every generator that a user's code may draw from."""

import random

import numpy as np
import torch


def seed_all(seed: int, device: torch.device | None = None) -> None:
    # torch.manual_seed would also visit every other backend, which costs more than a small slice.
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)
    random.seed(seed)
