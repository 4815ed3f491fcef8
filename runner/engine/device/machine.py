"""The device, the threads and the kernels of this process, and what we record of them."""

import os
import platform
import warnings
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from runner.contracts import Config
from runner.engine.device.determinism import prefer_deterministic_kernels
from runner.errors import InputError
from runner.runtime import cores, gpus, instructions
from runner.runtime.process import Process

LIBRARIES = ("lockstep", "torch", "pytorch-lightning", "torchmetrics", "numpy")


def choose_device(accelerator: str, process: Process) -> torch.device:
    # Lightning sets this. With it, is_available() asks NVML, which also counts GPUs whose driver is too old for torch.
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    if accelerator == "cpu":
        return torch.device("cpu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    if not is_available:
        cause = str(caught[0].message).partition("\n")[0] if caught else "It finds none."
        cause = cause if torch.version.cuda else "It is built without CUDA."
        fault = f"torch {torch.__version__} cannot use a GPU on {platform.node()}. {cause}"
        remedy = "Install a build of torch that suits the host's driver, or set trainer.accelerator=cpu."
        if accelerator != "auto":
            raise InputError(f"trainer.accelerator={accelerator}, but {fault}\n{remedy}")
        if gpus.listed():
            process.note(f"This run trains on the CPU: {fault}\n{remedy}")
        return torch.device("cpu")
    device = torch.device("cuda", process.assignment.local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def set_kernels(config: Config, process: Process) -> None:
    exact = config["parity"] == "exact"
    torch.set_num_threads(config["trainer"]["threads"] or max(1, cores.usable() // process.assignment.local_count))
    torch.backends.cudnn.benchmark = not exact
    # The default leaves in place any precision that the user's code has set.
    if (precision := config["trainer"]["matmul_precision"]) != "highest":
        torch.set_float32_matmul_precision(precision)
    if exact:
        prefer_deterministic_kernels()
        # transformers would swap them in at a model's first eval() or train(), so a resumed run would differ.
        if (hub := os.environ.get("USE_HUB_KERNELS", "0")).lower() not in ("0", "no", "false", "off"):
            process.note(
                f"USE_HUB_KERNELS={hub} is ignored, since those kernels change the bits. It needs parity=fast."
            )
        os.environ["USE_HUB_KERNELS"] = "0"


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
        "instructions": instructions.own({}),
        "threads": torch.get_num_threads(),
        "host": platform.node(),
        "gpus": torch.cuda.device_count(),
        "cores": cores.usable(),
    }


def _cpu_name() -> str:
    name = platform.processor() or platform.machine()
    if (info := Path("/proc/cpuinfo")).exists():
        with info.open() as lines:
            name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), name)
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"
