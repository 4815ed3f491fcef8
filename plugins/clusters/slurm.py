"""Slurm's variables. srun may start one task per node, or one per device."""

import math
import os
import re
import socket
import subprocess
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from runner.comm import LOOPBACK
from runner.contracts import Placement
from runner.errors import InputError

from .rendezvous import bind_address, grid, number, ports_for, token

# The batch script, the external step and the interactive shell have step numbers from here up.
SPECIAL_STEPS = 0xFFFFFFF0
SCONTROL_SECONDS = 30


def read(environment: Mapping[str, str], wanted: Mapping[str, int]) -> Placement | None:
    if "SLURM_JOB_ID" not in environment or _is_shell(environment):
        return None
    job, step = environment["SLURM_JOB_ID"], environment.get("SLURM_STEP_ID", "")
    restarts = environment.get("SLURM_RESTART_COUNT", "0")
    job_token = token("slurm", job, step, restarts)
    local = wanted.get("trainer.nodes", 1) * wanted.get("trainer.devices", 1)
    # A batch script has SLURM_PROCID=0 and the job's SLURM_NTASKS, but it is not one of the started tasks.
    alone = Placement(
        name=f"Slurm job {job}, on its first node only (start it with srun to use more)",
        tasks=["the batch script"],
        index=0,
        replicas=[local],
        counts={},
        host=LOOPBACK,
        ports=ports_for(job_token),
        bind=LOOPBACK,
        token=job_token,
        replicas_on_host=local,
        **restart_fields(environment),
    )
    if not _is_step(environment):
        return alone
    tasks = number(environment, _of_step(environment, "NUM_TASKS", "SLURM_NTASKS"))
    nodes = expand(environment.get(_of_step(environment, "NODELIST", "SLURM_JOB_NODELIST"), "localhost"))
    counts, replicas = grid(tasks, len(nodes)), 1
    if tasks == len(nodes):  # Each task starts its node's replicas itself.
        gpus = environment.get("SLURM_GPUS_ON_NODE", "")
        replicas = counts["trainer.devices"] = wanted.get("trainer.devices", int(gpus) if gpus.isdecimal() else 1) or 1
    index, homes = _place(environment, nodes, tasks)
    host = _address(nodes[0]) if len(nodes) > 1 else LOOPBACK
    return replace(
        alone,
        name=f"Slurm job {job}",
        tasks=[f"task {task}" + (f" on {homes[task]}" if homes else "") for task in range(tasks)],
        index=index,
        replicas=[replicas] * tasks,
        counts=counts,
        host=host,
        bind=bind_address(host),
        first_device=int(environment.get("SLURM_LOCALID", 0)) * replicas,
        replicas_on_host=replicas * math.ceil(tasks / len(nodes)),
    )


def restart_fields(environment: Mapping[str, str]) -> dict[str, Any]:
    """What a placement needs to survive a Slurm requeue, whichever launcher started the tasks. Empty outside Slurm."""
    if "SLURM_JOB_ID" not in environment:
        return {}
    return {
        "job_id": f"slurm-{environment['SLURM_JOB_ID']}",
        "restarted": environment.get("SLURM_RESTART_COUNT", "0") != "0",
        "requeue": ["scontrol", "requeue", _own_id(environment)],
    }


def has_started(environment: Mapping[str, str], rank: int, size: int) -> bool:
    """Whether another launcher's `rank` and `size` only repeat those of srun, which knows more about the job."""
    tasks = environment.get(_of_step(environment, "NUM_TASKS", "SLURM_NTASKS"))
    is_same = (environment.get("SLURM_PROCID"), tasks) == (str(rank), str(size))
    return is_same and _is_step(environment) and (size == 1 or not _is_shell(environment))


def expand(nodes: str) -> list[str]:
    """Expand a Slurm host list, such as a[01-03,7],b. A container often has no scontrol to do that."""
    names = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", nodes):
        match = re.fullmatch(r"([^\[]*)\[([^\]]*)\](.*)", pattern)
        if not match:
            names.append(pattern)
            continue
        for stretch in match[2].split(","):
            first, _, last = stretch.partition("-")
            for value in range(int(first), int(last or first) + 1):
                names += expand(f"{match[1]}{value:0{len(first)}}{match[3]}")
    return names


def _place(environment: Mapping[str, str], nodes: list[str], tasks: int) -> tuple[int, list[str]]:
    """This task's index, and each task's node if that is known.

    Tasks are counted in the order of the nodes, since nothing tells the others where Slurm has put its own task 0.
    """
    shares = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, repeats in shares for _ in range(int(repeats or 1))]
    homes = [node for node, count in zip(nodes, counts, strict=False) for _ in range(count)]
    if len(homes) == tasks and (node := environment.get("SLURMD_NODENAME", "")) in homes:
        return homes.index(node) + number(environment, "SLURM_LOCALID", below=homes.count(node)), homes
    return number(environment, "SLURM_PROCID", below=tasks), nodes if tasks == len(nodes) else []


def _own_id(environment: Mapping[str, str]) -> str:
    """The id that scontrol needs for this job alone. The bare id of an array would mean all its jobs.

    Any other job goes by its own id: one that was submitted from an array's job inherits that job's variables.
    """
    job, task = environment["SLURM_JOB_ID"], environment.get("SLURM_ARRAY_TASK_ID")
    return f"{job}_{task}" if task and environment.get("SLURM_ARRAY_JOB_ID") == job else job


def _is_step(environment: Mapping[str, str]) -> bool:
    step = environment.get("SLURM_STEP_ID", "")
    return step.isdecimal() and int(step) < SPECIAL_STEPS


def _is_shell(environment: Mapping[str, str]) -> bool:
    """Whether this is the shell of `srun --pty`. Tasks started from it inherit its variables, but not its terminal."""
    if "SLURM_PTY_PORT" not in environment:
        return False
    # A shell gives each command a process group of its own. Without one, this is the first of srun's own tasks.
    if environment.get("SLURM_TASK_PID") == str(os.getpgrp()) and environment.get("SLURM_STEP_NUM_TASKS") != "1":
        return False
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


def _of_step(environment: Mapping[str, str], name: str, fallback: str) -> str:
    """The name of the job step's variable, or else the job's. A step may use only a part of its job."""
    return f"SLURM_STEP_{name}" if f"SLURM_STEP_{name}" in environment else fallback


def _address(node: str) -> str:
    """A node's address. If its name does not resolve, Slurm is asked."""
    try:
        socket.getaddrinfo(node, None)
        return node
    except OSError as error:
        fault = str(error)
    try:
        shown = subprocess.run(
            ["scontrol", "show", "node", node], capture_output=True, text=True, timeout=SCONTROL_SECONDS
        )
        if match := re.search(r"\bNodeAddr=(\S+)", shown.stdout):
            return match[1]
        fault += f"; scontrol said: {shown.stderr.strip()}"
    except (OSError, subprocess.TimeoutExpired) as error:
        fault += f"; scontrol failed: {error}"
    raise InputError(f"The address of the Slurm node {node} is unknown: {fault}.\nMake its name resolve on every node.")
