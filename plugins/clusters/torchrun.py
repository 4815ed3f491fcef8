"""torchrun's variables, static or elastic: one task per replica."""

import re
from collections.abc import Mapping
from typing import Any

from runner.comm import LOOPBACK
from runner.contracts import Placement

from . import slurm
from .rendezvous import bind_address, grid, launcher, number, ports_for, token

UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
STALE_ADDRESS = (
    "If rank 0 has moved to another node, torchrun still gives this one the old address. "
    "To prevent that, set TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 for every torchrun."
)


def read(environment: Mapping[str, str], wanted: Mapping[str, int]) -> Placement | None:
    if "TORCHELASTIC_RUN_ID" not in environment:
        return None
    tasks, nodes, here = (number(environment, name) for name in ("WORLD_SIZE", "GROUP_WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    run_id = environment["TORCHELASTIC_RUN_ID"]
    host = environment.get("MASTER_ADDR", "") if nodes > 1 else LOOPBACK
    # torchrun itself holds MASTER_PORT, which is why no other job on the first host has that number.
    job_token = token("torchrun", run_id, number(environment, "MASTER_PORT"))
    nodes_are_known = nodes > 1 and tasks == nodes * here  # With unequal shares, a rank does not tell its node.
    return Placement(
        name="torchrun",
        tasks=[f"rank {rank}" + (f" on node {rank // here}" if nodes_are_known else "") for rank in range(tasks)],
        index=number(environment, "RANK", below=tasks),
        replicas=[1] * tasks,
        counts=grid(tasks, nodes),
        host=host,
        ports=ports_for(job_token),
        bind=bind_address(host),
        token=job_token,
        first_device=number(environment, "LOCAL_RANK"),
        replicas_on_host=here,
        advice=STALE_ADDRESS if nodes > 1 and environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else "",
        **_restart_fields(environment),
    )


def _restart_fields(environment: Mapping[str, str]) -> dict[str, Any]:
    """Name the job by what lasts longest: --rdzv-id, the scheduler's job, the rendezvous, or else this host's agent."""
    run_id, agent = environment["TORCHELASTIC_RUN_ID"], launcher("TORCHELASTIC_RUN_ID")
    command = " ".join(agent.cmdline())

    def option(name: str) -> str:
        """Read a rendezvous option from torchrun's command line, since torchrun does not pass it on."""
        typed = re.search(rf"--rdzv[-_]{name}[= ](\S+)", command)
        return typed[1] if typed else environment.get(f"PET_RDZV_{name.upper()}", "")

    # Without --rdzv-id the id is "none", or on one node a UUID that torchrun draws at each start.
    is_named = run_id != "none" and (run_id == option("id") or not UUID.fullmatch(run_id))
    fields = slurm.restart_fields(environment) if not is_named or run_id == environment.get("SLURM_JOB_ID") else {}
    if is_named:
        fields["job_id"] = f"torchrun-{run_id}"
    elif not fields:
        if "KUBERNETES_SERVICE_HOST" in environment and "PET_MASTER_ADDR" in environment:
            run_id = environment["PET_MASTER_ADDR"]
        elif option("backend") not in ("", "static") and not (option("endpoint") or ":0").endswith(":0"):
            run_id = option("endpoint").replace(":", "-")  # Any agent may get rank 0, and this is all that they share.
        elif run_id == "none":
            run_id = token(agent.pid, agent.create_time())[:8]
        fields["job_id"] = f"torchrun-{run_id}"
    if fields.get("restarted"):  # Slurm has restarted the job, so this agent is younger than it.
        return fields
    restarted = environment.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    return fields | {"restarted": restarted, "began": agent.create_time()}
