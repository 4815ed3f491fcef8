"""The environment variables that choose the network interface for Gloo and NCCL."""

import os
import pwd
import re
import socket
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from runner.comm import is_loopback
from runner.engine import Process
from runner.errors import InputError

GLOO, NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
SITE_FILE = "/etc/nccl.conf"
HIDDEN_GPUS = (
    "Slurm shows each task only its own GPU, so NCCL's copies between a node's GPUs go through main memory.\n"
    "For direct copies, ask for --gpus-per-node in place of --gpus-per-task, and set no --gpu-bind."
)


def socket_variables(environment: Mapping[str, str], process: Process, on_gpu: bool) -> dict[str, str]:
    """Set both libraries to the run's interface, unless the user chose one, as for a site's faster network."""
    interface = process.network.interface
    variables = {GLOO: interface, NCCL: f"={interface}"}  # Without the "=", NCCL takes the name for a prefix.
    if on_gpu and not environment.get(NCCL) and not is_loopback(process.network.address):
        environment = {**environment, NCCL: _from_nccl_conf(environment)}
    usable = [
        name
        for name, entries in psutil.net_if_addrs().items()
        if any(entry.family in (socket.AF_INET, socket.AF_INET6) for entry in entries)
    ]
    for name, accepts in ((GLOO, _gloo_accepts), (NCCL, _nccl_accepts)):
        if not (chosen := environment.get(name)):
            continue
        if accepts(chosen, usable) or (name == NCCL and not on_gpu):
            variables[name] = chosen
            continue
        fault = f"{name}={chosen} names an interface that {socket.gethostname()} lacks, or that has no address."
        if not is_loopback(process.network.address):
            raise InputError(f"{fault}\nName one of {', '.join(sorted(usable))}, or unset the variable.")
        process.note(f"{fault} The run stays on this host, so it uses {interface}.")
    return variables


def peer_variables(
    environment: Mapping[str, str], views: Sequence[tuple[str, int]], note: Callable[[str], None]
) -> dict[str, str]:
    """NCCL's settings where Slurm hides GPUs. `views` has each replica's host, and the number of GPUs that it sees.

    Slurm hides a task's other GPUs from the driver too, unlike CUDA_VISIBLE_DEVICES. NCCL tries to reach them anyway,
    and fails with "invalid device ordinal".
    """
    replicas = Counter(host for host, _ in views)
    is_hidden = "SLURM_STEP_ID" in environment and any(seen < replicas[host] for host, seen in views)
    if not is_hidden or environment.keys() & {"NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL"}:
        return {}
    note(HIDDEN_GPUS)
    return {"NCCL_P2P_DISABLE": "1", "NCCL_NVLS_ENABLE": environment.get("NCCL_NVLS_ENABLE", "0")}


def _from_nccl_conf(environment: Mapping[str, str]) -> str:
    """The interface named in NCCL's config files. NCCL would ignore them once we set the variable."""
    home = ""
    with suppress(KeyError):  # A container's user may have no entry. NCCL does not read HOME.
        home = pwd.getpwuid(os.getuid()).pw_dir
    for path in (environment.get("NCCL_CONF_FILE") or f"{home}/.nccl.conf", SITE_FILE):
        with suppress(OSError):
            if found := re.search(rf"^{NCCL}=(.*)", Path(path).read_text(errors="replace"), re.MULTILINE):
                return found[1]
    return ""


def _gloo_accepts(chosen: str, usable: Sequence[str]) -> bool:
    return all(name in usable for name in chosen.split(",") if name)


def _nccl_accepts(chosen: str, usable: Sequence[str]) -> bool:
    """Whether NCCL's list of prefixes matches a usable interface. "=" asks for whole names, and "^" negates."""
    names = [name.partition(":")[0] for name in chosen.lstrip("^=").split(",") if name]
    is_exact = chosen.removeprefix("^").startswith("=")
    matches = (one in names if is_exact else one.startswith(tuple(names)) for one in usable)
    return any(match != chosen.startswith("^") for match in matches)
