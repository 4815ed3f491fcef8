"""Noticing that a GPU's memory has run out, also where no exception says so.

cuDNN's convolutions catch that error, try an algorithm that needs less, and keep using it. The bits then change.
"""

import torch

from runner.internals.cuda import failed_allocations

_excused = 0


def ran_out_of_memory(device: torch.device) -> bool:
    return device.type == "cuda" and failed_allocations(device) > _excused


def excuse_failed_allocation() -> None:
    """For one whose exception has reached us, so that nothing went on in another way."""
    global _excused
    _excused += 1
