"""How the batch and the learning rate follow `scaling.factor`."""

import math
from dataclasses import dataclass, replace

from runner.contracts import Config, Recipe

MAX_WARMUP_STEPS = 100


@dataclass(frozen=True)
class Fixed:
    """Keep the batch and the learning rate, so that more replicas only finish sooner."""

    factor: int

    def apply(self, base: Recipe) -> Recipe:
        return base


@dataclass(frozen=True)
class BatchOnly:
    """Grow the batch alone, as hand-written DDP does."""

    factor: int

    def apply(self, base: Recipe) -> Recipe:
        return base.grown(self.factor)


@dataclass(frozen=True)
class Linear:
    """Grow the batch and the learning rate together, warming up from the base rate (Goyal et al. 2017)."""

    factor: int
    warmup_steps: int | None

    def apply(self, base: Recipe) -> Recipe:
        warmup_steps = (self.warmup_steps or 0) if self.factor > 1 else 0
        return replace(base.grown(self.factor), lr=base.lr * self.factor, warmup_steps=warmup_steps)

    def for_length(self, steps: int) -> Config:
        """Defaults for the unset settings, given the run's length. They are stored with its config."""
        return {"warmup_steps": min(MAX_WARMUP_STEPS, steps // 10)} if self.warmup_steps is None else {}


@dataclass(frozen=True)
class Sqrt:
    """Grow the learning rate by the root of the batch's growth."""

    factor: int

    def apply(self, base: Recipe) -> Recipe:
        return replace(base.grown(self.factor), lr=base.lr * math.sqrt(self.factor))
