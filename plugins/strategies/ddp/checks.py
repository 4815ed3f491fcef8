"""Known values between all replicas, through each collective that training uses."""

from functools import partial
from itertools import combinations
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from runner.engine import Process, probes

from ..link import time_link
from .waiting import collective

# Beyond this many replicas the doctor times only neighbours, since the pairs take turns.
MAX_FULLY_TIMED = 16


def check_collectives(process: Process, group: Any, device: torch.device) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    count = max(64, probes.PROBE_VALUES // max(1, size // 64))
    faults: dict[int | None, str] = {}

    def known(source: int, target: int) -> Tensor:
        return probes.known_values(source, target, device, count)

    def judge(call: str, source: int | None, received: Tensor, expected: Tensor) -> None:
        if fault := probes.fault_in(received, expected):
            faults.setdefault(source, f"in {call}, {fault}")

    direct, gathered = torch.zeros(2, size, count, dtype=torch.float32, device=device)
    spread, summed = known(0, 0) * (rank == 0), known(rank, 0)
    with collective(process, "checking the links between replicas", device):
        dist.all_to_all_single(direct, torch.stack([known(rank, target) for target in range(size)]), group=group)
        for source in range(size):
            judge("all_to_all", source, direct[source], known(source, rank))
        # The other collectives relay values, so they would blame a healthy pair for a fault that is already reported.
        named = torch.tensor([float(bool(faults))])
        if not faults or process.assignment.mode.checks_links:
            dist.all_reduce(named)
            dist.all_gather(list(gathered), known(rank, 0), group=group)
            dist.broadcast(spread, 0, group=group)
            dist.all_reduce(summed, group=group)
    if not faults and not named:
        for source in range(size):
            judge("all_gather", source, gathered[source], known(source, 0))
        judge("broadcast", 0, spread, known(0, 0))
        judge("all_reduce", None, summed, torch.stack([known(source, 0) for source in range(size)]).sum(0))
    for sender, fault in faults.items():
        name = "the other replicas" if sender is None else f"replica {sender}"
        probes.report_fault(process, name, f"replica {rank}", fault, between_gpus=device.type == "cuda")


def time_links(process: Process, group: Any, device: torch.device) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    pairs = [pair for pair in combinations(range(size), 2) if size <= MAX_FULLY_TIMED or pair[1] == pair[0] + 1]
    for first, second in pairs:
        other, fault = first + second - rank, None
        with process.waiting("timing the links"):
            if rank in (first, second):
                send, receive = partial(dist.send, dst=other, group=group), partial(dist.recv, src=other, group=group)
                seconds, fault = time_link(send, receive, rank, other, device)
            dist.barrier()
        if fault:
            ends = f"replica {other}", f"replica {rank}"
            probes.report_fault(process, *ends, fault, between_gpus=device.type == "cuda")
        if rank == first:
            transport = "NCCL" if device.type == "cuda" else "Gloo"
            probes.report_speed(process, f"replica {first}", f"replica {second}", transport, *seconds)
