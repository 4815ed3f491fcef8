"""Where and how the tasks of one job find each other."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

from runner.comm import EVERYWHERE, LOOPBACK, is_loopback
from runner.errors import InputError

# Below the range from which Linux takes ports for outgoing connections.
PORTS = range(20000, 29000)
PORT_ATTEMPTS = 8


def token(*identity: object) -> str:
    """A name for the job: equal in all its tasks, and different in any other job. It is not a secret."""
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


def bind_address(first: str, others: Sequence[str] = ()) -> str:
    """The address to listen on. It is loopback if all the cluster's addresses are."""
    if not all(map(is_loopback, (first, *others))):
        return EVERYWHERE
    return LOOPBACK if first == "localhost" else first


def ports_for(job_token: str) -> list[int]:
    """The ports to try if the cluster gives none. Tasks try them in order, and recognise theirs by the token."""
    first = int(job_token, 16)
    return [PORTS[(first + 1009 * attempt) % len(PORTS)] for attempt in range(PORT_ATTEMPTS)]


def grid(tasks: int, nodes: int) -> dict[str, int]:
    """trainer.nodes and trainer.devices for one task per replica. If nodes are uneven, each task counts as a node."""
    even = nodes and tasks % nodes == 0
    return {"trainer.nodes": nodes if even else tasks, "trainer.devices": tasks // nodes if even else 1}


def launcher(variable: str) -> psutil.Process:
    """The program that set `variable` for this task: its nearest ancestor without it, since a script may be between."""
    found = psutil.Process()
    with suppress(psutil.AccessDenied):  # Another user's process, which a cluster may hide, is no script of ours.
        while parent := found.parent():
            found = parent
            if variable not in found.environ():
                break
    return found


def number(environment: Mapping[str, str], name: str, below: int | None = None) -> int:
    text = environment.get(name, "").strip()
    if not text.isdecimal() or (below is not None and int(text) >= below):
        found = f"{name}={text}" if name in environment else f"{name} is not set, and it"
        raise InputError(
            f"The environment describes a cluster, but {found} must be a whole number"
            f"{'' if below is None else f' below {below}'}.\nFix it, or set cluster=local."
        )
    return int(text)
