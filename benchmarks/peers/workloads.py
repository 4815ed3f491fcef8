"""The models, rows and batches that we and the peers are timed on."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from runner.config.build import build
from runner.engine import Data
from runner.shares import even_ranges

WARM_UP_STEPS = 10


@dataclass
class Workload:
    """From the same resolved config that our own run gets."""

    config: dict[str, Any]

    def __post_init__(self) -> None:
        torch.manual_seed(self.config["seed"])
        data = Data(build("data", self.config["data"]))
        self.rows, self.steps = data.train, self.config["trainer"]["max_steps"]
        self.model = build("model", self.config["model"], input_shape=data.input_shape, num_outputs=data.num_classes)

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.model.parameters(), self.config["optimizer"]["lr"])

    def batches(self, rank: int, replicas: int) -> Iterator[list[Tensor]]:
        """This replica's share of each batch, fetched with one index operation, as ours are."""
        size = self.config["batch"]["size"]
        share = even_ranges(size, replicas)[rank]
        while True:
            order = torch.randperm(self.rows.rows, generator=torch.Generator().manual_seed(0)).numpy()
            for start in range(0, len(order) - size + 1, size):
                yield self.rows.fetch(order[start + share.start : start + share.stop], 0)


def loss_of(logits: Tensor, target: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, -2), target.flatten())


class Clock:
    def __init__(self, name: str, steps: int, device: torch.device) -> None:
        self.name, self.steps, self.device = name, steps, device

    def after(self, step: int) -> None:
        """Prints a line of JSON at the first step, and one with the time per step at the last."""
        if step not in (1, WARM_UP_STEPS, self.steps):
            return
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        if step == 1:
            print(json.dumps({"first_step_at": time.time()}), flush=True)
        elif step == WARM_UP_STEPS:
            self._began = time.perf_counter()
        elif step > WARM_UP_STEPS:
            print(json.dumps({self.name: (time.perf_counter() - self._began) / (step - WARM_UP_STEPS)}), flush=True)
