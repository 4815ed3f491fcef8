"""Marking a wait in a collective, so that the watchdog and the waiting share count it as one."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from runner.engine import Process

SUMMING = "summing with the other replicas"


@contextmanager
def collective(process: Process, phase: str, device: torch.device) -> Iterator[None]:
    """Mark a wait for the other replicas. The GPU is synchronised, since NCCL's calls return at once."""
    _finish_queued_work(device)
    with process.waiting(phase):
        yield
        _finish_queued_work(device)


def _finish_queued_work(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
