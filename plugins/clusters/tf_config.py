"""TensorFlow's description of a cluster, in the variable TF_CONFIG. Each listed task is started by the user."""

import json
import socket
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from runner.comm import LOOPBACK
from runner.contracts import Placement
from runner.errors import InputError, suggest

from .rendezvous import bind_address, token

# In the order of our tasks. A chief, or "master" in older setups, is the first worker.
ROLES = ("ps", "chief", "master", "worker")
EXAMPLE = '{"cluster": {"ps": ["a:2222"], "worker": ["b:2222", "c:2222"]}, "task": {"type": "worker", "index": 0}}'


def read(environment: Mapping[str, str], wanted: Mapping[str, int]) -> Placement | None:
    if not (text := environment.get("TF_CONFIG", "").strip()):
        return None
    try:
        description = json.loads(text)
    except ValueError as error:
        raise InputError(f"TF_CONFIG is not valid JSON: {error}.\nIt should read like {EXAMPLE}") from error
    if description == {}:  # TensorFlow's way to say that there is no cluster.
        return None
    cluster, own = _part(description, "cluster"), _part(description, "task")
    if own.get("type") == "evaluator":
        raise InputError(
            "TF_CONFIG makes this task an evaluator, and Lockstep has no use for one: the workers share the "
            "evaluation.\nDo not start this task, or list it as a worker."
        )
    tasks = _tasks(cluster)
    index = _index(own, tasks)
    servers = sum(role == "ps" for role, _ in tasks)
    if servers == len(tasks):
        raise InputError(f"TF_CONFIG lists no worker. It should read like {EXAMPLE}")
    hosts = [host for host, _ in tasks.values()]
    devices = wanted.get("trainer.devices", 1)
    neighbours = [task for task in range(servers, len(tasks)) if hosts[task] == hosts[index]]
    host, port = next(iter(tasks.values()))
    if set(hosts) == {socket.gethostname()}:
        host, hosts = LOOPBACK, []
    return Placement(
        name="TF_CONFIG",
        tasks=[f"{role} {number} at {host}:{port}" for (role, number), (host, port) in tasks.items()],
        index=index,
        replicas=[0] * servers + [devices] * (len(tasks) - servers),
        counts={"trainer.nodes": len(tasks) - servers} | ({"strategy.servers": servers} if servers else {}),
        host=host,
        ports=[port],
        bind=bind_address(host, hosts),
        token=token(tasks),
        first_device=neighbours.index(index) * devices if index in neighbours else 0,
        replicas_on_host=len(neighbours) * devices,
    )


def _part(description: Any, name: str) -> dict[str, Any]:
    if not isinstance(description, dict) or not isinstance(description.get(name), dict):
        raise InputError(f'TF_CONFIG has no "{name}" object. It should read like {EXAMPLE}')
    return description[name]


def _tasks(cluster: Mapping[str, Any]) -> dict[tuple[str, int], tuple[str, int]]:
    """The host and port of each (role, index)."""
    for role in cluster:
        if role not in (*ROLES, "evaluator"):
            raise InputError(f"TF_CONFIG lists the unknown role {role}. {suggest(role, ROLES)}")
    tasks: dict[tuple[str, int], tuple[str, int]] = {}
    owners: dict[tuple[str, int], str] = {}
    for role in ROLES:
        listed = cluster.get(role, [])
        if not isinstance(listed, list):
            raise InputError(f'TF_CONFIG\'s {role} is {listed!r}. Give a list, such as ["host:2222"].')
        for number, text in enumerate(listed):
            tasks[role, number] = address = _address(text, f"{role} {number}")
            spelling = (address[0].replace("localhost", "127.0.0.1"), address[1])
            if spelling in owners:
                raise InputError(
                    f"TF_CONFIG lists {text} twice, for {owners[spelling]} and {role} {number}.\n"
                    "Give each task a host or a port of its own."
                )
            owners[spelling] = f"{role} {number}"
    return tasks


def _address(text: Any, owner: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{text.strip()}")
        if parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    except (ValueError, AttributeError):
        pass
    raise InputError(f"TF_CONFIG gives {owner} the address {text!r}. Write host:port, with a port from 1 to 65535.")


def _index(own: Mapping[str, Any], tasks: Mapping[tuple[str, int], Any]) -> int:
    role, number = own.get("type"), own.get("index", 0)
    count = sum(listed == role for listed, _ in tasks)
    if not count:
        roles = ", ".join(dict.fromkeys(listed for listed, _ in tasks))
        raise InputError(f"TF_CONFIG's task has the type {role!r}, and its cluster lists only: {roles}.")
    number = int(number) if isinstance(number, str) and number.isdecimal() else number
    if type(number) is not int or not 0 <= number < count:
        raise InputError(
            f"TF_CONFIG's task has the index {number!r}, which is out of range: the cluster lists {count} of the type "
            f"{role}. Give an index from 0 to {count - 1}."
        )
    return list(tasks).index((str(role), number))
