"""The PET_* variables, which stand for torchrun's options. A TrainJob and an elastic PyTorchJob set no others."""

import re
from collections.abc import Mapping

from runner.contracts import Placement
from runner.errors import InputError

from .rendezvous import bind_address, number, replicas_per_pod, token


def read(environment: Mapping[str, str], wanted: Mapping[str, int]) -> Placement | None:
    size = environment.get("PET_NNODES", "1")
    if not (match := re.fullmatch(r"([1-9]\d*)(:\1)?", size)):
        raise _needs_torchrun(f"PET_NNODES={size} is no fixed number of pods")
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
    replicas = replicas_per_pod(environment, wanted)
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


def _needs_torchrun(finding: str) -> InputError:
    return InputError(
        f"{finding}.\nStart each pod with `torchrun -m runner` in place of `python -m runner`, "
        "or set cluster=local to have each train alone."
    )
