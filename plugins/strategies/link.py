"""Opening a channel for tensors between two processes of a run, and testing it with known values.

It is a plain TCP socket: unlike a Gloo pair, one can be opened at any time and abandoned without harm.
"""

import secrets
import socket
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from runner.comm import Channel, Message, challenge, respond, serve
from runner.contracts import Member
from runner.engine import Process, encode, probes, to_host

# The two directions of a link: from the process that connects, and back to it.
OUT, BACK = 0, 1

Address = tuple[str | None, int, str]
"""The host, which is None for the first task's, the port and the key."""


def packed(message: Message) -> bytes:
    """Serialise the message now, so that later changes to its tensors do not affect it."""
    return b"".join(encode(to_host(message)))


def listen(process: Process, handle: Callable[[Channel, Member], None]) -> Address:
    """Accept the run's other processes, and call `handle` on a thread for each.

    They authenticate with a key from the supervisor, combined with the run's secret, which is never sent.
    """
    listener, key = process.network.listen(), secrets.token_hex()

    def admit(connection: socket.socket) -> None:
        link = Channel(connection)
        challenge(connection, key + process.assignment.secret)
        connection.settimeout(None)
        link.write(link.read(4 * probes.PROBE_VALUES), _known_bytes(BACK))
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
    """Connect to a peer, authenticate and test the link. Any thread may call this."""
    host, port, key = address
    connection = socket.create_connection((host or process.network.leader, port), process.timeout)
    connection.settimeout(None)
    link = Channel(connection)
    respond(connection, key + process.assignment.secret)
    link.write(_known_bytes(OUT))
    echoed, theirs = link.read(4 * probes.PROBE_VALUES), link.read(4 * probes.PROBE_VALUES)
    ends = str(peer), str(process.member)
    if fault := _fault_in(theirs, BACK):
        probes.report_fault(process, *ends, fault, between_gpus=False)
    elif fault := _fault_in(echoed, OUT):
        probes.report_fault(process, *ends[::-1], fault, between_gpus=False)
    link.emit("hello", member=process.member)
    return link


def time_link(
    send: Callable[[Tensor], Any], receive: Callable[[Tensor], Any], ours: int, theirs: int, device: torch.device
) -> tuple[list[float], str | None]:
    """The doctor's test of one link, over any transport. Both ends call it, and the one with the lower number starts.

    Returns the seconds of the fastest small and large round trip, and what was wrong with the large transfer, if any.
    """
    fastest = []
    for count, repeats in ((1, probes.ROUND_TRIPS), (probes.BULK_VALUES, 2)):
        outgoing, seconds = probes.known_values(ours, theirs, device, count), []
        incoming = torch.zeros_like(outgoing)
        for _ in range(repeats):
            began = time.perf_counter()
            if ours < theirs:
                send(outgoing)
            receive(incoming)
            if ours > theirs:
                send(outgoing)
            incoming[0].item()  # Waits for a GPU.
            seconds.append(time.perf_counter() - began)
        fastest.append(min(seconds))
    fault = probes.fault_in(incoming, probes.known_values(theirs, ours, device, len(incoming)))
    return fastest, fault and f"in a large transfer, {fault}"


def _known_bytes(direction: int) -> bytes:
    """The test pattern. It is sent without a message header, which a faulty link would corrupt too."""
    return probes.known_values(direction, 0, torch.device("cpu")).numpy().tobytes()


def _fault_in(received: bytearray, direction: int) -> str | None:
    values = torch.frombuffer(received, dtype=torch.float32)
    return probes.fault_in(values, probes.known_values(direction, 0, values.device))
