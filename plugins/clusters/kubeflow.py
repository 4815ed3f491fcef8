"""The variables of a Kubeflow PyTorchJob, which are also those of torch's env:// method: one task per pod."""

from collections.abc import Mapping

from runner.comm import EVERYWHERE
from runner.contracts import Placement
from runner.errors import InputError

from . import slurm
from .rendezvous import bind_address, number, replicas_per_pod, token


def read(environment: Mapping[str, str], wanted: Mapping[str, int]) -> Placement | None:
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
    replicas = replicas_per_pod(environment, wanted)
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
