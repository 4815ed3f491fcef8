"""The doctor's look at each link to a server."""

import time

import torch

from runner.contracts import Member
from runner.engine import Experiment, Process, probes

from ..link import Link, Message, connect, listen

# The values of each round trip. They travel as raw bytes, since a faulty link would spoil a message's header too.
TRIPS = [1] * probes.ROUND_TRIPS + [probes.BULK_VALUES] * 2
OUT, BACK = 0, 1


def examine(experiment: Experiment, servers: int) -> None:
    process, member = experiment.process, experiment.process.member
    if member.role == "server":
        listen(process, _answer)
        targets = range(1, servers) if process.is_leader else range(0)
    else:  # One process at a time, so that they do not share a server's bandwidth.
        before = Member("worker", member.rank - 1) if member.rank else Member("server", 0)
        process.shared(f"{before} examined", f"waiting for {before}")
        targets = range(servers)
    for server in targets:
        _examine_link(process, server)


def _examine_link(process: Process, server: int) -> None:
    link, ends = connect(process, Member("server", server)), (str(process.member), f"server {server}")
    ours, quickest = _payloads(OUT), dict.fromkeys(TRIPS, float("inf"))
    with process.waiting("timing the links"):
        for count in TRIPS:
            began = time.perf_counter()
            link.send(ours[count])
            received = link.read(4 * count)
            quickest[count] = min(quickest[count], time.perf_counter() - began)
        faults = {ends: link.receive()["fault"], (ends[1], ends[0]): _fault_in(received, BACK)}
    for (source, target), fault in faults.items():
        if fault:
            probes.report_fault(process, source, target, f"in a large transfer, {fault}", between_gpus=False)
    probes.report_speed(process, *ends, "TCP", quickest[1], quickest[probes.BULK_VALUES])


def _answer(link: Link, _: Message) -> None:
    ours = _payloads(BACK)
    for count in TRIPS:
        received = link.read(4 * count)
        link.send(ours[count])
    link.send({"fault": _fault_in(received, OUT)})


def _known(direction: int, count: int) -> torch.Tensor:
    return probes.known_values(direction, 0, torch.device("cpu"), count)


def _payloads(direction: int) -> dict[int, bytes]:
    return {count: _known(direction, count).numpy().tobytes() for count in set(TRIPS)}


def _fault_in(received: bytearray, direction: int) -> str | None:
    values = torch.frombuffer(received, dtype=torch.float32)
    return probes.fault_in(values, _known(direction, len(values)))
