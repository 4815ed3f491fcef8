"""Reads the environment of a Kubeflow job, which has one task per pod."""

import re
from collections.abc import Mapping

from runner.comm import EVERYWHERE
from runner.contracts import Placement
from runner.errors import InputError
from runner.runtime import cores, gpus

from . import slurm
from .rendezvous import bind_address, number, token


def read(environment: Mapping[str, str], wanted: Mapping[str, int]) -> Placement | None:
    """Read the variables of a PyTorchJob, which are also those of torch's env:// method."""
    if not environment.keys() >= {"MASTER_ADDR", "WORLD_SIZE", "RANK"}:
        return None
    if slurm.has_started(environment, number(environment, "RANK"), number(environment, "WORLD_SIZE")):
        return None  # enroot's hook for PyTorch images copies these from Slurm's.
    if ":" in environment.get("PET_NNODES", ""):
        return None  # An elastic job, which the PET_* variables describe better.
    # Newer operators multiply WORLD_SIZE by nprocPerNode, while RANK still counts pods.
    per_pod = environment.get("PET_NPROC_PER_NODE", "")
    devices = int(per_pod) if per_pod.isdecimal() and int(per_pod) else 1
    world = number(environment, "WORLD_SIZE")
    pods = number(environment, "PET_NNODES") if "PET_NNODES" in environment else world // devices
    host, port = environment["MASTER_ADDR"], number(environment, "MASTER_PORT", below=65536)
    if not (pods and port):
        raise InputError(
            f"WORLD_SIZE={world} and MASTER_PORT={port} describe no job. Unset them, or set cluster=local."
        )
    replicas = _replicas_per_pod(environment, wanted)
    # Older operators tell the master that it is "localhost", so neither its bind nor the token may use the name.
    is_master_pod = environment.get("HOSTNAME", "").endswith("-master-0")
    return Placement(
        name="the PyTorchJob",
        tasks=["rank 0 (the master)", *(f"rank {rank} (worker {rank - 1})" for rank in range(1, pods))],
        index=number(environment, "RANK", below=pods),
        replicas=[replicas] * pods,
        counts={"trainer.nodes": pods, "trainer.devices": replicas},
        host=host,
        ports=[port],
        bind=EVERYWHERE if host == "localhost" and is_master_pod else bind_address(host),
        token=token("env", port),
        first_device=number(environment, "LOCAL_RANK") if "LOCAL_RANK" in environment and replicas == 1 else 0,
        replicas_on_host=replicas,
        job_id=f"pytorchjob-{environment.get('HOSTNAME', host) if host == 'localhost' else host}",
    )


def read_pet(environment: Mapping[str, str], wanted: Mapping[str, int]) -> Placement | None:
    """From the PET_* variables, which mirror torchrun's options. A TrainJob or elastic PyTorchJob sets no others."""
    size = environment.get("PET_NNODES", "1")
    if not (match := re.fullmatch(r"([1-9]\d*)(:\1)?", size)):
        raise _needs_torchrun(f"PET_NNODES={size} is not a fixed number of pods")
    pods = int(match[1])
    # An elastic PyTorchJob numbers its pods only in their names, and they meet at the first.
    endpoint = re.fullmatch(r"((.+)-worker-0):(\d+)", environment.get("PET_RDZV_ENDPOINT", ""))
    if environment.keys() >= {"PET_NNODES", "PET_NODE_RANK", "PET_MASTER_ADDR"}:
        name, host = "the TrainJob", environment["PET_MASTER_ADDR"]
        index, port = number(environment, "PET_NODE_RANK", pods), number(environment, "PET_MASTER_PORT", 65536)
    elif endpoint and (own := re.fullmatch(rf"{re.escape(endpoint[2])}-worker-(\d+)", environment.get("HOSTNAME", ""))):
        name, host, index, port = "the PyTorchJob", endpoint[1], int(own[1]), int(endpoint[3])
        if index >= pods:
            raise _needs_torchrun(f"{own[0]} is not among the first PET_NNODES={size} pods")
    elif pods == 1:
        return None
    else:
        raise _needs_torchrun(f"PET_NNODES={size} describes several pods, but nothing says which one this is")
    replicas = _replicas_per_pod(environment, wanted)
    return Placement(
        name=name,
        tasks=[f"pod {pod}" for pod in range(pods)],
        index=index,
        replicas=[replicas] * pods,
        counts={"trainer.nodes": pods, "trainer.devices": replicas},
        host=host,
        ports=[port],
        bind=bind_address(host),
        token=token("pet", host, port),
        replicas_on_host=replicas,
        job_id=f"kubeflow-{host}" if "KUBERNETES_SERVICE_HOST" in environment else None,
    )


def _replicas_per_pod(environment: Mapping[str, str], wanted: Mapping[str, int]) -> int:
    """PET_NPROC_PER_NODE, which is torchrun's --nproc-per-node. Unless it is a number, trainer.devices comes first."""
    value = environment.get("PET_NPROC_PER_NODE", "")
    if value.isdecimal() and int(value):
        return int(value)
    if "trainer.devices" in wanted:
        return wanted["trainer.devices"]
    if value == "cpu":
        return cores.usable()
    count = len(gpus.listed()) if value in ("auto", "gpu") else 0
    if value == "gpu" and not count:
        raise InputError("PET_NPROC_PER_NODE=gpu, but this pod has no GPU.\nAsk for GPUs, or set trainer.devices.")
    # For auto, torchrun would take each core. But that is a PyTorchJob's default, and a pod sees all its node's cores.
    return count or 1


def _needs_torchrun(finding: str) -> InputError:
    return InputError(
        f"{finding}.\nStart each pod with `torchrun -m runner` in place of `python -m runner`, "
        "or set cluster=local to have each train alone."
    )
