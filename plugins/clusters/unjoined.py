"""Schedulers that give a job several hosts, but neither start nor number its tasks."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from runner.errors import InputError

MPIRUN = "start the command with mpirun or torchrun, or give it cluster=ssh and cluster.hosts"
TORCHRUN = "have each host start the command with torchrun"


def refuse(environment: Mapping[str, str]) -> None:
    """Refuse a task that joined no cluster but is one of several, since each would train on its own."""
    for name, count, remedy in (
        ("LSF", len(set(environment.get("LSB_MCPU_HOSTS", "").split()[::2])), MPIRUN),  # Each host, then its slots.
        ("PBS", max(len(set(_pbs_hosts(environment))), _count(environment, "PBS_NODENUM") + 1), MPIRUN),
        ("Grid Engine", _count(environment, "NHOSTS"), MPIRUN),
        ("SageMaker", len(_sagemaker_hosts(environment)), TORCHRUN),
        ("AWS Batch", _count(environment, "AWS_BATCH_JOB_NUM_NODES"), TORCHRUN),
    ):
        if count > 1:
            raise _alone(f"{name} gave this job {count} hosts", remedy)
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in environment:  # Only Ray's own client could count the hosts.
        raise _alone("This is a Ray job", TORCHRUN)
    missing = " and ".join(name for name in ("MASTER_ADDR", "RANK") if name not in environment)
    if missing and (size := _count(environment, "WORLD_SIZE")) > 1:  # Lightning's own launchers set NODE_RANK alone.
        raise _alone(f"WORLD_SIZE={size} is set without {missing}", f"set {missing} too, or {TORCHRUN}")


def _alone(finding: str, remedy: str) -> InputError:
    return InputError(
        f"{finding}, and this task would train alone, on its own host.\n"
        f"To train on several hosts, {remedy}. If one is what you want, set cluster=local."
    )


def _count(environment: Mapping[str, str], name: str) -> int:
    return int(environment[name]) if environment.get(name, "").isdecimal() else 0


def _pbs_hosts(environment: Mapping[str, str]) -> list[str]:
    with suppress(KeyError, OSError, ValueError):  # A host on each line. Only the job's first host has the file.
        return Path(environment["PBS_NODEFILE"]).read_text(encoding="utf-8").split()
    return []


def _sagemaker_hosts(environment: Mapping[str, str]) -> list[str]:
    with suppress(KeyError, TypeError, ValueError):
        return list(map(str, json.loads(environment["SM_HOSTS"])))
    return []
