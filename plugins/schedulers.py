"""Schedules: the multiple of the learning rate that is used after a number of updates."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Constant:
    """Rise evenly over the first `warmup_steps` updates, the last of which has the full rate."""

    warmup_steps: int

    def __call__(self, step: int) -> float:
        return (step + 1) / self.warmup_steps if step < self.warmup_steps else self.decay(step - self.warmup_steps)

    def decay(self, steps_since_warmup: int) -> float:
        return 1.0


@dataclass(frozen=True)
class Cosine(Constant):
    """Half a cosine, which reaches `floor` after `total_steps` updates and stays there."""

    total_steps: int
    floor: float

    def decay(self, steps_since_warmup: int) -> float:
        progress = min(1.0, steps_since_warmup / max(1, self.total_steps - self.warmup_steps))
        return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class Step(Constant):
    """Multiply the learning rate by `gamma` after every `step_size` updates, counted from the end of the warm-up."""

    step_size: int
    gamma: float

    def decay(self, steps_since_warmup: int) -> float:
        return self.gamma ** (steps_since_warmup // self.step_size)
