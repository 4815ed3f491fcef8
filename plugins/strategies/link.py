"""Opening a channel for tensors between two processes of a run, and testing it with known values.

It is a plain TCP socket: unlike a Gloo pair, one can be opened at any time and abandoned without harm.
"""

import secrets
import socket
from collections.abc import Callable

import torch

from runner.comm import Channel, Message, challenge, respond, serve
from runner.contracts import Member
from runner.engine import Process, encode, probes, to_host

# The two directions of a link: from the process that connects, and back to it.
OUT, BACK = 0, 1

Address = tuple[str | None, int, str]
"""The host, which is None for the first task's, the port and the key."""


def packed(message: Message) -> bytes:
    """The message as it is now, whatever happens to its tensors later."""
    return b"".join(encode(to_host(message)))


def listen(process: Process, handle: Callable[[Channel, Member], None]) -> Address:
    """Accept the run's other processes, and call `handle` on a thread for each.

    They prove a key that they get through the supervisor, joined to the run's given secret, which never travels.
    """
    listener, key = process.network.listen(), secrets.token_hex()

    def admit(connection: socket.socket) -> None:
        link = Channel(connection)
        challenge(connection, key + process.assignment.secret)
        connection.settimeout(None)
        link.write(link.read(4 * probes.PROBE_VALUES), known_bytes(BACK))
        handle(link, Member(*link.receive()["member"]))

    serve(listener, admit)
    address = process.network.advertised, listener.getsockname()[1], key
    process.share(str(process.member), address)
    return address


def connect(process: Process, peer: Member) -> Channel:
    address = process.shared(str(peer), f"waiting for {peer}")
    with process.waiting(f"connecting to {peer}"):
        return dial(process, peer, address)


def dial(process: Process, peer: Member, address: Address) -> Channel:
    """Any thread may call this."""
    host, port, key = address
    connection = socket.create_connection((host or process.network.leader, port), process.timeout)
    connection.settimeout(None)
    link = Channel(connection)
    respond(connection, key + process.assignment.secret)
    link.write(known_bytes(OUT))
    echoed, theirs = link.read(4 * probes.PROBE_VALUES), link.read(4 * probes.PROBE_VALUES)
    ends = str(peer), str(process.member)
    if fault := fault_in(theirs, BACK):
        probes.report_fault(process, *ends, fault, between_gpus=False)
    elif fault := fault_in(echoed, OUT):
        probes.report_fault(process, *ends[::-1], fault, between_gpus=False)
    link.emit("hello", member=process.member)
    return link


def known_bytes(direction: int, count: int = probes.PROBE_VALUES) -> bytes:
    """They travel bare, since a faulty link would spoil a message's header too."""
    return probes.known_values(direction, 0, torch.device("cpu"), count).numpy().tobytes()


def fault_in(received: bytearray, direction: int) -> str | None:
    values = torch.frombuffer(received, dtype=torch.float32)
    return probes.fault_in(values, probes.known_values(direction, 0, values.device, len(values)))
