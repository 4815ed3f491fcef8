"""The device, the threads and the kernels of this process, and what we record of them."""

import os
import platform
import warnings
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from runner.contracts import Config
from runner.errors import InputError
from runner.launch.process import Process

LIBRARIES = ("lockstep", "torch", "pytorch-lightning", "torchmetrics", "numpy")


def choose_device(accelerator: str, local_rank: int) -> torch.device:
    if accelerator == "cpu" or (accelerator == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError(
            f"trainer.accelerator={accelerator}, but torch {torch.__version__} finds no GPU on {platform.node()}.\n"
            "Set trainer.accelerator=cpu, or install a CUDA build of torch."
        )
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def set_kernels(config: Config, process: Process) -> None:
    exact = config["parity"] == "exact"
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    torch.set_num_threads(config["trainer"]["threads"] or max(1, cores // process.assignment.local_count))
    torch.backends.cudnn.benchmark = not exact
    if not exact:
        return
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if torch.cuda.is_available():
        # Under warn_only these two stay non-deterministic, although attention has a deterministic form.
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cuda.enable_mem_efficient_sdp(False)
        torch.backends.cuda.enable_cudnn_sdp(False)
    show = warnings.showwarning

    def notice(message: Warning | str, *details: Any, **more: Any) -> None:
        kernel, found, _ = str(message).partition(" does not have a deterministic implementation")
        if found:
            process.inexact(f"the kernel {kernel} has no deterministic form")
        show(message, *details, **more)

    warnings.showwarning = notice


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in LIBRARIES:
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            found[name] = "unknown"
    if torch.version.cuda:
        found |= {"cuda": torch.version.cuda, "cudnn": str(torch.backends.cudnn.version())}
    return found


def hardware(device: torch.device) -> Config:
    processor = torch.cuda.get_device_name(device) if device.type == "cuda" else _cpu_name()
    return {
        "device": device.type,
        "processor": processor,
        "threads": torch.get_num_threads(),
        "host": platform.node(),
        "gpus": torch.cuda.device_count(),
    }


def _cpu_name() -> str:
    name = platform.processor() or platform.machine()
    if (info := Path("/proc/cpuinfo")).exists():
        with info.open() as lines:
            name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), name)
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"
