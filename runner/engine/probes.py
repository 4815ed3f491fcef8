"""Known values, for testing a link between two processes."""

import torch
from torch import Tensor

from runner.comm.wire import raw_bytes
from runner.errors import RunError
from runner.runtime.process import Process

PROBE_VALUES = 1 << 14
BULK_VALUES = 1 << 21
ROUND_TRIPS = 20


def known_values(source: int, target: int, device: torch.device, count: int = PROBE_VALUES) -> Tensor:
    """Whole numbers, none of them 0, that differ for each pair and whose sums float32 holds exactly."""
    return ((torch.arange(count, device=device) + 31 * source + 17 * target) % 251 + 1).float()


def fault_in(received: Tensor, expected: Tensor) -> str | None:
    wrong = int((received.cpu() != expected.cpu()).sum())
    if not wrong:
        return None
    # By bytes, since a link may turn faulty in the middle of a value.
    got, sent = raw_bytes(received).cpu(), raw_bytes(expected).cpu()
    zeros = not got[got != sent].any()
    return f"{wrong} of {expected.numel()} values arrived {'as zeros' if zeros else 'wrong'}"


def report_fault(process: Process, source: str, target: str, fault: str, between_gpus: bool) -> None:
    """Stop the run for a faulty link. Under `doctor`, report it and go on to the other links."""
    advice = "Check the network between the two hosts and their memory, or try another cluster.interface."
    if between_gpus:
        advice = (
            "Copies between these GPUs are broken. Try NCCL_P2P_DISABLE=1. If that helps, turn off the IOMMU "
            "(or set iommu=pt) and PCIe ACS in the host's firmware."
        )
    message = f"The link from {source} to {target} is faulty: {fault}.\n{advice}"
    if not process.assignment.mode.checks_links:
        raise RunError(message)
    process.find("fault", source=source, target=target, message=message)


def report_speed(process: Process, source: str, target: str, transport: str, small: float, large: float) -> None:
    """Report latency and bandwidth, from the round-trip seconds of one value and of `BULK_VALUES`."""
    speed = {"latency": small / 2, "bandwidth": 2 * 4 * BULK_VALUES / large}
    process.find("link", source=source, target=target, transport=transport, **speed)
