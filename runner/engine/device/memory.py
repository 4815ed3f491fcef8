"""The memory that a process has used, and whether a GPU's has run out, also where no exception says so.

cuDNN's convolutions catch that error, try an algorithm that needs less, and keep using it. The bits then change.
"""

import ctypes
import platform
import resource
import sys

import torch

from runner.internals.cuda import failed_allocations

_excused = 0


def peak_memory(device: torch.device) -> int:
    """Peak memory in bytes: that of this process's tensors on a GPU, or else its resident set size."""
    if device.type == "cuda":  # max_memory_allocated would first flatten and sort all of the statistics.
        return int(torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["peak"])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def ran_out_of_memory(device: torch.device) -> bool:
    return device.type == "cuda" and failed_allocations(device) > _excused


def excuse_failed_allocation() -> None:
    """Discount one failed GPU allocation, whose exception reached us, so no library fell back to other kernels."""
    global _excused
    _excused += 1


def release_freed_memory() -> None:
    """Return freed heap blocks to the system. glibc would keep them, and they would count towards the peak."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory() -> None:
    """Stop glibc from returning freed memory. Each slice allocates a whole gradient, and would fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**28)
        libc.mallopt(mmap_threshold, 2**25)
