"""The models, rows and batches that we and the peers are timed on."""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.common import WARM_UP_STEPS
from runner.config.build import build
from runner.engine import Data
from runner.shares import even_ranges


class Workload:
    """From the same resolved config that our own run gets."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.config, self.steps = config, config["trainer"]["max_steps"]
        self.data = Data(build("data", config["data"]))
        self.rows = self.data.train

    def model(self) -> nn.Module:
        torch.manual_seed(self.config["seed"])
        shapes = {"input_shape": self.data.input_shape, "num_outputs": self.data.num_classes}
        return build("model", self.config["model"], **shapes)

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), self.config["optimizer"]["lr"])

    def batches(self, rank: int, replicas: int) -> Iterator[list[Tensor]]:
        """This replica's share of each batch, fetched with one index operation, as ours are."""
        size = self.config["batch"]["size"]
        share = even_ranges(size, replicas)[rank]
        while True:
            order = torch.randperm(self.rows.rows, generator=torch.Generator().manual_seed(0)).numpy()
            for start in range(0, len(order) - size + 1, size):
                yield self.rows.fetch(order[start + share.start : start + share.stop], 0)


def turns(file: str) -> Iterator[Workload]:
    """Each byte of standard input names a config in `file`. The replicas share that input, and each takes one byte.

    So between turns none of them uses a core, or waits in a collective that would keep a GPU busy.
    """
    workloads = [Workload(config) for config in json.loads(Path(file).read_text())]
    while turn := os.read(0, 1):
        yield workloads[turn[0]]


def devices_for(replicas: int) -> tuple[list[torch.device], str]:
    """Each replica's device, and the backend. As with ours, replicas that outnumber the GPUs share them over Gloo."""
    gpus = torch.cuda.device_count()
    devices = [torch.device("cuda", rank % gpus) if gpus else torch.device("cpu") for rank in range(replicas)]
    return devices, "nccl" if gpus >= replicas else "gloo"


def loss_of(logits: Tensor, target: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, -2), target.flatten())


class Clock:
    def __init__(self, steps: int, device: torch.device) -> None:
        self.steps, self.device = steps, device

    def after(self, step: int) -> None:
        """Prints a line of JSON at the first step, and one with the time per step at the last."""
        if step not in (1, WARM_UP_STEPS, self.steps):
            return
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        if step == 1:
            replicas = torch.distributed.get_world_size()
            print(json.dumps({"first_step_at": time.time(), "replicas": replicas}), flush=True)
        elif step == WARM_UP_STEPS:
            self._began = time.perf_counter()
        elif step > WARM_UP_STEPS:
            seconds = (time.perf_counter() - self._began) / (step - WARM_UP_STEPS)
            print(json.dumps({"step_seconds": seconds}), flush=True)
